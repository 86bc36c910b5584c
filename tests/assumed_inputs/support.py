"""Small models, and reading what was assumed for them."""

import pytest
import torch

import nbsize
from tests import architectures
from tests.plain_loop import Loop
from tests.support import notes_of

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT = SMALL | {"vocab_size": 100}
DECODER = TEXT | {"num_key_value_heads": 2}


def transformer(name, device="meta", **config):
    pytest.importorskip("transformers")
    with torch.device(device):
        return architectures.transformer(name, **config)


def assumed(model, **options):
    """The input and the assumptions of a call that must give all its figures."""
    frame = nbsize.frame(model, **options)
    notes = notes_of(frame)
    assert frame[["activation_bytes", "train_peak_bytes"]].notna().all(axis=None), notes
    assert "refused" not in notes["assumptions"]
    return notes["input"], notes["assumptions"]


def train_peak(model, *inputs, **options):
    frame = nbsize.frame(model, *inputs, mode="train", **options)
    return frame["train_peak_bytes"].sum(skipna=False)


def real_train_peak(model, **inputs):
    return Loop(model, kwargs=inputs).train_peak().allocated
