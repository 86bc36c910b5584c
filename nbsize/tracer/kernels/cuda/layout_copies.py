"""Kernels that first copy an operand which is not dense in the layout that they work in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.spare_key import Redispatch
from nbsize.tracer.kernels.rules import Rules
from nbsize.tracer.kernels.strides import copied_bytes, made_contiguous, working_format

_MOST_CUDNN_ELEMENTS = 2**31 - 2


def _laid_out_as(leader: str, *others: str) -> Callable[[Any, dict[str, Any]], int]:
    """A scratch rule for a kernel that works channels-last if ``leader`` is."""

    def scratch(result: Any, args: dict[str, Any]) -> int:
        return copied_bytes(
            working_format(args[leader]), *(args[name] for name in (leader, *others))
        )

    return scratch


def _batch_norm(proceed: Redispatch, images: Tensor, weight: Any, bias: Any, *args: Any) -> Any:
    """cuDNN is given a dense copy, so that is what backward keeps and how the output lies."""
    is_cudnn_enabled = args[-1]
    if (
        is_cudnn_enabled
        and not images.is_contiguous()
        and images.dim() >= 3
        and images.numel() <= _MOST_CUDNN_ELEMENTS
        and images.dtype != torch.bfloat16
        and weight is not None
        and bias is not None
        and weight.dtype in (torch.float32, torch.float64)
    ):
        images = images.contiguous(memory_format=working_format(images))
    return proceed(images, weight, bias, *args)


def _batch_norm_backward(result: Any, args: dict[str, Any]) -> int:
    return copied_bytes(working_format(args["input"]), args["grad_out"])


INTERCEPTORS: Rules = {"batch_norm": _batch_norm}
SCRATCH: Rules = {
    "native_batch_norm_backward": _batch_norm_backward,
    "native_group_norm": made_contiguous("input"),
    "native_group_norm_backward": made_contiguous("input", "grad_out"),
    "nll_loss2d_forward": made_contiguous("self", "target"),
    "nll_loss2d_backward": made_contiguous("target"),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d"), _laid_out_as("self")),
    **dict.fromkeys(
        ("max_pool2d_with_indices_backward", "avg_pool2d_backward"),
        _laid_out_as("self", "grad_output"),
    ),
    **dict.fromkeys(
        ("upsample_bilinear2d_backward", "upsample_nearest2d_backward"),
        _laid_out_as("grad_output"),
    ),
}
