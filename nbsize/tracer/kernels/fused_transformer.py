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

from nbsize.introspect.private_api import private_op
from nbsize.tracer.kernels.packed_batches import PackedBatches, PackedTokens
from nbsize.tracer.kernels.rules import Rules, TraceAccess

#: ``(query, key, value) -> context`` without an attention matrix, or None if it cannot.
FusedAttention = Callable[[Tensor, Tensor, Tensor], Tensor | None]

_PADDING_MASK = 1


def expansions(fused_attention: FusedAttention | None = None) -> Rules:
    batches = PackedBatches(is_on_cpu=fused_attention is None)

    def attend(args: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        if packing := batches.packing_of(args["query"]):
            return _packed_attention(args, fused_attention, packing), None
        return _attention(args, fused_attention)

    return {
        "_native_multi_head_attention": lambda _, args: attend(args),
        "_transformer_encoder_layer_fwd": functools.partial(_under_callers_autocast, attend),
        "_nested_tensor_from_mask_left_aligned": batches.is_left_aligned,
        "_nested_tensor_from_mask": batches.pack,
        "to_padded_tensor": batches.unpack,
    }


def _by_heads(qkv: Tensor, heads: int) -> Tensor:
    """Queries, keys and values, each by sample, head and token."""
    return qkv.view(*qkv.shape[:2], 3, heads, qkv.shape[2] // (3 * heads)).permute(2, 0, 3, 1, 4)


def _packed_attention(
    args: dict[str, Any], fused: FusedAttention | None, batch: PackedTokens
) -> Tensor:
    """A fused kernel reads the tokens as they lie. Otherwise they are padded to the longest."""
    qkv = F.linear(args["query"], args["qkv_weight"], args["qkv_bias"])
    if fused:
        query, key, value = _by_heads(qkv, args["num_head"])
        # No query meets more keys than the longest sequence has.
        context = fused(query, key[:, :, : batch.longest], value[:, :, : batch.longest])
        del query, key, value
        if context is not None:
            context = context.transpose(1, 2).flatten(2)
            return F.linear(context, args["proj_weight"], args["proj_bias"])
    qkv = _by_heads(batch.pad(qkv), args["num_head"]).contiguous()
    # The softmax takes one sample at a time, on a copy.
    sample = qkv.new_empty((args["num_head"], batch.longest, batch.longest))
    weights = _attention_weights(qkv[0], qkv[1], batch.is_padding(), _PADDING_MASK)
    del sample
    torch.bmm(weights.flatten(0, 1), qkv[2].flatten(0, 1), out=qkv[0].flatten(0, 1))
    del weights
    context = batch.pack(qkv[0].transpose(1, 2).flatten(2))
    return F.linear(context, args["proj_weight"], args["proj_bias"])


def _attention(args: dict[str, Any], fused: FusedAttention | None) -> tuple[Tensor, Tensor | None]:
    tokens, heads, mask = args["query"], args["num_head"], args["mask"]
    packed = _by_heads(F.linear(tokens, args["qkv_weight"], args["qkv_bias"]), heads)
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
        return private_op("_softmax.out")(scores, -1, False, out=scores)  # type: ignore[no-any-return]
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
    attention: Callable[..., Any], tracing: TraceAccess, args: dict[str, Any]
) -> Tensor:
    as_layer = tracing.as_layer

    def norm(number: int, tokens: Tensor) -> Any:
        weight, bias = args[f"norm_weight_{number}"], args[f"norm_bias_{number}"]
        shape = [args["embed_dim"]]
        return as_layer(weight, F.layer_norm, tokens, shape, weight, bias, args["eps"])

    def linear(number: int, tokens: Tensor) -> Any:
        weight = args[f"ffn_weight_{number}"]
        return as_layer(weight, F.linear, tokens, weight, args[f"ffn_bias_{number}"])

    def attend(tokens: Tensor) -> Any:
        extra = {"query": tokens, "num_head": args["num_heads"], "need_weights": False}
        return attention(args | extra)[0]

    source, norm_first = args["src"], args["norm_first"]
    x = norm(1, source) if norm_first else source
    x = as_layer(args["qkv_weight"], attend, x).add_(source)
    residual = x = x if norm_first else norm(1, x)
    x = norm(2, x) if norm_first else x
    activate = torch.ops.aten.gelu_ if args["use_gelu"] else torch.relu_
    x = linear(2, activate(linear(1, x))).add_(residual)
    return x if norm_first else norm(2, x)  # type: ignore[no-any-return]
