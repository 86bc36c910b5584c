"""``nbsize.max_batch_size``, ``max_sequence_length`` and ``advise``: searches for what fits."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.api.sizers import Found, sizer_for
from nbsize.hardware.card_names import parse_budget
from nbsize.hardware.device import Hardware
from nbsize.jobs.session import as_job
from nbsize.options.declared import ONE_PASS_OPTIONS
from nbsize.options.keywords import documented
from nbsize.records.errors import AssumptionWarning


@documented({name: item for name, item in ONE_PASS_OPTIONS.items() if name != "batch_size"})
def max_batch_size(
    model: object,
    /,
    *inputs: Any,
    memory: float | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> int:
    """Find the largest batch size whose training step fits in `memory`, or 0 if none does.

    A batch fits if `df.size_report.verdict(memory)` says `fits`, which leaves a margin for error.
    With `mode="eval"` or `generate`, it sizes inference instead.

    A job fits if all its passes do, and a script needs `{batch_size}` among its arguments. Each
    size that is tried costs a dry run, so an answer above 50 may be up to 2% short.

    Example:
        >>> nbsize.max_batch_size(model, x, device="RTX 4090", precision="bf16-mixed")

    Warns:
        AssumptionWarning: The answer rests on an assumption, such as a guessed sequence length. Or
            the answer is 0 because the step leaks memory, or because nbsize is not sure of a fit.
    """
    if options.get("batch_size") is not None:
        raise TypeError("max_batch_size finds batch_size, so it cannot be given one.")
    memory, options = _with_card_as_device(memory, options)
    sizer = sizer_for(model, inputs, kwargs)
    return _answer(sizer.max_batch_size(options, (memory, cuda_context)))


@documented({name: item for name, item in ONE_PASS_OPTIONS.items() if name != "sequence_length"})
def max_sequence_length(
    model: object,
    /,
    *inputs: Any,
    memory: float | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> int:
    """Find the longest input whose training step fits in `memory`, or 0 if none does.

    The length is the first dimension of the inputs that is not the batch. With `mode="eval"` it
    sizes inference, and with `generate` the answer is the longest prompt.

    A job fits if all its passes do, and a script needs `{sequence_length}` among its arguments.
    Each length that is tried costs a dry run, so an answer above 50 may be up to 2% short.

    Example:
        >>> nbsize.max_sequence_length("hf://openai-community/gpt2", batch_size=16, device="T4")

    Warns:
        AssumptionWarning: The answer is the limit of the model or of a job's data, since memory
            allows more. It also warns for the same reasons as `max_batch_size`.
    """
    if options.get("sequence_length") is not None:
        raise TypeError("max_sequence_length finds sequence_length, so it cannot be given one.")
    memory, options = _with_card_as_device(memory, options)
    sizer = sizer_for(model, inputs, kwargs)
    return _answer(sizer.max_sequence_length(options, (memory, cuda_context)))


def _with_card_as_device(
    memory: float | str | None, options: dict[str, Any]
) -> tuple[float | str | None, dict[str, Any]]:
    """``memory="T4"`` means ``device="T4"``, since a card's kernels matter as well as its size."""
    card = None if memory is None else parse_budget(memory)
    if isinstance(card, Hardware) and options.get("device") in (None, memory, card.name):
        return None, options | {"device": memory}
    return memory, options


def _answer(found: Found) -> int:
    answer, remarks = found
    if remarks:
        warnings.warn(" ".join(remarks), AssumptionWarning, stacklevel=3)
    return answer


@documented(
    ONE_PASS_OPTIONS,
    gpus="Find layouts for exactly this many GPUs, among DDP, FSDP2 and tensor, context, expert "
    "and pipeline parallelism. The input is then the batch of all the GPUs together.",
)
def advise(
    model: object,
    /,
    *inputs: Any,
    memory: float | str | None = None,
    cuda_context: int | str | None = None,
    gpus: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Suggest changes that make a training step fit in `memory`.

    Each row is a combination of changes, such as checkpointing with a smaller batch, and has the
    code to make them. nbsize traces every row, and you can repeat that by adding the row's
    `options` to your own in a call of `frame`. Rows that affect your results least come first,
    except that those which need more GPUs come last.

    If the model already fits, a single row says so. If nothing fits, a single row shows the nearest
    miss, with a negative `spare_bytes`. If nbsize cannot put an upper bound on some of the memory,
    the rows have the `outcome` "may fit".

    For a Trainer, `code` has its own arguments. For a script it has the command, and nbsize can
    change only what `{batch_size}` and `{sequence_length}` stand for, and the allocator's settings.

    Example:
        >>> nbsize.advise(model, input_size=(64, 1024), device="T4")
        >>> nbsize.advise(config, input_size=(512, 8192), device="H100", gpus=256)

    Raises:
        TraceError: The model's memory is unknown, or it leaks memory at every step.
    """
    memory, options = _with_card_as_device(memory, options)
    limits = memory, cuda_context
    if gpus is None:
        return sizer_for(model, inputs, kwargs).advise(options, limits)
    if as_job(model) is not None:
        raise ValueError(
            "gpus does not apply to a script or a Trainer, which sets its own layout. Pass its "
            "model instead."
        )
    # Imported here, since only a model needs torch in this process.
    from nbsize.api.model_sizer import ModelSizer

    return ModelSizer(model, inputs, kwargs).advise(options, limits, gpus=gpus)
