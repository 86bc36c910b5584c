"""The inference fast paths of ``nn.MultiheadAttention`` and ``nn.TransformerEncoder``.

A fast path is one op that hides large intermediates, among them the whole attention matrix. These
expansions allocate and free in the order that the kernels do.

The encoder also drops a batch's padding by packing the real tokens into a nested tensor, which
cannot be a phantom. Here they become one dense sequence instead, and ``PackedTokens`` remembers
where each came from. Only attention needs to know: the rest of a layer works token by token.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nbsize.introspect import torch_internals
from nbsize.introspect.private_api import private_op
from nbsize.tracer.kernels.rules import InvalidCall, Rules, TraceAccess
from nbsize.tracer.kernels.set_operations import count_mask

#: ``(query, key, value) -> context`` without an attention matrix, or None if it cannot.
FusedAttention = Callable[[Tensor, Tensor, Tensor], Tensor | None]

_PADDING_MASK = 1
FULL_LENGTH = (
    "nn.TransformerEncoder drops padding in inference, but the values of its mask are not known. "
    "Every sequence is taken to be of full length, which is the upper bound."
)


@dataclass(frozen=True)
class PackedTokens:
    batch: int
    longest: int
    #: For each token, its sample and its place in that.
    positions: tuple[Tensor, ...]
    #: The CPU pads and selects with ops of torch's, where CUDA has kernels that copy directly.
    is_on_cpu: bool

    def holds(self, tokens: Tensor) -> bool:
        return tokens.shape[:2] == (1, len(self.positions[0]))

    def pad(self, tokens: Tensor) -> Tensor:
        """To the longest sequence."""
        shape = self.batch, self.longest, tokens.shape[-1]
        _one_by_one = tokens.new_empty(shape) if self.is_on_cpu else None
        return tokens.new_zeros(shape).index_put_(self.positions, tokens[0])

    def pack(self, padded: Tensor) -> Tensor:
        if not self.is_on_cpu:
            return padded[self.positions][None]
        # A mask of every value is made for each sample, and those are stacked and selected by.
        masks = padded.new_empty((2, *padded.shape), dtype=torch.bool)
        _counted = count_mask(padded, masks[0])
        return padded[self.positions][None]

    def is_padding(self) -> Tensor:
        padding = self.positions[0].new_ones((self.batch, self.longest), dtype=torch.bool)
        return padding.index_put_(self.positions, padding.new_zeros(()))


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
    """A fused kernel reads the packed tokens directly. Otherwise they are padded to the longest."""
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


# Entering and leaving the packed form


class PackedBatches:
    """The expansions of the three ops with which the encoder enters and leaves its packed form."""

    def __init__(self, *, is_on_cpu: bool) -> None:
        self._is_on_cpu = is_on_cpu
        self._packing: PackedTokens | None = None

    def packing_of(self, tokens: Tensor) -> PackedTokens | None:
        return self._packing if self._packing and self._packing.holds(tokens) else None

    def is_left_aligned(self, tracing: TraceAccess, args: dict[str, Any]) -> bool:
        is_token = _known_mask(tracing, args)
        if is_token is None:
            tracing.assume(FULL_LENGTH)
            # The costlier answer. Packing takes more on the CPU, and fuses attention on CUDA.
            return self._is_on_cpu
        with torch_internals.plain_torch():
            return not bool((is_token[:, 1:] > is_token[:, :-1]).any())

    def pack(self, tracing: TraceAccess, args: dict[str, Any]) -> Tensor:
        padded, mask = args["t"], args["mask"]
        known = _known_mask(tracing, args)
        if known is None:
            tracing.assume(FULL_LENGTH)
            mask, count, longest = torch.ones_like(mask), mask.numel(), mask.shape[1]
        else:
            with torch_internals.plain_torch():
                # A sequence ends at its first padding.
                lengths = known.cummin(1).values.sum(1)
                count, longest = int(lengths.sum()), int(lengths.max())
            mask = mask.cummin(1).values
        # Only the values of these positions are of use: a real run has no such tensor.
        with tracing.unrecorded():
            positions = torch.nonzero_static(mask, size=count).unbind(1)
        self._packing = PackedTokens(len(mask), longest, positions, self._is_on_cpu)
        return self._packing.pack(padded)

    def unpack(self, tracing: TraceAccess, args: dict[str, Any]) -> Any:
        tokens = args["self"]
        packing = None if tokens.is_nested else self.packing_of(tokens)
        if packing is None:
            return NotImplemented
        self._packing = None
        shape = packing.batch, packing.longest, tokens.shape[-1]
        # Each sample is padded, they are stacked, and the stack is padded to the input's length.
        _stages = [tokens.new_empty(shape) for _ in range(2 if self._is_on_cpu else 0)]
        padded = tokens.new_full(args["output_size"] or shape, args["padding"])
        return padded.index_put_(packing.positions, tokens[0])


def _known_mask(tracing: TraceAccess, args: dict[str, Any]) -> Tensor | None:
    """The mask's values. None if they are unknown, or all padding, as generated ids can be."""
    padded, mask = args["t"], args["mask"]
    if padded.dim() != 3 or mask.shape != padded.shape[:2]:
        raise InvalidCall(
            f"A padding mask of shape {tuple(mask.shape)} does not fit {tuple(padded.shape)}."
        )
    values = tracing.peek(mask)
    with torch_internals.plain_torch():
        return values if values is not None and bool(values.any()) else None
