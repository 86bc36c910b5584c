"""Sorting, and the kernels that sort indices so as to add rows up without a race.

The arrays that torch allocates follow its source. cub's radix sort is taken to need one more copy
of its keys and of its values.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.tracer.kernels.cuda.features import accumulator_size
from nbsize.tracer.kernels.rules import Rules
from nbsize.tracer.kernels.strides import made_contiguous

_INDEX = torch.int64.itemsize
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
        held = length * (2 * _INDEX + size)
    elif count // length < 128:
        # All rows as one, and then again by row.
        held = count * (3 * _INDEX + 2 * size)
    else:
        held = count * (2 * _INDEX + size)
    if not values.movedim(dim, -1).is_contiguous():
        held += logical_bytes(values)
    if result[0].stride(dim) != 1:
        held += logical_bytes(*result)
    return int(held)


def _embedding_backward(result: Tensor, args: dict[str, Any]) -> int:
    """Equal ids are summed ten at a time, and the buffer is sized as if few were equal."""
    held = made_contiguous("grad_output")(result, args)
    ids = args["indices"].numel()
    if ids <= _MOST_UNSORTED_IDS and not args["scale_grad_by_freq"]:
        return held
    rows, width = result.shape
    partial_sums = ids // _IDS_PER_PARTIAL_SUM + min(ids, rows)
    sums = partial_sums * width * accumulator_size(result.dtype)
    return int(held + sums + _ARRAYS_TO_SORT_INDICES * _INDEX * ids)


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
    held = _ARRAYS_TO_SORT_INDICES * _INDEX * count
    if values.numel() < count * each or not values.is_contiguous():
        held += count * each * values.itemsize
    are_apart = indexed[-1] - indexed[0] >= len(indexed)
    return int(held + logical_bytes(target) * (are_apart + (not target.is_contiguous())))


SCRATCH: Rules = {
    **dict.fromkeys(("sort", "sort.stable"), _sort),
    "embedding_dense_backward": _embedding_backward,
    **dict.fromkeys(
        ("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"), _index_put
    ),
}
