"""``nbsize.max_sequence_length``."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from nbsize.advice.fitting import Budget, Trials
from nbsize.advice.length_search import longest_input, with_a_length
from nbsize.options.declared import parse_for_one_pass
from nbsize.output.progress import Progress
from nbsize.records.errors import AssumptionWarning
from nbsize.run.session import Session


def max_sequence_length(
    model: object,
    /,
    *inputs: Any,
    memory: int | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> int:
    """The longest input whose training step fits in ``memory``; 0 when none does.

    It takes the arguments of ``max_batch_size``, and ``batch_size`` too. The length is the first
    dimension of the inputs that is not the batch. With ``mode="eval"`` it sizes inference, and with
    ``generate`` the answer is the longest prompt.

    Where the model's own limit is the lower one, that is the answer, and an ``AssumptionWarning``
    says so. It also warns as ``max_batch_size`` does.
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
