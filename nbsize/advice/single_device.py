"""The changes that save memory on one device. Each is offered only to the jobs it applies to."""

import dataclasses
import glob
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbsize.advice import snippets
from nbsize.advice.change import Change, Edit, no_bound
from nbsize.advice.fitting import sequence_length_of
from nbsize.advice.job import Job, not_installed
from nbsize.advice.trace_arrays import Remainder
from nbsize.advice.usage import Usage
from nbsize.advice.wording import EXPANDABLE, with_expandable_segments
from nbsize.introspect.tensors import HALF, dtype_name
from nbsize.introspect.torch_internals import own_parameters
from nbsize.libraries import peft
from nbsize.libraries.lightning import declarations as lightning
from nbsize.libraries.linear_layers import linear_layers
from nbsize.libraries.transformers import generating
from nbsize.libraries.transformers.pretrained import (
    checkpointing_switch_name,
    has_checkpointing_on,
    pretrained_parts,
)
from nbsize.options.declared import Options
from nbsize.records.schema import LOSS
from nbsize.records.trace import OpRecord
from nbsize.run import what_if
from nbsize.steps.loss import is_plain_cross_entropy, language_models_in

_LOSS_CHUNKS = 8
_LORA_RANK = 16
#: Sequences and generated texts are shortened in sixteenths.
_FRACTIONS = 16
#: A share of the peak that is smaller than this is not worth a change.
_NOTABLE = 0.02
_HAVE_FUSED = frozenset({"Adam", "AdamW"})
_HAVE_FOREACH = frozenset(
    {"Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
    | _HAVE_FUSED
)


def single_device_changes(job: Job) -> list[Change]:
    """Of two with the same effect, the cheaper comes first."""
    if job.trains:
        makers = [_expandable, _optimizer_kernel, _loss_in_chunks, _smaller_batch, _checkpointing]
        makers += [_mixed_precision, _half_weights, _8_bit_optimizer, _adapters, _shorter]
    else:
        makers = [_expandable, _smaller_batch, _half_weights, _quantized, _shorter, _fewer_tokens]
    return [change for make in makers for change in make(job)]


def has_large_softmax(usage: Usage) -> bool:
    return usage.log_softmax_bytes > _NOTABLE * usage.allocated and _peaks_before_optimizer(usage)


def _peaks_before_optimizer(usage: Usage) -> bool:
    return usage.phase != "optimizer"


def _input_size_matters(usage: Usage) -> bool:
    """It may matter even while the optimizer steps, since the model's output is still alive."""
    return _peaks_before_optimizer(usage) or usage.activations_at_peak >= usage.shortfall


def _has_float32_weights(usage: Usage) -> bool:
    return usage.float32_share > 0.25


# Changes that leave the result as it is


def _expandable(job: Job) -> Iterator[Change]:
    settings = job.hardware.allocator
    # torch ignores the setting on Windows.
    if job.hardware.is_cuda and not settings.is_expandable and sys.platform != "win32":
        text = with_expandable_segments(settings.text)
        edit = Edit(EXPANDABLE, {"allocator": text}, snippets.allocator(text))
        yield Change("allocator", "none", edit, lambda usage: usage.shortfall <= 0)


def _optimizer_kernel(job: Job) -> Iterator[Change]:
    def could_help(usage: Usage) -> bool:
        state_fits = usage.state_bytes <= usage.available
        is_the_cause = usage.phase == "optimizer" or not usage.has_room_for_inputs
        return state_fits and is_the_cause and usage.fixed_bytes - usage.state_bytes > 2**10

    used = set(job.traced.optimizers)
    is_default = job.options.step is None and job.options.optimizer is torch.optim.AdamW
    if (
        used == {"AdamW"}
        and is_default
        and job.options.optimizer_kernel is None
        and not lightning.trains_itself(job.model, job.options.given)
    ):
        words, code = "use fused AdamW", snippets.FUSED_ADAMW
        edit = Edit(words, {"optimizer": "adamw_fused"}, code, fuses_optimizer=True)
    elif used and used <= _HAVE_FUSED:
        words = "use the optimizer's fused kernel"
        code = snippets.optimizer_kernel("fused=True, foreach=False")
        edit = Edit(words, {"optimizer_kernel": "fused"}, code, fuses_optimizer=True)
    elif used & _HAVE_FOREACH:
        words = "have the optimizer update one tensor at a time"
        code = snippets.optimizer_kernel("foreach=False")
        edit = Edit(words, {"optimizer_kernel": "per_tensor"}, code, remainder=Remainder({}))
    else:
        return
    yield Change("optimizer", "none", edit, could_help, least_fixed_bytes=lambda x: x.state_bytes)


def _has_default_cross_entropy(job: Job) -> bool:
    """Whether nbsize's default loss is cross-entropy. One inside the model cannot be replaced."""
    is_default = job.options.loss is None and job.options.step is None
    return is_default and any(
        isinstance(event, OpRecord)
        and (event.layer, event.phase) == (LOSS, "loss")
        and "nll_loss" in event.name
        for event in job.traced.trace.events
    )


def _loss_in_chunks(job: Job) -> Iterator[Change]:
    options = job.options
    is_given = is_plain_cross_entropy(options.loss) or (
        options.loss is None and job.traced.example.target is not None
    )
    owners = [] if is_given else language_models_in(job.model)
    if options.loss_chunks or not (is_given or owners or _has_default_cross_entropy(job)):
        return
    paths = [path for path, module in job.model.named_modules() if module in owners]
    code = snippets.chunked_loss(_LOSS_CHUNKS, paths)
    edit = Edit(f"compute the loss in {_LOSS_CHUNKS} chunks", {"loss_chunks": _LOSS_CHUNKS}, code)
    yield Change("loss", "none", edit, has_large_softmax)


def _smaller_batch(job: Job) -> Iterator[Change]:
    accumulates = job.trains and not job.traced.steps_itself
    least = 2 if job.normalizes_batches else 1

    def edit(level: int, earlier: Mapping[str, Any]) -> Edit:
        whole = earlier.get("batch_size", job.batch_size)
        parts = math.ceil(whole / (level + least - 1))
        # For a given number of parts, even ones take the least memory.
        part = math.ceil(whole / parts)
        if parts == 1:
            return Edit("", {}, "")
        if not accumulates:
            words = f"reduce the batch size to {part}"
            return Edit(words, {"batch_size": part}, snippets.BATCH_SIZE.format(part))
        steps = parts * job.options.accumulation_steps
        words = f"accumulate gradients over {steps} batches of {part}"
        code = snippets.accumulation(part, job.options.batch_dim, job.loss_is_mean_over)
        if part == 1 and job.has_generated_padding:
            words, code = f"{words} without padding", f"{snippets.UNPADDED}\n{code}"
        return Edit(words, {"batch_size": part, "accumulation_steps": steps}, code)

    largest = math.ceil(job.batch_size / 2)
    if job.batch_size > 1 and largest >= least:
        keeps_result = not job.trains or (accumulates and not job.normalizes_batches)
        levels = largest - least + 1
        yield Change(
            "batch", "none" if keeps_result else "training", edit, _input_size_matters, levels
        )


def _checkpointing(job: Job) -> Iterator[Change]:
    chosen = job.options.checkpointing
    if chosen is True or not all(isinstance(item, str) for item in chosen or ()):
        return
    names = [
        block.name
        for block in job.blocks
        if not any(
            f"{block.name}.".startswith(f"{name}.") or name.startswith(f"{block.name}.")
            for name in job.traced.recomputed
        )
    ]
    switch = checkpointing_switch_name(job.model) if job.is_pretrained else None
    has_cache = bool(pretrained_parts(job.model))

    def edit(level: int, earlier: Mapping[str, Any]) -> Edit:
        # The first blocks are chosen, since their activations are alive for longest.
        some = names[: len(names) + 1 - level]
        count = f"all {len(names)}" if level == 1 else f"{len(some)} of the {len(names)}"
        words = f"checkpoint the activations of {count} blocks"
        if level == 1 and switch and not chosen:
            code = snippets.OWN_CHECKPOINTING.format(switch)
            return Edit(words, {"checkpointing": True}, code, some)
        patterns = [*(chosen or ()), *map(glob.escape, some)]
        code = snippets.checkpointing(some, has_cache=has_cache)
        return Edit(words, {"checkpointing": patterns}, code, some)

    if names:
        yield Change("checkpointing", "none", edit, _peaks_before_optimizer, len(names))


# Changes to the numerics


def _half_precision(job: Job, how: str) -> dict[str, Any]:
    return {"precision": f"{'bf16' if job.hardware.half_dtype == 'bfloat16' else '16'}-{how}"}


def _at_best_in_half(baseline: Usage, nbytes: int) -> float:
    return nbytes / 2 if baseline.float32_share else nbytes


def _options_under(job: Job, overrides: Mapping[str, Any]) -> Options:
    """The options with the precision that a row is traced in. Its code must give those dtypes."""
    precision = overrides.get("precision", job.options.precision)
    return dataclasses.replace(job.options, precision=precision)


def _mixed_precision(job: Job) -> Iterator[Change]:
    def could_help(usage: Usage) -> bool:
        return _has_float32_weights(usage) and _peaks_before_optimizer(usage)

    uses_fsdp = job.options.parallel and job.options.parallel.uses_fsdp
    is_set = job.options.precision is not None or job.weight_dtype != torch.float32
    if (is_set and job.options.precision != "32-true") or job.traced.steps_itself or uses_fsdp:
        return
    half = job.hardware.half_dtype
    code = snippets.autocast(job.hardware.device_type, half)
    edit = Edit(f"use {half} mixed precision", _half_precision(job, "mixed"), code)
    yield Change("precision", "numerics", edit, could_help)


def _half_weights(job: Job) -> Iterator[Change]:
    half = job.hardware.half_dtype

    def code(overrides: Mapping[str, Any]) -> str:
        is_quantized = "quantize" in overrides or job.options.quantize is not None
        lines = [(snippets.CAST_ON_LOADING if is_quantized else snippets.CAST).format(half)]
        if job.options.mixed_dtype:
            lines.append(snippets.WITHOUT_MIXED_PRECISION)
        if job.options.lora is not None and "quantize" not in overrides:
            lines.append(snippets.ADAPTERS_IN_HALF)
        return "\n".join(lines)

    def least(baseline: Usage) -> float:
        return baseline.state_bytes / 2

    refuses_casts = job.is_pretrained and getattr(job.model, "is_quantized", False)
    # Small updates vanish in float16 weights, so those are offered only for inference.
    is_usable = half == "bfloat16" or not job.trains
    if job.weight_dtype == torch.float32 and is_usable and not refuses_casts:
        edit = Edit(f"cast the weights to {half}", _half_precision(job, "true"), code)
        yield Change("precision", "numerics", edit, _has_float32_weights, least_fixed_bytes=least)


def _8_bit_optimizer(job: Job) -> Iterator[Change]:
    def could_help(usage: Usage) -> bool:
        return usage.arrays.optimizer_bytes > _NOTABLE * usage.allocated

    def least(baseline: Usage) -> float:
        gradients = baseline.arrays.grad_bytes
        # The optimizer keeps two bytes for each element of a gradient.
        widest = max((item.itemsize for item in nn.Module.parameters(job.model)), default=4)
        state = 2 * gradients / max(widest, 4 if baseline.float32_share else 2)
        return _at_best_in_half(baseline, baseline.arrays.weight_bytes + gradients) + state

    layout = job.options.parallel
    is_replicated = layout is not None and not (layout.uses_fsdp or layout.tp)
    is_sharded = job.sizing.inventory.mesh_shape and not is_replicated
    is_adam = set(job.traced.optimizers) in ({"Adam"}, {"AdamW"})
    lacks_kernel = job.hardware.is_mps or not_installed("bitsandbytes")
    if is_adam and not (job.traced.steps_itself or is_sharded or lacks_kernel):
        # Two bytes take the place of two or three floats.
        words, remainder = "use 8-bit AdamW", Remainder({"optimizer": 2 / 12})
        edit = Edit(words, {"optimizer": "adamw_8bit"}, snippets.ADAMW_8BIT, remainder=remainder)
        yield Change("optimizer", "numerics", edit, could_help, least_fixed_bytes=least)


def _quantized(job: Job) -> Iterator[Change]:
    for scheme, bits in (("int8", 8), ("nf4", 4)) if _can_quantize(job) else ():
        edit = _quantizing(job, scheme, f"quantize the linear layers to {bits} bits ({scheme})")
        yield Change("quantize", "numerics", edit, least_fixed_bytes=no_bound)


def _can_quantize(job: Job) -> bool:
    # A quantized config may have been widened for this card, and transformers still refuses.
    is_packed = job.source.quantization or any(item.packing for item in job.sizing.inventory.layers)
    is_split = job.options.parallel and job.options.parallel.tp
    is_blocked = is_packed or is_split or job.is_distributed or not_installed("bitsandbytes")
    return job.is_pretrained and not is_blocked and not job.has_adapters


def _quantizing(job: Job, scheme: str, words: str) -> Edit:
    def code(overrides: Mapping[str, Any]) -> str:
        options = _options_under(job, overrides)
        dtype = options.weight_dtype or job.weight_dtype or torch.float32
        compute_dtype = what_if.compute_dtype(job.model, options)
        lines = [snippets.quantized(scheme, dtype_name(dtype), dtype_name(compute_dtype))]
        if job.trains:
            switch = (
                checkpointing_switch_name(job.model) if has_checkpointing_on(job.model) else None
            )
            lines.append(snippets.quantized_training(switch, widens=options.weight_dtype is None))
        if job.options.lora is not None and options.weight_dtype in HALF:
            lines.append(snippets.ADAPTERS_IN_HALF)
        return "\n".join(lines)

    options: dict[str, Any] = {"quantize": scheme}
    # By default the unquantized weights become float32. Only float16 needs that in order to train.
    if job.trains and job.weight_dtype == torch.bfloat16 and job.options.precision is None:
        options["precision"] = "bf16-true"
    return Edit(words, options, code)


# Changes to what is trained or computed


def _adapters(job: Job) -> Iterator[Change]:
    lora = None
    if job.options.lora is None:
        if job.has_adapters or job.is_distributed or not_installed("peft"):
            return
        try:
            config, heads, unfit = peft.config_for(job.source.unwrapped, _LORA_RANK)
        except ValueError:
            return

        def code(overrides: Mapping[str, Any]) -> str:
            is_half = _options_under(job, overrides).weight_dtype in HALF
            return snippets.lora(_LORA_RANK, config.exclude_modules, is_half=is_half)

        def least(baseline: Usage) -> float:
            return _at_best_in_half(baseline, baseline.arrays.weight_bytes)

        words = f"train only LoRA adapters of rank {_LORA_RANK}"
        users = _layers_that_keep_activations(job, without_adapters={*heads, *unfit})
        remainder = Remainder(
            {"grad": 0, "optimizer": 0, "temporary": 0, "communication": 0}, users
        )
        edit = Edit(words, {"lora": _LORA_RANK}, code, remainder=remainder)
        lora = Change("lora", "training", edit, least_fixed_bytes=least)
        yield lora
    if _can_quantize(job):
        edit = _quantizing(job, "nf4", "quantize the frozen weights to 4 bits (QLoRA)")
        effect: Any = "training" if lora else "numerics"
        yield Change("quantize", effect, edit, least_fixed_bytes=no_bound, needs=lora)


def _layers_that_keep_activations(job: Job, without_adapters: set[str]) -> set[str]:
    """The layers that save as much for backward under LoRA as they do now.

    Gradients still flow through the blocks that follow an adapter, and an adapter saves its layer's
    input. A layer with other weights may save less once those are frozen.
    """
    linear = linear_layers(job.source.unwrapped)
    adapted = {layer for name, layer in linear.items() if name not in without_adapters}
    blocks = [set(nn.Module.modules(block.module)) for block in job.blocks]
    later = set().union(*[layers for layers in blocks if layers & adapted][1:])
    return {
        node.name
        for node in job.nodes
        if node.module in later and (node.module in adapted or not own_parameters(node.module))
    }


def _shorter(job: Job) -> Iterator[Change]:
    length = sequence_length_of(job.sizing) or 0

    def edit(level: int, earlier: Mapping[str, Any]) -> Edit:
        shorter = length * level // _FRACTIONS
        options: dict[str, Any] = {"sequence_length": shorter}
        if job.traced.example.origin:
            options = {"input_size": [job.batch_size, shorter]}
        code = f"max_length = {shorter}  # truncate or split your inputs to this length"
        words = f"reduce the sequence length to {shorter:,}"
        return Edit(words, options, code, length_share=shorter / length)

    if length >= 2 * _FRACTIONS:
        yield Change("length", "training", edit, _input_size_matters, _FRACTIONS - 1)


def _fewer_tokens(job: Job) -> Iterator[Change]:
    settings = dict(job.options.generate or {})
    count = generating.stated_tokens(settings) or 0
    is_json = all(isinstance(item, bool | int | float | str | None) for item in settings.values())

    def edit(level: int, earlier: Mapping[str, Any]) -> Edit:
        fewer = count * level // _FRACTIONS
        options = {"generate": settings | {"max_new_tokens": fewer}}
        code = f"max_new_tokens = {fewer}  # pass it to generate()"
        return Edit(f"generate only {fewer:,} tokens", options, code)

    if is_json and count >= 2 * _FRACTIONS:
        yield Change("tokens", "training", edit, lambda x: x.phase == "decode", _FRACTIONS - 1)
