"""Corrections to meta kernels that hold on every device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbsize.introspect.tensors import logical_bytes
from nbsize.introspect.torch_internals import Op
from nbsize.libraries import quirks
from nbsize.tracer.kernels import ctc, products
from nbsize.tracer.kernels.rules import InvalidCall, Rules

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _same_dtypes(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Meta kernels let operands differ in dtype, which would size a call that cannot run."""
    dtypes = [str(arg.dtype) for arg in args if isinstance(arg, torch.Tensor)]
    if len(set(dtypes)) > 1:
        raise InvalidCall(f"Operands must have one dtype, got {' and '.join(dtypes)}.")
    return op(*args, **kwargs)


def channels_last_format(*tensors: torch.Tensor) -> torch.memory_format | None:
    """The layout a convolution works in when its input or weight is channels-last."""
    layout = _CHANNELS_LAST.get(tensors[0].dim())
    if layout is not None and any(
        tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous()
        for tensor in tensors
    ):
        return layout
    return None


def _convolution(op: Op, *args: Any) -> torch.Tensor:
    images, weight, transposed, groups = args[0], args[1], args[6], args[8]
    if images.dim() == weight.dim() > 2:
        channels = weight.shape[0] if transposed else weight.shape[1] * groups
        if images.shape[1] != channels:
            raise InvalidCall(f"Expected {channels} input channels, got {images.shape[1]}.")
    layout = channels_last_format(images, weight) or torch.contiguous_format
    return torch.empty_like(_same_dtypes(op, *args), memory_format=layout)


def _convolution_backward(op: Op, *args: Any) -> tuple[torch.Tensor | None, ...]:
    _, images, weight, bias_shape, *_, wanted = args
    layout = channels_last_format(images, weight) or torch.contiguous_format
    return (
        torch.empty_like(images, memory_format=layout) if wanted[0] else None,
        torch.empty_like(weight, memory_format=layout) if wanted[1] else None,
        weight.new_empty(bias_shape) if wanted[2] else None,
    )


def _batch_norm(op: Op, images: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """Only in training do the real kernels return the batch's statistics.

    torch has checked the sizes by now, and its meta kernel is slow.
    """
    if not images.is_floating_point():
        raise InvalidCall(f"Batch norm needs floating-point numbers, got {images.dtype}.")
    is_training = args[4]
    count = images.shape[1] if is_training else 0
    dtype = torch.promote_types(images.dtype, torch.float32)
    mean, spread = (images.new_empty(count, dtype=dtype) for _ in range(2))
    return torch.empty_like(images), mean, spread


def _grouped_mm(op: Op, left: torch.Tensor, right: torch.Tensor, *args: Any) -> torch.Tensor:
    """The meta kernel takes only bfloat16; the real ones fall back to a loop for other dtypes."""
    if min(left.dim(), right.dim()) < 2:
        raise InvalidCall("Both operands of a grouped product must be matrices or stacks of them.")
    offsets = args[0] if args else None
    rows, columns = left.shape[-2], right.shape[-1]
    if left.dim() == right.dim():
        groups = len(left) if offsets is None else len(offsets)
        return left.new_empty((groups, rows, columns))
    return left.new_empty((rows, columns))


def _foreach(op: Op, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """Elementwise on each tensor. The meta kernel would visit every parameter in Python."""
    name = op.overloadpacket.__name__
    if name.endswith("_"):
        return None
    reduces = any(word in name for word in ("norm", "powsum")) or name == "_foreach_max"
    if reduces or not isinstance(tensors, list):
        return op(tensors, *args, **kwargs)
    return [torch.empty_like(tensor) for tensor in tensors]


def _loss_over_its_terms(op: Op, prediction: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Some kernels write the scalar over the elementwise losses, and it keeps all their memory."""
    loss = op(prediction, *args, **kwargs)
    if loss.dim() or not _keeps_its_terms(op):
        return loss
    return loss.new_empty(max(prediction.numel(), 1))[0]


@functools.cache
def _keeps_its_terms(op: Op) -> bool:
    """Which losses do depends on the version of torch, so the real kernel is run on two values."""
    values = torch.zeros(2, dtype=torch.float32, device="cpu")
    return bool(op(values, values).untyped_storage().nbytes() > values.itemsize)


def _loss_terms(copies: int) -> Callable[[Any, dict[str, Any]], int]:
    return lambda result, args: 0 if result.dim() else copies * logical_bytes(args["self"])


KERNELS: Rules = {
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "binary_cross_entropy"), _loss_over_its_terms),
    **quirks.KERNELS,
    **ctc.KERNELS,
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "mv", "addmv"), _same_dtypes),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "_grouped_mm": _grouped_mm,
    "_foreach_*": _foreach,
}


def made_contiguous(*names: str) -> Callable[[Any, dict[str, Any]], int]:
    """A scratch rule for a kernel that starts by copying these arguments if they have gaps."""

    def scratch(result: Any, args: dict[str, Any]) -> int:
        return logical_bytes(*(args[name] for name in names if not args[name].is_contiguous()))

    return scratch


def _widened_summands(result: torch.Tensor, args: dict[str, Any]) -> int:
    """Integers are summed as int64, as when zero points are multiplied by a weight's row sums."""
    summands = args["self"]
    widens = not summands.is_floating_point() and summands.dtype != result.dtype
    return summands.numel() * result.element_size() if widens else 0


SCRATCH: Rules = {
    **quirks.SCRATCH,
    **ctc.SCRATCH,
    **products.SCRATCH,
    "sum.dim_IntList": _widened_summands,
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), _loss_terms(1)),
    "binary_cross_entropy_with_logits": _loss_terms(2),
    "native_layer_norm": made_contiguous("input"),
    "native_layer_norm_backward": made_contiguous("input", "grad_out"),
    # It marks the rows that are masked out entirely.
    "_safe_softmax": lambda result, args: result.numel(),
    "_softmax": made_contiguous("self"),
    "_log_softmax": made_contiguous("self"),
    "_softmax_backward_data": made_contiguous("grad_output"),
    "_log_softmax_backward_data": made_contiguous("grad_output"),
    "embedding_dense_backward": made_contiguous("grad_output"),
}
