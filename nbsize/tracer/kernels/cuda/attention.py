"""Runs ``scaled_dot_product_attention`` as the op that a card would, with its operands prepared."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend

from nbsize.hardware.device import Hardware
from nbsize.introspect.patching import do_nothing
from nbsize.introspect.private_api import private_op
from nbsize.introspect.spare_key import Redispatch
from nbsize.tracer.kernels.cuda.attention_choice import (
    CUDNN,
    EFFICIENT,
    FLASH,
    UNFUSED,
    AttentionCall,
    choose_kernel,
)
from nbsize.tracer.kernels.rules import Assume, InvalidCall

_ALIGNMENT = 8
_NAMES = {FLASH: "Flash attention", EFFICIENT: "Memory-efficient attention", CUDNN: "cuDNN"}


class Attention:
    def __init__(self, hardware: Hardware, assume: Assume = do_nothing) -> None:
        self._hardware = hardware
        self._assume = assume

    def fused_or_none(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
        """For the fast path of ``nn.MultiheadAttention``, which has its own unfused fallback."""
        if query.shape[-1] % _ALIGNMENT:
            return None
        call = AttentionCall(query, key, value)
        kernel = self._choose(call)
        return None if kernel == UNFUSED else _FUSED[kernel](call)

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
        call = AttentionCall(query, key, value, mask, dropout, is_causal, enable_gqa).batched()
        kernel = self._choose(call)
        if kernel != UNFUSED:
            output = _FUSED[kernel](call)
            return output if output.dim() == query.dim() else output.squeeze(0)
        mask = _additive(mask, query)
        return private_op("_scaled_dot_product_attention_math")(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]

    def _choose(self, call: AttentionCall) -> SDPBackend:
        if not all(item.numel() for item in call.operands):
            return UNFUSED
        kernel, objections = choose_kernel(call, self._hardware)
        if kernel is None:
            reasons = [f"{_NAMES[item]} is ruled out: {why}." for item, why in objections.items()]
            raise InvalidCall(
                f"torch would find no attention kernel on {self._hardware.name}. "
                + " ".join([*reasons, "The other kernels are turned off."])
            )
        if kernel == UNFUSED:
            # The memory-efficient kernel takes the most, so its objection is the one to remove.
            first = next(iter(objections.values()), "torch's settings ask for that")
            self._assume(
                "Attention is unfused, so its memory grows with the square of the length: "
                f"{objections.get(EFFICIENT, first)}."
            )
        return kernel


def _flash(call: AttentionCall) -> Tensor:
    size = call.query.shape[-1]
    padded = map(_aligned, call.operands)
    output: Tensor = private_op("_scaled_dot_product_flash_attention")(
        *padded, call.dropout, call.is_causal
    )[0]
    return output if output.shape[-1] == size else output[..., :size]


def _efficient(call: AttentionCall) -> Tensor:
    mask = _additive(call.mask, call.query)
    if mask is not None:
        if any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
            mask = _aligned(mask)[..., : mask.shape[-1]]
        mask = mask.expand(*call.query.shape[:3], call.key.shape[2])
    output: Tensor = private_op("_scaled_dot_product_efficient_attention")(
        *call.operands, mask, call.needs_backward, call.dropout, call.is_causal
    )[0]
    return output


def _cudnn(call: AttentionCall) -> Tensor:
    mask = _additive(call.mask, call.query)
    if mask is not None:
        # Only to refuse a mask of the wrong shape, which the meta kernel never looks at.
        mask.expand(*call.query.shape[:3], call.key.shape[2])
    output: Tensor = private_op("_scaled_dot_product_cudnn_attention")(
        *call.operands, mask, call.needs_backward, call.dropout, call.is_causal
    )[0]
    return output


_FUSED = {FLASH: _flash, EFFICIENT: _efficient, CUDNN: _cudnn}


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    """The fused kernels' meta functions would accept these."""
    if not query.dtype == key.dtype == value.dtype:
        raise InvalidCall("Attention needs a query, key and value of one dtype.")
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise InvalidCall("Attention needs a query, key and value of at least two dimensions.")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(tuple(item.shape)) for item in (query, key, value))
        raise InvalidCall(f"Attention cannot combine a query, key and value of shapes {shapes}.")


def _additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor
