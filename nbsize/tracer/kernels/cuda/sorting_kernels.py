"""Sorting, and the kernels that sort indices so as to add rows up without a race.

The arrays that torch allocates follow its source. cub's radix sort is taken to need one more copy
of its keys and of its values.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.tracer.kernels import set_operations
from nbsize.tracer.kernels.cuda.features import accumulator_size
from nbsize.tracer.kernels.rules import Rules, for_ops
from nbsize.tracer.kernels.set_operations import INDEX_BYTES, dense_rows
from nbsize.tracer.kernels.strides import made_contiguous

#: The indices and their positions, each as given, as sorted and in cub's buffer.
_ARRAYS_TO_SORT_INDICES = 6
_LONGEST_SORTED_IN_PLACE = 4096
_MOST_UNSORTED_IDS = 3072
_IDS_PER_PARTIAL_SUM = 10


def _sort(result: Any, args: dict[str, Any]) -> int:
    values, dim = args["self"], args["dim"]
    if not values.dim() or values.shape[dim] <= _LONGEST_SORTED_IN_PLACE:
        return 0
    length, count, size = values.shape[dim], values.numel(), values.itemsize
    if count == length or length >= 1_000_000:
        # One row at a time.
        held = length * (2 * INDEX_BYTES + size)
    elif count // length < 128:
        # All rows as one, and then again by row.
        held = count * (3 * INDEX_BYTES + 2 * size)
    else:
        held = count * (2 * INDEX_BYTES + size)
    if not values.movedim(dim, -1).is_contiguous():
        held += logical_bytes(values)
    if result[0].stride(dim) != 1:
        held += logical_bytes(*result)
    return int(held)


def _sorted_whole(result: Any, args: dict[str, Any]) -> int:
    """The median of a whole tensor is read from its sorted values."""
    values = args["self"]
    return int(dense_rows(args) + values.numel() * (2 * values.itemsize + 3 * INDEX_BYTES))


def _unique(is_sorted: bool, result: tuple[Tensor, ...], args: dict[str, Any]) -> int:
    values, has_inverse = args["self"], args["return_inverse"]
    if args.get("dim") is not None:
        # It sorts and compares the slices' positions, and selects the slices only at the end.
        return int(
            dense_rows(args) + _ARRAYS_TO_SORT_INDICES * INDEX_BYTES * values.shape[args["dim"]]
        )
    results = values.itemsize + INDEX_BYTES * (has_inverse + bool(args.get("return_counts")))
    # The sorted values and their positions. For the inverse, also the number of each one's run.
    each = results + is_sorted * values.itemsize + has_inverse * INDEX_BYTES * (1 + is_sorted)
    return int(dense_rows(args) + max(each * values.numel() - logical_bytes(*result), 0))


def _membership(result: Tensor, args: dict[str, Any]) -> int:
    return set_operations.membership(2 * INDEX_BYTES + args["elements"].itemsize, args)


def _draws(result: Tensor, args: dict[str, Any]) -> int:
    """With replacement it holds the normalized weights and their running sum."""
    return set_operations.draws(result, args) or 2 * logical_bytes(args["self"])


def _embedding_backward(result: Tensor, args: dict[str, Any]) -> int:
    """Equal ids are summed ten at a time, and the buffer is sized as if few were equal."""
    held = made_contiguous("grad_output")(result, args)
    ids = args["indices"].numel()
    if ids <= _MOST_UNSORTED_IDS and not args["scale_grad_by_freq"]:
        return held
    rows, width = result.shape
    partial_sums = ids // _IDS_PER_PARTIAL_SUM + min(ids, rows)
    sums = partial_sums * width * accumulator_size(result.dtype)
    return int(held + sums + _ARRAYS_TO_SORT_INDICES * INDEX_BYTES * ids)


def _index_put(result: Any, args: dict[str, Any]) -> int:
    """With ``accumulate`` it is the backward of ``x[indices]``."""
    if not args["accumulate"]:
        return 0
    target, values = args["self"], args["values"]
    indexed: list[int] = []
    shapes, dim = [], 0
    for index in args["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        covered = index.dim() if is_mask else 1
        if index is not None:
            indexed += range(dim, dim + covered)
            shapes.append(() if is_mask else index.shape)
        dim += covered
    each = math.prod(size for dim, size in enumerate(target.shape) if dim not in indexed)
    if not indexed or not each:
        return 0
    # How many places a mask selects is known only from the values that go there.
    count = max(math.prod(torch.broadcast_shapes(*shapes)), values.numel() // each)
    held = _ARRAYS_TO_SORT_INDICES * INDEX_BYTES * count
    if values.numel() < count * each or not values.is_contiguous():
        held += count * each * values.itemsize
    are_apart = indexed[-1] - indexed[0] >= len(indexed)
    return int(held + logical_bytes(target) * (are_apart + (not target.is_contiguous())))


SCRATCH: Rules = {
    **for_ops("sort sort.stable", _sort),
    **for_ops("median nanmedian", _sorted_whole),
    **for_ops("_unique _unique2 unique_dim", functools.partial(_unique, True)),
    **for_ops("unique_consecutive unique_dim_consecutive", functools.partial(_unique, False)),
    "isin.Tensor_Tensor": _membership,
    "multinomial": _draws,
    "mode": lambda result, args: logical_bytes(args["self"]),
    "nonzero": made_contiguous("self"),
    "embedding_dense_backward": _embedding_backward,
    **for_ops("index_put index_put_ _index_put_impl_ _unsafe_index_put", _index_put),
}
