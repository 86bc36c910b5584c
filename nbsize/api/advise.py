"""``nbsize.advise``."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.advice.fitting import Budget
from nbsize.advice.forecasts import Forecasts
from nbsize.advice.more_gpus import ways_on_more_gpus
from nbsize.advice.outcomes import Outcomes
from nbsize.advice.planner import Planner
from nbsize.advice.remarks import not_tried, side_effects
from nbsize.advice.situation import Situation
from nbsize.advice.table import advice_frame, rank_of, row_of
from nbsize.advice.way import Plan
from nbsize.advice.ways import ways_on_one_device
from nbsize.analysis.verdict import PASS_LABELS
from nbsize.options.declared import parse_for_one_pass
from nbsize.output.progress import Progress
from nbsize.records import notes
from nbsize.records.errors import TraceError
from nbsize.run.session import Session


def advise(
    model: object,
    /,
    *inputs: Any,
    memory: int | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """The ways to make a training step fit in ``memory``, a row each, cheapest first.

    It takes the arguments of ``max_batch_size``, and ``batch_size`` too. Every row has been traced:
    ``frame``, with the row's ``options`` laid over those of this call, gives its figure. A model
    that fits already gets one row that says so. If nothing fits, the one row is the nearest miss,
    and its ``spare_bytes`` is negative. Each row has its verdict's ``outcome``. Where an assumption
    has no bound, nothing is sure to fit, and the rows are those that ``may fit``.

    Raises:
        TraceError: The model's own figures are unknown, or each step leaves memory behind.
    """
    parsed = parse_for_one_pass(options)
    budget = Budget(memory, cuda_context, parsed)
    session = Session(model, inputs, kwargs)
    with Progress("Trying ways to fit") as progress:
        now = Situation(session.source, session.size(parsed))
        outcomes = Outcomes(session, options, budget, now, progress.update)
        as_it_is = outcomes.as_it_is
        if now.sizing.leaks:
            leak = next(iter(now.sizing.assumptions))
            raise TraceError(f"No budget is enough until the step's leak is stopped. {leak}")
        ways = [] if as_it_is.fits else [*ways_on_one_device(now), *ways_on_more_gpus(now)]
        planner = Planner(ways, outcomes, Forecasts(now, as_it_is))
        plans: list[Plan] = [{}]
        if not as_it_is.fits:
            planner.search()
            plans = planner.found or [planner.nearest_miss()]
    remarks = list(now.sizing.assumptions)
    rows = []
    for plan in plans:
        outcome = planner.outcome(plan)
        assert outcome is not None
        rows.append((row := row_of(plan, outcome, as_it_is), rank_of(plan, row, ways)))
        remarks += side_effects(now, plan, outcome, as_it_is)
    verdict = as_it_is.verdict.describe(PASS_LABELS[as_it_is.demand.name])
    if not as_it_is.fits:
        remarks += not_tried(now, ways, as_it_is, outcomes.failures)
    frame = now.sizing.annotate(advice_frame([row for row, _ in sorted(rows, key=lambda x: x[1])]))
    return notes.annotate(frame, notes.facts(frame) | {"verdict": verdict}, [verdict, *remarks])
