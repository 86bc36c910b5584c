"""The CPU's kernels compute in one dtype, so an operand of another is converted whole.

CUDA's mostly convert as they read.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import HALF, logical_bytes
from nbsize.tracer.kernels import common
from nbsize.tracer.kernels.rules import Rules
from nbsize.tracer.kernels.strides import first_result, merge_into_one

_NOT_COMPUTED_WITH = ("condition", "mask", "out")
_MEAN = 1


def _converted_bytes(dtype: torch.dtype, *tensors: Tensor) -> int:
    return sum(item.numel() * dtype.itemsize for item in tensors if item.dtype != dtype)


def promoted_operands(result: Any, args: dict[str, Any]) -> int:
    """For any elementwise op. A result of a narrower dtype is first computed in the common one."""
    result = first_result(result)
    operands = [
        item
        for name, item in args.items()
        if isinstance(item, Tensor) and name not in _NOT_COMPUTED_WITH
    ]
    results = [] if result.dtype == torch.bool else [result]
    dtypes = {item.dtype for item in operands if item.dim()} | {item.dtype for item in results}
    if not dtypes:
        return 0
    return _converted_bytes(functools.reduce(torch.promote_types, dtypes), *operands, *results)


def summed_in_float32(summands: Tensor, dims: Sequence[int] | None) -> bool:
    """Half precision is summed as it lies only where one stride steps through all the terms."""
    every = range(summands.dim())
    return summands.dtype in HALF and not merge_into_one(summands, every and (dims or every))


def _sum(result: Tensor, args: dict[str, Any]) -> int:
    summands = args["self"]
    if result.dtype in HALF and summed_in_float32(summands, args.get("dim")):
        return _converted_bytes(torch.float32, summands, result)
    return _converted_bytes(result.dtype, summands)


def _mean(result: Tensor, args: dict[str, Any]) -> int:
    return _converted_bytes(torch.promote_types(result.dtype, torch.float32), args["self"], result)


def _norm(result: Tensor, args: dict[str, Any]) -> int:
    return _converted_bytes(args["dtype"] or args["self"].dtype, args["self"])


def _as_result(result: Tensor, args: dict[str, Any]) -> int:
    return _converted_bytes(result.dtype, args["self"])


def _joined(result: Tensor, args: dict[str, Any]) -> int:
    """A piece of another dtype passes through a copy, one at a time."""
    others = [piece for piece in args["tensors"] if piece.dtype != result.dtype]
    return max(map(logical_bytes, others), default=0)


def _averaged_terms(result: Tensor, args: dict[str, Any]) -> int:
    """A loss takes the mean of its terms, which in half precision makes a float32 copy of them."""
    is_widened = args["reduction"] == _MEAN and result.dtype in HALF
    return 4 * args["self"].numel() if is_widened else 0


def _pointwise_loss(result: Tensor, args: dict[str, Any]) -> int:
    """With a reduction, the operands are prepared twice."""
    converted = _converted_bytes(result.dtype, args["self"], args["target"])
    if result.dim():
        return converted
    return 2 * converted + common.loss_terms(result, args) + _averaged_terms(result, args)


def _scattered(result: Tensor, args: dict[str, Any]) -> int:
    """Half precision goes through a float32 copy of the result, unless whole rows are moved."""
    index = args["index"]
    moves_rows = args["dim"] == 0 and index.dim() > 1 and not any(index.stride()[1:])
    source = args.get("src", args["self"])
    is_fast = moves_rows and result.is_contiguous() and source.is_contiguous()
    return 2 * logical_bytes(result) if result.dtype in HALF and not is_fast else 0


def _index_add(result: Tensor, args: dict[str, Any]) -> int:
    """Along the first or the last dimension it is a scatter."""
    dim, source = args["dim"] % max(result.dim(), 1), args["source"]
    is_scatter = result.dim() > 1 and dim in (0, result.dim() - 1) and args["alpha"] == 1
    is_fast = dim == 0 and result.is_contiguous() and source.is_contiguous()
    return 2 * logical_bytes(result) if result.dtype in HALF and is_scatter and not is_fast else 0


SCRATCH: Rules = {
    **dict.fromkeys(("sum", "sum.dim_IntList"), _sum),
    "mean.*": _mean,
    "linalg_vector_norm": _norm,
    **dict.fromkeys(("nansum", "prod.*", "any.*", "all.*"), _as_result),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), _pointwise_loss),
    "binary_cross_entropy": _averaged_terms,
    # These are elementwise, but torch does not tag them so.
    **dict.fromkeys(
        ("mse_loss_backward", "smooth_l1_loss_backward", "floor_divide", "rsub.Tensor"),
        promoted_operands,
    ),
    **dict.fromkeys(
        ("gather", "scatter.*", "scatter_.*", "scatter_add", "scatter_add_"), _scattered
    ),
    **dict.fromkeys(("index_add", "index_add_"), _index_add),
}
