"""A card of each generation, and a way to read one kernel's scratch memory."""

import pytest
import torch

from nbsize.hardware import cards
from nbsize.hardware.device import Hardware
from nbsize.introspect import torch_internals
from nbsize.tracer.kernels import rules_for

#: The multiprocessors are those of a V100, T4, A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090.
GENERATIONS = {
    f"sm{number}": Hardware(f"sm{number}", divmod(number, 10), multiprocessors=multiprocessors)
    for number, multiprocessors in [
        (70, 80), (75, 40), (80, 108), (86, 82), (89, 128), (90, 132), (100, 148), (120, 170),
    ]
}  # fmt: skip


@pytest.fixture
def generations(monkeypatch):
    for name, card in GENERATIONS.items():
        monkeypatch.setitem(cards.DEVICES, name, card)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def scratch(op, *args, card="sm80", **kwargs):
    """Of an op, or of the aten op of this name, on meta tensors."""
    rules = rules_for(GENERATIONS[card], lambda note: None)
    op = torch_internals.find_op(op) if isinstance(op, str) else op
    return rules.scratch_bytes(op, rules.run_kernel(op, args, kwargs), args, kwargs)
