"""``flex_attention`` as the one fused kernel that ``torch.compile`` makes of it."""

from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.private_api import private_op
from nbsize.tracer.kernels.rules import Assume

COMPILED = (
    "flex_attention is sized as fused attention, which it is only under torch.compile. "
    "Uncompiled, it keeps the whole matrix of scores."
)


def flex_attention(
    assume: Assume, query: Tensor, key: Tensor, value: Tensor, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for each row the logarithm of its sum and its highest score."""
    assume(COMPILED)
    operands = [query, *(item.expand(len(query), -1, -1, -1) for item in (key, value))]
    if torch.is_autocast_enabled("cpu"):
        operands = [item.to(torch.get_autocast_dtype("cpu")) for item in operands]
    with torch.autocast("cpu", enabled=False):
        if query.shape[-1] == value.shape[-1]:
            results = private_op("_scaled_dot_product_flash_attention")(*operands)
        else:
            results = private_op("_scaled_dot_product_efficient_attention")(*operands, None, True)
    row_sums = results[1][..., : query.shape[2]]
    return results[0], row_sums, row_sums
