"""What the notes say of a layout."""

from nbsize.options.declared import Options


def describe_layout(options: Options, rank: int | None) -> list[str]:
    layout = options.parallel
    assert layout is not None
    which = "one rank, the fullest" if rank is None else f"rank {rank}"
    notes = [
        f"The bytes and the inputs are those of {which} of {layout.ranks:,} "
        f"({layout}). params is the whole model's."
    ]
    if layout.uses_fsdp:
        notes += _of_fsdp(options)
    elif layout.ddp or layout.zero1:
        notes.append(
            "DDP keeps a second copy of the gradients in its buckets, unless it is built with "
            "gradient_as_bucket_view=True."
        )
    if options.tp_plan is not None and not layout.tp:
        notes.append(f"tp_plan is not used, since {layout} has no tp.")
    if layout.zero1:
        notes.append("ZeroRedundancyOptimizer gives each rank the state of whole parameters.")
    return notes


def _of_fsdp(options: Options) -> list[str]:
    layout = options.parallel
    assert layout is not None
    if not (shards := layout.fsdp or layout.zero2):
        how = "DDP does not take split weights, so FSDP2 replicates them, with no sharding."
    else:
        kept = "from forward until backward" if layout.zero2 else "only while it runs"
        how = (
            f"FSDP2 shards weights, gradients and optimizer state {shards:,} ways, and keeps a "
            f"unit gathered {kept}."
        )
    notes = [how]
    if options.mixed_dtype:
        notes.append(
            f"{options.precision} is FSDP's MixedPrecisionPolicy, reducing in float32. There is "
            "no autocast."
        )
    if options.offload:
        notes.append("The shards, their gradients and the optimizer are in host memory.")
    if options.accumulation_steps > 1:
        notes.append(
            "Gradients are reduced after every batch. Without that sync each rank would hold them "
            "whole."
        )
    return notes
