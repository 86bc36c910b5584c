"""The ways that spread a model: over more GPUs, over those that it has, or onto the host."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nbsize.advice import old_snippets as snippets
from nbsize.advice.situation import Situation
from nbsize.advice.way import Change, Way, fixed
from nbsize.introspect.tensors import dtype_name
from nbsize.libraries.transformers.tensor_parallel import planned_parts
from nbsize.parallel import sharding
from nbsize.records.parallelism import Parallelism

_MOST_GPUS = 1024


def ways_on_more_gpus(now: Situation) -> Iterator[Way]:
    if not now.hardware.is_gpu or now.is_spread_already or now.source.why_no_forward:
        return
    layout = now.options.parallel or Parallelism()
    is_plain = now.is_pretrained and not now.options.alters_model
    if not now.trains and is_plain and planned_parts(now.model) and layout == Parallelism():
        yield _split(now)
    elif layout.tp:
        # Tensor parallel needs the fast links within one machine.
        if 2 * layout.tp <= snippets.GPUS_IN_A_MACHINE:
            yield _split_further(layout)
    else:
        if now.trains and layout.fsdp and layout.fsdp == layout.ranks and not now.options.offload:
            words = "offload the weights, gradients and optimizer state to CPU memory"
            code = _sharding_code(now, offloads=True)(layout.fsdp)
            yield Way("offload", "none", fixed(words, {"offload": True}, code), lowers_floor=True)
        yield _sharded(now, layout)


def _split(now: Situation) -> Way:
    sizes = snippets.GPUS_IN_A_MACHINE.bit_length() - 1

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        gpus = 2 ** (sizes + 1 - size)
        words = f"split the layers over {gpus} GPUs (tensor parallel)"
        return Change(words, {"parallel": f"tp={gpus}"}, snippets.tensor_parallel(gpus))

    return Way("gpus", "none", change, sizes=sizes, lowers_floor=True)


def _split_further(layout: Parallelism) -> Way:
    sizes = (snippets.GPUS_IN_A_MACHINE // layout.tp).bit_length() - 1

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        wider = dataclasses.replace(layout, tp=layout.tp * 2 ** (sizes + 1 - size))
        words = f"split the layers {wider.tp} ways, on {wider.ranks} GPUs (tensor parallel)"
        code = snippets.tensor_parallel_size(wider.tp, wider.ranks)
        return Change(words, {"parallel": str(wider)}, code)

    return Way("gpus", "none", change, sizes=sizes, lowers_floor=True)


def _sharded(now: Situation, layout: Parallelism) -> Way:
    has_now = layout.ranks
    # GPUs that are not fully sharded yet are tried as they are first.
    fewest = 2 * has_now if has_now in (1, layout.fsdp) else has_now
    sizes = max((_MOST_GPUS // fewest).bit_length(), 1)
    code_for = _sharding_code(now, offloads=now.options.offload)

    def change(size: int, earlier: Mapping[str, Any]) -> Change:
        gpus = fewest * 2 ** (sizes - size)
        options: dict[str, Any] = {"parallel": f"fsdp={gpus}"}
        whole = now.batch_size * has_now
        each = max(math.ceil(whole / gpus), min(now.batch_size, 2 if now.normalizes_batches else 1))
        words = f"shard the model over {gpus} GPUs (FSDP2) with a batch of {each} on each"
        code = code_for(gpus)
        if each != now.batch_size:
            options["batch_size"] = each
            code += f"\n{snippets.batch_size(each)}"
        if each * gpus != whole:
            words += f" ({each * gpus} in total)"
        return Change(words, options, code, shards=gpus)

    # FSDP's mixed precision takes the place of autocast, which keeps more ops in float32.
    return Way(
        "gpus",
        "numerics" if now.options.autocast_dtype else "none",
        change,
        sizes=sizes,
        lowers_floor=True,
    )


def _sharding_code(now: Situation, *, offloads: bool) -> Callable[[int], str]:
    """For a number of GPUs."""
    units = [unit.name for unit in sharding.units_of(now.model, now.nodes)]
    mixed = dtype_name(now.options.mixed_dtype) if now.options.mixed_dtype else None
    has_scalars = bool(sharding.scalars_of(now.model))
    return lambda gpus: snippets.fully_sharded(
        gpus,
        units,
        mixed,
        offloads=offloads,
        has_batch_norm=now.normalizes_batches,
        has_scalars=has_scalars,
    )
