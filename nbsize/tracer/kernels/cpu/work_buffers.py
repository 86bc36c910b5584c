"""CPU kernels with working memory of their own, beyond copies of their operands."""

import functools
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import HALF, logical_bytes
from nbsize.introspect.torch_internals import Op
from nbsize.tracer.kernels import common, set_operations
from nbsize.tracer.kernels.rules import Rules, for_ops
from nbsize.tracer.kernels.set_operations import INDEX_BYTES, dense_rows
from nbsize.tracer.kernels.strides import (
    copied_bytes,
    made_contiguous,
    merge_into_one,
    working_format,
)

#: What a sort holds for each value of a row. From torch 2.16 the allocator shows only its results.
_SORT_BYTES = 0 if torch.__version__ >= "2.16" else INDEX_BYTES
_BAG_SUM, _BAG_MAX = 0, 2
_KEYS_IN_A_TILE = 512


def _is_dense_image(images: Tensor) -> bool:
    return images.is_contiguous() or images.is_contiguous(memory_format=working_format(images))


def _batch_norm_results(op: Op, images: Tensor, *args: Any) -> tuple[Tensor, ...]:
    output, *statistics = common.KERNELS["native_batch_norm"](op, images, *args)
    layout = torch.contiguous_format if images.is_contiguous() else working_format(images)
    return torch.empty_like(output, memory_format=layout), *statistics


def _batch_norm(result: Any, args: dict[str, Any]) -> int:
    """A scale and a shift for each channel. An input with gaps has its mean taken by ``mean``."""
    images = args["input"]
    is_widened = args["training"] and images.dtype in HALF and not _is_dense_image(images)
    return int(2 * 4 * images.shape[1] + 4 * images.numel() * is_widened)


def _batch_norm_backward(result: Any, args: dict[str, Any]) -> int:
    """The fast path, for dense operands laid out alike, allocates the input's gradient twice."""
    incoming, images = args["grad_out"], args["input"]
    are_dense = _is_dense_image(incoming) and _is_dense_image(images)
    if are_dense and working_format(incoming) == working_format(images):
        return logical_bytes(result[0])
    return 4 * incoming.numel() if incoming.dtype in HALF else 0


def _attention_tiles(args: dict[str, Any], count: int) -> int:
    """Each thread has tiles of scores in float32, and in half precision a rounded copy of each."""
    query = args["query"]
    length = query.shape[-2]
    rows = min(length, 256 if length >= 768 else 64 if length >= 192 else 32)
    scores = count * rows * min(args["key"].shape[-2], _KEYS_IN_A_TILE)
    per_score = 6 if query.dtype in HALF else query.itemsize
    # Forward also sums its rows of the output there.
    sums = rows * (query.shape[-1] + 2) * max(query.itemsize, 4) if count == 1 else 0
    return int(torch.get_num_threads() * (scores * per_score + sums))


def _attention_backward(result: Any, args: dict[str, Any]) -> int:
    by_position = args["grad_out"].transpose(1, 2)
    return copied_bytes(torch.contiguous_format, by_position) + _attention_tiles(args, 2)


def _sort(result: Any, args: dict[str, Any]) -> int:
    """The positions along one row, from which every row of indices starts."""
    values = args["self"]
    return int(_SORT_BYTES * values.shape[args["dim"]]) if values.dim() else 0


def _kth_value(result: Any, args: dict[str, Any]) -> int:
    return int(logical_bytes(args["self"]) + INDEX_BYTES * args["self"].numel())


def _antialiased(result: Tensor, args: dict[str, Any]) -> int:
    """The width is resized first, and then the height."""
    height, width = args["self"].shape[2:]
    if height == result.shape[2] or width == result.shape[3]:
        return 0
    return int(logical_bytes(result) // result.shape[2] * height)


def _bags(op: Op, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """A plain sum does without the table of each index's bag."""
    output, bag_of_index, *rest = op(*args, **kwargs)
    is_sum = len(args) < 5 or args[4] == _BAG_SUM
    skips_padding = len(args) > 8 and args[8] >= 0
    if is_sum and not skips_padding and output.dtype != torch.float64:
        bag_of_index = bag_of_index.new_empty(0)
    return output, bag_of_index, *rest


def _bag_of_each_index(result: Any, args: dict[str, Any]) -> int:
    """It is a running sum, made beside the table that it is then copied to."""
    running_sum = logical_bytes(result[1]) - logical_bytes(*result[2:])
    # Half-precision rows that have gaps are summed in a float32 copy of the output.
    table = args["weight"]
    is_widened = table.dtype in HALF and table.stride(1) != 1 and args["mode"] != _BAG_MAX
    return max(0, running_sum, 2 * logical_bytes(result[0]) if is_widened else 0)


def _bags_backward(result: Tensor, args: dict[str, Any]) -> int:
    """The indices are sorted, with the bag of each. A maximum needs only those that won."""
    copies = made_contiguous("grad")(result, args)
    if args["mode"] == _BAG_MAX:
        return copies + logical_bytes(args["maximum_indices"], args["grad"])
    tables = 3 if args["offset2bag"].numel() else 4
    return copies + tables * logical_bytes(args["indices"])


# Finding distinct values, and counting


def _unique(result: tuple[Tensor, ...], args: dict[str, Any]) -> int:
    """The sorted values with their positions, and for counts the start of each run."""
    values = args["self"]
    if values.dtype == torch.bool:
        return dense_rows(args)
    starts = INDEX_BYTES * result[0].numel() if args.get("return_counts") else 0
    while_sorting = _SORT_BYTES * values.numel() - logical_bytes(*result)
    held = values.numel() * (values.itemsize + INDEX_BYTES)
    return int(dense_rows(args) + held + max(while_sorting, starts))


def _unique_slices(result: tuple[Tensor, ...], args: dict[str, Any]) -> int:
    """They are copied in sorted order. Their positions and counts are made even if not wanted."""
    return dense_rows(args) + logical_bytes(args["self"])


def _masked_scatter_backward(result: Tensor, args: dict[str, Any]) -> int:
    """It selects from the gradient, and pads that with zeros if the source had values to spare."""
    incoming, kept = args["grad_output"], logical_bytes(result)
    running_sum = set_operations.running_sum_bytes(incoming, args["mask"])
    return int(max(INDEX_BYTES * incoming.numel() - kept, running_sum, kept))


def _histogram(result: Tensor, args: dict[str, Any]) -> int:
    """It flattens its input. One that is only permuted is copied again to find its range."""
    values = args["self"]
    is_permuted = 1 in values.stride() and merge_into_one(values, range(values.dim()))
    return (1 + is_permuted) * made_contiguous("self")(result, args)


KERNELS: Rules = {
    "native_batch_norm": _batch_norm_results,
    **for_ops("_embedding_bag _embedding_bag_forward_only", _bags),
}
SCRATCH: Rules = {
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention_for_cpu": lambda result, args: _attention_tiles(args, 1),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    **for_ops("sort sort.stable", _sort),
    "kthvalue": _kth_value,
    **for_ops("median nanmedian", lambda result, args: logical_bytes(args["self"])),
    **for_ops("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _antialiased),
    **for_ops("_embedding_bag _embedding_bag_forward_only", _bag_of_each_index),
    "_embedding_bag_backward": _bags_backward,
    # The mask is converted to numbers.
    **for_ops(
        "native_dropout native_dropout_backward",
        lambda result, args: logical_bytes(args.get("input", args.get("grad_output"))),
    ),
    "masked_scatter_backward": _masked_scatter_backward,
    **for_ops("_unique _unique2", _unique),
    "unique_dim": _unique_slices,
    **for_ops("unique_consecutive unique_dim_consecutive", lambda result, args: dense_rows(args)),
    "isin.Tensor_Tensor": lambda result, args: set_operations.membership(_SORT_BYTES, args),
    "_coalesce": functools.partial(common.coalesced, _SORT_BYTES),
    "bincount": made_contiguous("self", "weights"),
    "histc": _histogram,
}
