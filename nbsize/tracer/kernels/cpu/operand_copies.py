"""CPU kernels that copy an operand because of its layout or its dtype.

A kernel that loops over dense memory copies an operand with other strides. Some have a loop for
channels-last too, and a result in another layout than the loop's is computed in a copy.

A CPU kernel also computes in one dtype, so it converts an operand of another whole. CUDA's kernels
mostly convert as they read.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import HALF, logical_bytes
from nbsize.tracer.kernels import common
from nbsize.tracer.kernels.rules import Rules, for_ops
from nbsize.tracer.kernels.strides import (
    ScratchRule,
    copied_bytes,
    first_result,
    in_layout_of,
    laid_out_as,
    made_contiguous,
    merge_into_one,
    working_format,
)

#: Up to this height plus width, resizing takes its channels-last loop whatever the input's layout.
_SMALL_IMAGE = 128
_NOT_COMPUTED_WITH = ("condition", "mask", "out")
_MEAN = 1


# Operands of another layout


def _in_one_layout(*names: str) -> ScratchRule:
    """The loop is channels-last if the first of these arguments is."""

    def scratch(result: Any, args: dict[str, Any]) -> int:
        operands = [args[name] for name in names]
        return copied_bytes(working_format(operands[0]), *operands, first_result(result))

    return scratch


def _contiguous_gradients(result: Tensor, args: dict[str, Any]) -> int:
    return copied_bytes(torch.contiguous_format, args["grad_output"], result)


def _resized(result: Tensor, args: dict[str, Any]) -> int:
    is_small = sum(result.shape[2:]) <= _SMALL_IMAGE
    return copied_bytes(torch.channels_last, args["self"], result) if is_small else 0


def _resized_bilinearly(result: Tensor, args: dict[str, Any]) -> int:
    if result.shape[1] == 3 and torch.get_num_threads() == 1:
        return copied_bytes(torch.channels_last, args["self"], result)
    return _resized(result, args)


def _index_select(result: Tensor, args: dict[str, Any]) -> int:
    return made_contiguous("self", "index")(result, args) if args["dim"] == 1 else 0


def _is_flat_view(values: Tensor) -> bool:
    steps = [values.stride(dim) for dim in range(values.dim()) if values.shape[dim] > 1]
    return steps == sorted(steps, reverse=True) and merge_into_one(values, range(values.dim()))


def _flattened(result: Tensor, args: dict[str, Any]) -> int:
    values = args["self"]
    is_copied = args["dim"] is None and not _is_flat_view(values)
    return logical_bytes(values) if is_copied else 0


def _median(result: Any, args: dict[str, Any]) -> int:
    values = args["self"]
    return logical_bytes(values) if values.dim() and values.stride(args["dim"]) > 1 else 0


def _searched(*names: str) -> ScratchRule:
    def scratch(result: Tensor, args: dict[str, Any]) -> int:
        operands = [args[name] for name in names]
        converted = _converted_bytes(torch.result_type(*operands), *operands)
        return copied_bytes(torch.contiguous_format, *operands) + converted

    return scratch


def _fft(result: Tensor, args: dict[str, Any]) -> int:
    """MKL takes one batch dimension, and no strides of 0."""
    signals = args["self"]
    batch = [dim for dim in range(signals.dim()) if dim not in args["dim"]]
    is_readable = merge_into_one(signals, batch) and all(signals.stride())
    return 0 if is_readable else logical_bytes(signals)


def _fft_to_real(result: Tensor, args: dict[str, Any]) -> int:
    """All dimensions but the last are transformed first, and that is copied for the last."""
    return 2 * logical_bytes(args["self"]) if len(args["dim"]) > 1 else _fft(result, args)


def is_onednn_on() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _gelu_backward(result: Tensor, args: dict[str, Any]) -> int:
    """oneDNN, which takes the exact form on a dense input, has its own gradient copied back."""
    is_taken = is_onednn_on() and args["approximate"] == "none" and args["self"].is_contiguous()
    if not is_taken or result.dtype != torch.float32:
        return 0
    return _contiguous_gradients(result, args)


# Operands of another dtype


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
    """Half precision is summed without a copy only where one stride steps through all the terms."""
    every = range(summands.dim())
    return summands.dtype in HALF and not merge_into_one(summands, every and (dims or every))


def _sum(result: Tensor, args: dict[str, Any]) -> int:
    summands = args["self"]
    if result.dtype in HALF and summed_in_float32(summands, args.get("dim")):
        return _converted_bytes(torch.float32, summands, result)
    return common.converted_input(result, args)


def _mean(result: Tensor, args: dict[str, Any]) -> int:
    return _converted_bytes(torch.promote_types(result.dtype, torch.float32), args["self"], result)


def _norm(result: Tensor, args: dict[str, Any]) -> int:
    return _converted_bytes(args["dtype"] or args["self"].dtype, args["self"])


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


_PADDING = "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"
_PADDING_BACKWARD = " ".join(f"{name}_backward" for name in _PADDING.split())
_SHUFFLES = "pixel_shuffle pixel_unshuffle channel_shuffle"
_POOLING = "avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d max_pool2d_with_indices"
_FOLLOW_THEIR_GRADIENT = """
    reflection_pad1d_backward replication_pad1d_backward avg_pool2d_backward
    _adaptive_avg_pool2d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward
"""
_NEED_A_CONTIGUOUS_GRADIENT = """
    upsample_linear1d_backward upsample_bicubic2d_backward _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa_backward avg_pool3d_backward adaptive_max_pool3d_backward
    _adaptive_avg_pool3d_backward
"""

#: Their meta kernels give the layouts that CUDA's results have.
KERNELS: Rules = {
    **for_ops(f"{_PADDING} {_SHUFFLES} max_unpool2d native_group_norm", laid_out_as(0)),
    **for_ops(f"{_PADDING_BACKWARD} native_group_norm_backward", laid_out_as(1)),
    "native_batch_norm_backward": laid_out_as(1),
    **for_ops("log_sigmoid_forward rrelu_with_noise", laid_out_as(None)),
}
SCRATCH: Rules = {
    **for_ops(f"{_PADDING} reflection_pad1d replication_pad1d {_SHUFFLES}", _in_one_layout("self")),
    **for_ops(f"{_POOLING} max_pool3d_with_indices", _in_one_layout("self")),
    **for_ops(f"{_PADDING_BACKWARD} {_FOLLOW_THEIR_GRADIENT}", _in_one_layout("grad_output")),
    "max_pool2d_with_indices_backward": _in_one_layout("grad_output", "indices"),
    "max_pool3d_with_indices_backward": _in_one_layout("grad_output", "indices"),
    **for_ops(_NEED_A_CONTIGUOUS_GRADIENT, _contiguous_gradients),
    **for_ops(
        "grid_sampler_2d_backward adaptive_max_pool2d_backward", made_contiguous("grad_output")
    ),
    **for_ops(
        "avg_pool3d log_sigmoid_forward rrelu_with_noise max min _pdist_forward",
        made_contiguous("self"),
    ),
    **for_ops(
        "nll_loss_forward multi_margin_loss multi_margin_loss_backward",
        made_contiguous("self", "target"),
    ),
    "native_group_norm": _in_one_layout("input"),
    "native_group_norm_backward": in_layout_of("input", "grad_out"),
    **for_ops("masked_scatter masked_scatter_", made_contiguous("source")),
    **for_ops("upsample_nearest2d _upsample_nearest_exact2d", _resized),
    "upsample_bilinear2d": _resized_bilinearly,
    "index_select": _index_select,
    **for_ops("argmax argmin", _flattened),
    **for_ops("median.dim nanmedian.dim", _median),
    "searchsorted.Tensor": _searched("self", "sorted_sequence"),
    "bucketize.Tensor": _searched("self", "boundaries"),
    **for_ops("_fft_r2c _fft_c2c", _fft),
    "_fft_c2r": _fft_to_real,
    "gelu_backward": _gelu_backward,
    **for_ops("sum sum.dim_IntList", _sum),
    "mean.*": _mean,
    "linalg_vector_norm": _norm,
    **for_ops("nansum prod.* any.* all.*", common.converted_input),
    **for_ops("cat stack", _joined),
    **for_ops("mse_loss smooth_l1_loss huber_loss", _pointwise_loss),
    "binary_cross_entropy": _averaged_terms,
    # These are elementwise, but torch does not tag them so.
    **for_ops(
        "mse_loss_backward smooth_l1_loss_backward floor_divide rsub.Tensor", promoted_operands
    ),
    **for_ops("gather scatter.* scatter_.* scatter_add scatter_add_", _scattered),
    **for_ops("index_add index_add_", _index_add),
}
