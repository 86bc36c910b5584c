"""The attention mask of a batch of texts that differ in length."""

import math

import torch

from nbsize.examples.example import InputSpec
from nbsize.records.inventory import Shape


def needs_padding(shape: Shape) -> bool:
    """A lone text is the longest of its batch, and a lone token cannot be padding."""
    return math.prod(shape[:-1]) > 1 and shape[-1] > 1


def padding_mask(shape: Shape, *, on_left: bool, way_out: str) -> InputSpec:
    """One token of padding in each row. ``way_out`` tells how to do without.

    Any padding at all makes attention build and keep a mask for each pair of tokens. More of it
    would add nothing, and would save memory in the kernels that drop padded tokens.
    """
    if not needs_padding(shape):
        return InputSpec(shape, torch.long, 1)
    edge = 0 if on_left else -1
    remark = (
        "The texts are assumed to differ in length, so attention_mask has padding, which can take "
        f"more memory. If yours all have the same length, {way_out}."
    )
    return InputSpec(shape, torch.long, 1, ((edge, 0),), remark)
