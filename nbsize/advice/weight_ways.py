"""The ways that change the weights: half precision, quantizing and adapters."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbsize.advice import old_snippets as snippets
from nbsize.advice.outcomes import Outcome
from nbsize.advice.situation import Situation, absent
from nbsize.advice.way import Way, fixed
from nbsize.introspect.tensors import HALF, dtype_name
from nbsize.libraries import peft
from nbsize.libraries.transformers import switches
from nbsize.options.declared import Options
from nbsize.run import what_if

_LORA_RANK = 16


def is_float32(outcome: Outcome) -> bool:
    return outcome.float32_share > 0.25


def half_precision(now: Situation, how: str) -> dict[str, Any]:
    return {"precision": f"{'bf16' if now.hardware.half_dtype == 'bfloat16' else '16'}-{how}"}


def _options_under(now: Situation, planned: Mapping[str, Any]) -> Options:
    """With the precision that a plan is traced in. The code must give the model those dtypes."""
    precision = planned.get("precision", now.options.precision)
    return dataclasses.replace(now.options, precision=precision)


def half_weights(now: Situation) -> Iterator[Way]:
    half = now.hardware.half_dtype

    def code(planned: Mapping[str, Any]) -> str:
        is_quantized = "quantize" in planned or now.options.quantize is not None
        lines = [snippets.cast_on_loading(half) if is_quantized else snippets.cast(half)]
        if now.options.mixed_dtype:
            lines.append(snippets.WITHOUT_MIXED_PRECISION)
        if now.options.lora is not None and "quantize" not in planned:
            lines.append(snippets.ADAPTERS_IN_HALF)
        return "\n".join(lines)

    refuses_casts = now.is_pretrained and getattr(now.model, "is_quantized", False)
    # Weights in float16 lose small updates, so it is no way to train.
    is_usable = half == "bfloat16" or not now.trains
    if now.weight_dtype == torch.float32 and is_usable and not refuses_casts:
        change = fixed(f"cast the weights to {half}", half_precision(now, "true"), code)
        yield Way(
            "precision",
            "numerics",
            change,
            is_float32,
            lowers_floor=True,
            least_floor=lambda item: item.state_bytes / 2,
        )


def in_half(outcome: Outcome, nbytes: int) -> float:
    """At best, once the weights are in half precision."""
    return nbytes / 2 if outcome.float32_share else nbytes


def _can_quantize(now: Situation) -> bool:
    is_packed = any(layer.packing for layer in now.sizing.inventory.layers)
    is_split = now.options.parallel and now.options.parallel.tp
    is_blocked = is_packed or is_split or now.is_spread_already or absent("bitsandbytes")
    return now.is_pretrained and not is_blocked and not _has_adapters(now)


def _has_adapters(now: Situation) -> bool:
    return any(peft.is_adapted(node.module) for node in now.nodes)


def _quantize(now: Situation, scheme: str, words: str) -> Any:
    def code(planned: Mapping[str, Any]) -> str:
        options = _options_under(now, planned)
        dtype = options.weight_dtype or now.weight_dtype or torch.float32
        compute_dtype = what_if.compute_dtype(now.model, options)
        lines = [snippets.quantized(scheme, dtype_name(dtype), dtype_name(compute_dtype))]
        if now.trains:
            switch = switches.switch_name(now.model) if switches.is_on(now.model) else None
            lines.append(snippets.quantized_training(switch, widens=options.weight_dtype is None))
        if now.options.lora is not None and options.weight_dtype in HALF:
            lines.append(snippets.ADAPTERS_IN_HALF)
        return "\n".join(lines)

    options: dict[str, Any] = {"quantize": scheme}
    # What is not quantized is otherwise widened to float32, as float16 needs in order to train.
    if now.trains and now.weight_dtype == torch.bfloat16 and now.options.precision is None:
        options["precision"] = "bf16-true"
    return fixed(words, options, code)


def quantized(now: Situation) -> Iterator[Way]:
    for scheme in ("int8", "nf4") if _can_quantize(now) else ():
        change = _quantize(now, scheme, f"quantize the linear layers to {scheme}")
        yield Way("quantize", "numerics", change, lowers_floor=True)


def adapters(now: Situation) -> Iterator[Way]:
    lora = None
    if now.options.lora is None:
        if _has_adapters(now) or now.is_spread_already or absent("peft"):
            return
        try:
            config, _, _ = peft.config_for(now.source.unwrapped, _LORA_RANK)
        except ValueError:
            return

        def code(planned: Mapping[str, Any]) -> str:
            is_half = _options_under(now, planned).weight_dtype in HALF
            return snippets.lora(_LORA_RANK, config.exclude_modules, is_half=is_half)

        change = fixed(f"train only LoRA adapters of rank {_LORA_RANK}", {"lora": _LORA_RANK}, code)
        lora = Way(
            "lora",
            "training",
            change,
            lowers_floor=True,
            least_floor=lambda item: in_half(item, item.sketch.weight_bytes),
        )
        yield lora
    if _can_quantize(now):
        change = _quantize(now, "nf4", "quantize the frozen weights to nf4 (QLoRA)")
        yield Way(
            "quantize", "training" if lora else "numerics", change, lowers_floor=True, needs=lora
        )
