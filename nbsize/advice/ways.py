"""The ways to save memory on one device, cheapest first, each only where it applies."""

import glob
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbsize.advice import old_snippets as snippets
from nbsize.advice.outcomes import Outcome
from nbsize.advice.situation import Situation, absent
from nbsize.advice.way import EFFECTS, Change, Way, fixed
from nbsize.advice.weight_ways import (
    adapters,
    half_precision,
    half_weights,
    in_half,
    is_float32,
    quantized,
)
from nbsize.libraries.lightning import declarations as lightning
from nbsize.libraries.transformers import generating, switches
from nbsize.libraries.transformers.pretrained import pretrained_parts
from nbsize.records.schema import LOSS
from nbsize.records.trace import OpRecord
from nbsize.steps import chunked_loss

_LOSS_CHUNKS = 8
#: An input, or a generation, is cut in steps of this part of it.
_STEPS = 16
#: A part of the peak that is smaller than this is not worth a change.
_NOTABLE = 0.02
_HAVE_FUSED = frozenset({"Adam", "AdamW"})
_STEP_ALL_AT_ONCE = frozenset(
    {"Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
    | _HAVE_FUSED
)


def ways_on_one_device(now: Situation) -> list[Way]:
    if not now.trains:
        makers = [_expandable, _smaller_batch, half_weights, quantized, _shorter, _fewer_tokens]
        return [way for make in makers for way in make(now)]
    makers = [_expandable, _optimizer_kernel, _loss_in_chunks, _smaller_batch, _checkpointing]
    makers += [_mixed_precision, half_weights, _small_optimizer, adapters, _shorter]
    ways = [way for make in makers for way in make(now)]
    # Under batch norm a smaller batch has moved to the last rank.
    return sorted(ways, key=lambda way: EFFECTS.index(way.effect))


def _outside_the_optimizer(outcome: Outcome) -> bool:
    return outcome.phase != "optimizer"


def _input_matters(outcome: Outcome) -> bool:
    """A step's output is still alive while the optimizer steps."""
    return _outside_the_optimizer(outcome) or outcome.activations_at_peak >= outcome.shortfall


def has_large_softmax(outcome: Outcome) -> bool:
    is_large = outcome.log_softmax_bytes > _NOTABLE * outcome.allocated
    return is_large and _outside_the_optimizer(outcome)


# Ways that leave the result as it is


def _expandable(now: Situation) -> Iterator[Way]:
    settings = now.hardware.allocator
    # torch ignores the setting on Windows.
    if now.hardware.is_gpu and not settings.is_expandable and sys.platform != "win32":
        others = re.sub(r"expandable_segments\s*:\s*\w+,?", "", settings.text).strip(" ,")
        text = ",".join(filter(None, (others, "expandable_segments:True")))
        change = fixed(
            "turn on the allocator's expandable segments",
            {"allocator": text},
            snippets.allocator(text),
        )
        yield Way("allocator", "none", change, lambda item: item.shortfall <= 0)


def _optimizer_kernel(now: Situation) -> Iterator[Way]:
    def could_help(outcome: Outcome) -> bool:
        is_enough = outcome.state_bytes <= outcome.available
        is_in_the_way = outcome.phase == "optimizer" or not outcome.has_room_for_inputs
        return is_enough and is_in_the_way and outcome.floor - outcome.state_bytes > 2**10

    used = set(now.traced.optimizers)
    is_built_here = now.options.step is None and now.options.optimizer is torch.optim.AdamW
    if (
        used == {"AdamW"}
        and is_built_here
        and now.options.optimizer_kernel is None
        and not lightning.trains_itself(now.model, now.options.given)
    ):
        change = fixed("use fused AdamW", {"optimizer": "adamw_fused"}, snippets.FUSED_ADAMW)
    elif used and used <= _HAVE_FUSED:
        code = snippets.optimizer_kernel(fused=True)
        change = fixed("use the optimizer's fused kernel", {"optimizer_kernel": "fused"}, code)
    elif used & _STEP_ALL_AT_ONCE:
        code = snippets.optimizer_kernel(fused=False)
        change = fixed(
            "run the optimizer with foreach=False", {"optimizer_kernel": "per_tensor"}, code
        )
    else:
        return
    yield Way(
        "optimizer",
        "none",
        change,
        could_help,
        lowers_floor=True,
        least_floor=lambda item: item.state_bytes,
    )


def _has_default_cross_entropy(now: Situation) -> bool:
    """Whether nbsize computed one for the model's scores. A model's own cannot be replaced."""
    is_default = now.options.loss is None and now.options.step is None
    return is_default and any(
        isinstance(event, OpRecord) and event.layer == LOSS and "nll_loss" in event.name
        for event in now.traced.trace.events
    )


def _loss_in_chunks(now: Situation) -> Iterator[Way]:
    options = now.options
    is_given = chunked_loss.is_plain_cross_entropy(options.loss) or (
        options.loss is None and now.traced.example.target is not None
    )
    owners = [] if is_given else chunked_loss.language_models_in(now.model)
    if options.loss_chunks or not (is_given or owners or _has_default_cross_entropy(now)):
        return
    paths = [path for path, module in now.model.named_modules() if module in owners]
    code = snippets.chunked_loss(_LOSS_CHUNKS, paths)
    words = f"compute the loss in {_LOSS_CHUNKS} chunks"
    yield Way("loss", "none", fixed(words, {"loss_chunks": _LOSS_CHUNKS}, code), has_large_softmax)


def _smaller_batch(now: Situation) -> Iterator[Way]:
    accumulates = now.trains and not now.traced.steps_itself
    least = 2 if now.normalizes_batches else 1

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        whole = earlier.get("batch_size", now.batch_size)
        parts = math.ceil(whole / (size + least - 1))
        # The parts are made as even as they can be, which is the least that so many need.
        part = math.ceil(whole / parts)
        if parts == 1:
            return Change("", {}, "")
        if not accumulates:
            return Change(
                f"reduce the batch size to {part}", {"batch_size": part}, snippets.batch_size(part)
            )
        steps = parts * now.options.accumulation_steps
        words = f"accumulate gradients over {steps} batches of {part}"
        code = snippets.accumulation(part, now.options.batch_dim, now.loss_is_mean_over)
        if part == 1 and now.has_made_up_padding:
            words, code = f"{words} without padding", f"{snippets.UNPADDED}\n{code}"
        return Change(words, {"batch_size": part, "accumulation_steps": steps}, code)

    largest = math.ceil(now.batch_size / 2)
    if now.batch_size > 1 and largest >= least:
        keeps_result = not now.trains or (accumulates and not now.normalizes_batches)
        effect: Any = "none" if keeps_result else "training"
        yield Way("batch", effect, change, _input_matters, largest - least + 1)


def _checkpointing(now: Situation) -> Iterator[Way]:
    chosen = now.options.checkpointing
    if chosen is True or not all(isinstance(item, str) for item in chosen or ()):
        return
    done = now.traced.recomputed
    names = [
        block.name
        for block in now.blocks
        if not any(
            f"{block.name}.".startswith(f"{name}.") or name.startswith(f"{block.name}.")
            for name in done
        )
    ]
    switch = switches.switch_name(now.model) if now.is_pretrained else None

    has_cache = bool(pretrained_parts(now.model))

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        # The first blocks, since their activations are alive for longest.
        some = names[: len(names) + 1 - size]
        if size == 1 and switch and not chosen:
            words = f"checkpoint the activations of all {len(names)} blocks"
            return Change(words, {"checkpointing": True}, snippets.own_checkpointing(switch), some)
        patterns = [*(chosen or ()), *map(glob.escape, some)]
        code = snippets.checkpointing(some, has_cache=has_cache)
        count = f"all {len(names)}" if size == 1 else f"{len(some)} of the {len(names)}"
        return Change(
            f"checkpoint the activations of {count} blocks", {"checkpointing": patterns}, code, some
        )

    if names:
        yield Way("checkpointing", "none", change, _outside_the_optimizer, len(names))


# Ways that change numerics


def _mixed_precision(now: Situation) -> Iterator[Way]:
    uses_fsdp = now.options.parallel and now.options.parallel.uses_fsdp
    is_set = now.options.precision is not None or now.weight_dtype != torch.float32
    if (is_set and now.options.precision != "32-true") or now.traced.steps_itself or uses_fsdp:
        return
    code = snippets.autocast(now.hardware.device_type, now.hardware.half_dtype)
    change = fixed(
        f"use {now.hardware.half_dtype} mixed precision", half_precision(now, "mixed"), code
    )
    yield Way(
        "precision",
        "numerics",
        change,
        lambda item: is_float32(item) and _outside_the_optimizer(item),
    )


def _small_optimizer(now: Situation) -> Iterator[Way]:
    def least_floor(outcome: Outcome) -> float:
        gradients = outcome.sketch.grad_bytes
        # It keeps two bytes for each element of a gradient.
        widest = max((item.itemsize for item in nn.Module.parameters(now.model)), default=4)
        state = 2 * gradients / max(widest, 4 if outcome.float32_share else 2)
        return in_half(outcome, outcome.sketch.weight_bytes + gradients) + state

    is_sharded = now.sizing.inventory.mesh_shape and not _is_replicated(now)
    is_adam = set(now.traced.optimizers) in ({"Adam"}, {"AdamW"})
    if is_adam and not (now.traced.steps_itself or is_sharded or absent("bitsandbytes")):
        change = fixed("use 8-bit AdamW", {"optimizer": "adamw_8bit"}, snippets.ADAMW_8BIT)
        yield Way(
            "optimizer",
            "numerics",
            change,
            lambda item: item.sketch.optimizer_bytes > _NOTABLE * item.allocated,
            lowers_floor=True,
            least_floor=least_floor,
        )


def _is_replicated(now: Situation) -> bool:
    layout = now.options.parallel
    return layout is not None and not (layout.uses_fsdp or layout.tp)


# Ways that change the training, or what is computed


def _shorter(now: Situation) -> Iterator[Way]:
    length, example = now.length, now.traced.example
    if length is None or length < 2 * _STEPS:
        return

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        shorter = length * size // _STEPS
        options: dict[str, Any] = {"sequence_length": shorter}
        if example.origin:
            options = {"input_size": [now.batch_size, shorter]}
        return Change(
            f"reduce the sequence length to {shorter:,}", options, snippets.shorter(shorter)
        )

    yield Way("length", "training", change, _input_matters, _STEPS - 1)


def _fewer_tokens(now: Situation) -> Iterator[Way]:
    settings = dict(now.options.generate or {})
    count = generating.stated_tokens(settings) or 0
    is_plain = all(
        isinstance(value, bool | int | float | str | None) for value in settings.values()
    )

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        fewer = count * size // _STEPS
        options = {"generate": settings | {"max_new_tokens": fewer}}
        return Change(f"generate only {fewer:,} tokens", options, snippets.fewer_tokens(fewer))

    if is_plain and count >= 2 * _STEPS:
        yield Way("tokens", "training", change, lambda item: item.phase == "decode", _STEPS - 1)
