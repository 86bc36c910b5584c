"""The inference fast paths of ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer``.

Each is one op that hides large intermediates, among them the whole attention matrix. These
expansions allocate and free in the order that the kernels do.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nbsize.tracer.kernels.rules import Rules

#: ``(query, key, value) -> context`` without an attention matrix, or None if it cannot.
FusedAttention = Callable[[Tensor, Tensor, Tensor], Tensor | None]

_PADDING_MASK = 1


def expansions(fused_attention: FusedAttention | None = None) -> Rules:
    return {
        "_native_multi_head_attention": lambda _, args: _attention(args, fused_attention),
        "_transformer_encoder_layer_fwd": functools.partial(
            _under_callers_autocast, fused_attention
        ),
    }


def _attention(args: dict[str, Any], fused: FusedAttention | None) -> tuple[Tensor, Tensor | None]:
    tokens, heads, mask = args["query"], args["num_head"], args["mask"]
    batch, length, width = tokens.shape
    packed = F.linear(tokens, args["qkv_weight"], args["qkv_bias"])
    packed = packed.view(batch, length, 3, heads, width // heads).permute(2, 0, 3, 1, 4)
    context = fused(*packed) if fused and mask is None and not args["need_weights"] else None
    weights = None
    if context is None:
        packed = packed.contiguous()
        weights = _attention_weights(packed[0], packed[1], mask, args["mask_type"])
        context = packed[0]
        torch.bmm(weights.flatten(0, 1), packed[2].flatten(0, 1), out=context.flatten(0, 1))
        if not args["need_weights"]:
            weights = None
    output = F.linear(context.transpose(1, 2).flatten(2), args["proj_weight"], args["proj_bias"])
    if weights is not None and args["average_attn_weights"]:
        weights = weights.sum(1).div_(heads)
    return output, weights


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, mask_type: int) -> Tensor:
    scores = (query @ key.mT).mul_(query.shape[-1] ** -0.5)
    if mask is None:
        return torch.ops.aten._softmax.out(scores, -1, False, out=scores)  # type: ignore[no-any-return]
    blocked = mask.bool()
    if mask_type == _PADDING_MASK:
        blocked = blocked[:, None, None]
    return scores.masked_fill_(blocked, -torch.inf).softmax(-1)


def _under_callers_autocast(*args: Any) -> Tensor:
    """The CPU's autocast acts on the ops inside this kernel, but is off inside a dispatch mode."""
    with torch.overrides.enable_reentrant_dispatch():
        is_on = torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", torch.get_autocast_dtype("cpu")) if is_on else nullcontext():
        return _encoder_layer(*args)


def _encoder_layer(
    fused: FusedAttention | None, as_layer: Callable[..., Any], args: dict[str, Any]
) -> Tensor:
    def norm(number: int, tokens: Tensor) -> Any:
        weight, bias = args[f"norm_weight_{number}"], args[f"norm_bias_{number}"]
        shape = [args["embed_dim"]]
        return as_layer(weight, F.layer_norm, tokens, shape, weight, bias, args["eps"])

    def linear(number: int, tokens: Tensor) -> Any:
        weight = args[f"ffn_weight_{number}"]
        return as_layer(weight, F.linear, tokens, weight, args[f"ffn_bias_{number}"])

    def attend(tokens: Tensor) -> Tensor:
        extra = {"query": tokens, "num_head": args["num_heads"], "need_weights": False}
        return _attention(args | extra, fused)[0]

    source, norm_first = args["src"], args["norm_first"]
    x = norm(1, source) if norm_first else source
    x = as_layer(args["qkv_weight"], attend, x).add_(source)
    residual = x = x if norm_first else norm(1, x)
    x = norm(2, x) if norm_first else x
    activate = torch.ops.aten.gelu_ if args["use_gelu"] else torch.relu_
    x = linear(2, activate(linear(1, x))).add_(residual)
    return x if norm_first else norm(2, x)  # type: ignore[no-any-return]
