"""The optimizers that can be asked for by name."""

import functools
from typing import Any

import torch
from torch import optim

from nbsize.libraries.bitsandbytes import optimizer_names as bitsandbytes
from nbsize.records.errors import unknown_choice


def adamw_fused(parameters: Any) -> optim.Optimizer:
    return optim.AdamW(parameters, fused=True)


@functools.cache
def _torchs() -> dict[str, Any]:
    classes = {
        name.lower(): cls
        for name, cls in vars(optim).items()
        if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and name != "Optimizer"
    }
    # The last two are as transformers' `TrainingArguments` spells them.
    more = {
        "adamw_fused": adamw_fused,
        "adamw_torch": optim.AdamW,
        "adamw_torch_fused": adamw_fused,
    }
    return classes | more


def named(name: str) -> Any:
    """A class, or a function of the parameters."""
    key = name.lower()
    if key in bitsandbytes.NAMES:
        return bitsandbytes.optimizer_class(key)
    if key not in _torchs():
        raise unknown_choice("optimizer", key, [*_torchs(), *bitsandbytes.NAMES])
    return _torchs()[key]


def paged_state(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    """The state that is outside a GPU's allocator, and can leave the GPU."""
    return bitsandbytes.paged_state(optimizer)


def gpu_caveat(optimizer: optim.Optimizer) -> str | None:
    """What is to be said of a GPU's figure if this optimizer is in it."""
    return bitsandbytes.PAGED if bitsandbytes.is_paged(optimizer) else None
