"""``nbsize.max_batch_size``, ``max_sequence_length`` and ``advise``: searches for what fits."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import nn

from nbsize.advice.advisor import advice_frame
from nbsize.advice.fitting import Budget, Trials, longest_input, with_a_length
from nbsize.analysis.batch_search import largest_batch
from nbsize.examples.first_layer import first_layers
from nbsize.options.declared import ONE_PASS_OPTIONS, parse_for_one_pass
from nbsize.options.keywords import documented
from nbsize.output.progress import Progress
from nbsize.records.errors import AssumptionWarning, TraceError
from nbsize.run.session import Session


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

    Example:
        >>> nbsize.max_batch_size(model, x, device="RTX 4090", precision="bf16-mixed")

    Warns:
        AssumptionWarning: The answer rests on an assumption, such as a guessed sequence length. Or
            the answer is 0 because the step leaks memory, or because nbsize is not sure of a fit.
    """
    parsed = parse_for_one_pass(options)
    budget = Budget(memory, cuda_context, parsed)
    if parsed.batch_size is not None:
        raise TypeError("max_batch_size finds batch_size, so it cannot be given one.")
    session = Session(model, inputs, kwargs)
    if inputs or parsed.input_size:
        _warn_if_time_comes_first(session.source.module, options)
    with Progress("Trying batch sizes") as progress:
        trials = Trials(
            session, lambda size: dataclasses.replace(parsed, batch_size=size), progress.update
        )
        try:
            trials.demand(1)
        except TraceError as error:
            # Batch norm, a `squeeze()` or a split into pairs may fail on one sample alone.
            try:
                trials.demand(2)
            except TraceError:
                raise error from error.__cause__
        found = largest_batch(trials.demand, budget.load, budget.nbytes, min(trials.traced))
        answer, remarks = trials.settle(found, budget, "batch")
    if remarks:
        warnings.warn(" ".join(remarks), AssumptionWarning, stacklevel=2)
    return answer


def _warn_if_time_comes_first(model: nn.Module, options: Mapping[str, Any]) -> None:
    """It warns, because the result is a number, which cannot carry notes as a frame does."""
    first = next(first_layers(model), None)
    if "batch_dim" not in options and getattr(first, "batch_first", True) is False:
        warnings.warn(
            f"{type(first).__name__} takes the batch in dimension 1, but max_batch_size varies "
            "dimension 0 of the inputs. Pass batch_dim=1, or batch_dim=0 if that is right.",
            AssumptionWarning,
            stacklevel=3,
        )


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

    Example:
        >>> nbsize.max_sequence_length("hf://openai-community/gpt2", batch_size=16, device="T4")

    Warns:
        AssumptionWarning: The answer is the model's own limit on length, since memory allows more.
            It also warns for the same reasons as `max_batch_size`.
    """
    parsed = parse_for_one_pass(options)
    budget = Budget(memory, cuda_context, parsed)
    if parsed.sequence_length is not None:
        raise TypeError("max_sequence_length finds sequence_length, so it cannot be given one.")
    session = Session(model, inputs, kwargs)
    parsed, start = with_a_length(session, parsed)
    with Progress("Trying lengths") as progress:
        trials = Trials(
            session, lambda size: dataclasses.replace(parsed, sequence_length=size), progress.update
        )
        found, of_the_limit = longest_input(trials, budget, start, session.source.module, parsed)
        answer, remarks = trials.settle(found, budget, "length")
    if remarks := [*(of_the_limit if answer == found else []), *remarks]:
        warnings.warn(" ".join(remarks), AssumptionWarning, stacklevel=2)
    return answer


@documented(ONE_PASS_OPTIONS)
def advise(
    model: object,
    /,
    *inputs: Any,
    memory: float | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Suggest changes that make a training step fit in `memory`.

    Each row is a combination of changes, such as checkpointing with a smaller batch, and has the
    code to make them. nbsize traces every row, and you can repeat that by adding the row's
    `options` to your own in a call of `frame`. Rows that affect your results least come first.

    If the model already fits, a single row says so. If nothing fits, a single row shows the nearest
    miss, with a negative `spare_bytes`. If nbsize cannot put an upper bound on some of the memory,
    the rows have the `outcome` "may fit".

    Example:
        >>> nbsize.advise(model, input_size=(64, 1024), device="T4")

    Raises:
        TraceError: The model's memory is unknown, or it leaks memory at every step.
    """
    budget = Budget(memory, cuda_context, parse_for_one_pass(options))
    session = Session(model, inputs, kwargs)
    with Progress("Trying changes that save memory") as progress:
        return advice_frame(session, options, budget, progress.update)
