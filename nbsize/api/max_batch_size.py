"""``nbsize.max_batch_size``."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from nbsize.advice.fitting import Budget, Trials
from nbsize.analysis.batch_search import largest_batch
from nbsize.examples.first_layer import first_layers
from nbsize.options.declared import parse_for_one_pass
from nbsize.output.progress import Progress
from nbsize.records.errors import AssumptionWarning, TraceError
from nbsize.run.session import Session


def max_batch_size(
    model: object,
    /,
    *inputs: Any,
    memory: int | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> int:
    """The largest batch whose training step fits in ``memory``; 0 when none does.

    It takes the arguments of ``frame``; with ``mode="eval"`` or ``generate`` it sizes inference.
    A batch fits when the outcome of ``df.size_report.verdict(memory)`` is ``fits``, so there is
    room for the margin. ``memory`` is a number of bytes or text such as ``"24GiB"``. It is by
    default, and at most, that of the card that ``device`` names.

    It warns with ``AssumptionWarning`` if the answer is for a job that nbsize made up in part, as
    with a guessed length. It also says why when a batch only may fit or leaks, and the answer is 0.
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
    """A number has no notes in which to say what was assumed."""
    first = next(first_layers(model), None)
    if "batch_dim" not in options and getattr(first, "batch_first", True) is False:
        warnings.warn(
            f"{type(first).__name__} takes the batch in dimension 1, but max_batch_size varies "
            "dimension 0 of the inputs. Pass batch_dim=1, or batch_dim=0 if that is right.",
            AssumptionWarning,
            stacklevel=3,
        )
