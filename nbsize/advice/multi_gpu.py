"""The changes that distribute a model: FSDP, CPU offload and tensor parallelism."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from nbsize.advice import snippets
from nbsize.advice.change import Change, Edit, no_bound
from nbsize.advice.job import Job
from nbsize.advice.trace_arrays import Remainder
from nbsize.libraries.transformers.tensor_parallel import planned_parts
from nbsize.models.pipelines import PipelineSource
from nbsize.records.parallelism import Parallelism

_MOST_GPUS = 1024


def multi_gpu_changes(job: Job) -> Iterator[Change]:
    if not job.hardware.family.has_nccl or job.is_distributed or job.source.why_no_forward:
        return
    # FSDP gathers weights in a model's forward, which a pipeline's vae.decode() goes round.
    if isinstance(job.source, PipelineSource) and not job.trains:
        return
    layout = job.options.parallel or Parallelism()
    is_plain = job.is_pretrained and not job.options.alters_model
    can_split = not job.trains and is_plain and planned_parts(job.model)
    if layout.tp or (can_split and layout == Parallelism()):
        yield from _tensor_parallel(layout)
        return
    if job.trains and layout.fsdp and layout.fsdp == layout.ranks and not job.options.offload:
        words = "offload the weights, gradients and optimizer state to CPU memory"
        code = snippets.fully_sharded(job, layout.fsdp, offloads=True)
        edit = Edit(words, {"offload": True}, code)
        yield Change("offload", "none", edit, least_fixed_bytes=no_bound)
    yield _sharded(job, layout)


def _tensor_parallel(layout: Parallelism) -> Iterator[Change]:
    # A tensor parallel group needs the fast links within one machine.
    levels = (snippets.GPUS_IN_A_MACHINE // (layout.tp or 1)).bit_length() - 1

    def edit(level: int, earlier: Mapping[str, Any]) -> Edit:
        ways = (layout.tp or 1) * 2 ** (levels + 1 - level)
        if not layout.tp:
            words = f"split the layers over {ways} GPUs (tensor parallel)"
            return Edit(words, {"parallel": f"tp={ways}"}, snippets.tensor_parallel(ways))
        wider = dataclasses.replace(layout, tp=ways)
        words = f"split the layers {ways} ways, on {wider.ranks} GPUs (tensor parallel)"
        code = snippets.tensor_parallel_size(ways, wider.ranks)
        return Edit(words, {"parallel": str(wider)}, code)

    if levels > 0:
        yield Change("gpus", "none", edit, levels=levels, least_fixed_bytes=no_bound)


def _sharded(job: Job, layout: Parallelism) -> Change:
    # If the job's GPUs hold replicas now, sharding over those same GPUs is tried first.
    fewest = 2 * layout.ranks if layout.ranks in (1, layout.fsdp) else layout.ranks
    levels = max((_MOST_GPUS // fewest).bit_length(), 1)
    # FSDP's mixed precision replaces autocast, which would keep more ops in float32.
    was_autocast = job.options.autocast_dtype is not None

    def edit(level: int, earlier: Mapping[str, Any]) -> Edit:
        gpus = fewest * 2 ** (levels - level)
        options: dict[str, Any] = {"parallel": f"fsdp={gpus}"}
        whole = job.batch_size * layout.ranks
        each = max(math.ceil(whole / gpus), min(job.batch_size, 2 if job.normalizes_batches else 1))
        words = f"shard the model over {gpus} GPUs (FSDP2) with a batch of {each} on each"
        code = snippets.fully_sharded(job, gpus, offloads=bool(job.options.offload))
        if each != job.batch_size:
            options["batch_size"] = each
            code += f"\n{snippets.BATCH_SIZE.format(each)}"
        share = (layout.shards or 1) / gpus
        left = Remainder({"weight": share, "grad": share, "optimizer": share, "communication": 0})
        return Edit(words, options, code, shards=gpus, remainder=None if was_autocast else left)

    effect: Any = "numerics" if was_autocast else "none"
    return Change("gpus", effect, edit, levels=levels, least_fixed_bytes=no_bound)
