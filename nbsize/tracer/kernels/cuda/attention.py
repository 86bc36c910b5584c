"""Which kernel ``scaled_dot_product_attention`` takes on CUDA, after ``sdp_utils.cpp``."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from nbsize.hardware.device import Hardware
from nbsize.introspect.spare_key import Redispatch
from nbsize.introspect.tensors import logical_bytes
from nbsize.records.units import round_up
from nbsize.tracer.kernels.rules import Rules

aten = torch.ops.aten

Kernel = Literal["flash", "efficient", "math"]

_HALF = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256
_ALIGNMENT = 8
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"


class Attention:
    def __init__(self, hardware: Hardware) -> None:
        assert hardware.capability is not None
        self._is_ampere_or_later = hardware.capability >= (8, 0)

    def choose_kernel(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        grouped: bool,
    ) -> Kernel:
        tensors = query, key, value
        if any(item.dim() != 4 or not item.numel() or item.stride(-1) != 1 for item in tensors):
            return "math"
        same_heads = query.shape[1] == key.shape[1] == value.shape[1]
        if len({len(item) for item in tensors}) > 1 or not (same_heads or grouped):
            return "math"
        head_sizes = {item.shape[-1] for item in tensors}
        if (
            self._is_ampere_or_later
            and torch.backends.cuda.flash_sdp_enabled()
            and mask is None
            and query.dtype in _HALF
            and len(head_sizes) == 1
            and query.shape[-1] <= _LARGEST_FLASH_HEAD
            and not (is_causal and query.shape[2] != key.shape[2])
        ):
            return "flash"
        multiple = _ALIGNMENT if query.dtype in _HALF else 4
        if (
            torch.backends.cuda.mem_efficient_sdp_enabled()
            and query.dtype in (*_HALF, torch.float32)
            and (self._is_ampere_or_later or query.dtype != torch.bfloat16)
            and all(size % multiple == 0 for size in head_sizes)
            and (same_heads or _EFFICIENT_TAKES_GROUPS)
            and (mask is None or mask.stride(-1) == 1)
        ):
            return "efficient"
        return "math"

    def fused_or_none(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
        """For the fast path of ``nn.MultiheadAttention``, which has its own unfused fallback."""
        kernel = self.choose_kernel(query, key, value, None, False, False)
        if kernel == "math" or query.shape[-1] % _ALIGNMENT:
            return None
        context: Tensor = self.intercept(None, query, key, value)
        return context

    def intercept(
        self,
        proceed: Redispatch | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        _check(query, key, value)
        kernel = self.choose_kernel(query, key, value, mask, is_causal, enable_gqa)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
        if kernel == "flash":
            size = query.shape[-1]
            padded = [_aligned(item) for item in (query, key, value)]
            output = aten._scaled_dot_product_flash_attention(*padded, dropout, is_causal)[0]
            return output if output.shape[-1] == size else output[..., :size]
        if kernel == "efficient":
            if mask is not None:
                if any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
                    mask = _aligned(mask)[..., : mask.shape[-1]]
                mask = mask.expand(*query.shape[:3], key.shape[2])
            for_backward = torch.is_grad_enabled() and any(
                t.requires_grad for t in (query, key, value)
            )
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(query, key, value, mask, for_backward, dropout, is_causal)[0]
        return aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    """The fused kernels' meta functions would accept these."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Attention needs a query, key and value of one dtype.")
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise RuntimeError("Attention needs a query, key and value of at least two dimensions.")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(tuple(item.shape)) for item in (query, key, value))
        raise RuntimeError(f"Attention cannot combine a query, key and value of shapes {shapes}.")


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor


def _backward_scratch(result: Any, args: dict[str, Any]) -> int:
    """Both kernels accumulate the query's gradient in float32, and keep a sum for each row.

    With grouped queries they first compute key and value gradients for every query head.
    """
    query, key, value = args["query"], args["key"], args["value"]
    batch, heads, length, size = query.shape
    rows = batch * heads * round_up(length, 128)
    groups = heads // key.shape[1]
    expanded = logical_bytes(key, value) * groups if groups > 1 else 0
    return int(4 * rows * (round_up(size, 32) + 1) + expanded)


SCRATCH: Rules = {
    "_scaled_dot_product_flash_attention_backward": _backward_scratch,
    "_scaled_dot_product_efficient_attention_backward": _backward_scratch,
}
