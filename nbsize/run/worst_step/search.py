"""Finds the step of a job that needs the most, which is seldom among its first three.

A trace that meets no random draw, counter or growing container is the only one. Otherwise further
traces try each way that the draws can fall, and see how far the containers grow.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from nbsize.analysis.classify import classify
from nbsize.analysis.growth import growth_by_layer
from nbsize.examples.example import Example
from nbsize.guard.draws import ENDS, Site
from nbsize.records.errors import CannotTrain, TraceError, one_line
from nbsize.records.trace import UNBOUNDED
from nbsize.run.passes import Pass, Tracing
from nbsize.run.worst_step.courses import Course, Findings, Luck, on_course
from nbsize.steps.workload import Workload

RANDOM_BRANCHES = (
    "The step depends on random draws. nbsize sized it with the draws that need the most memory."
)
FULL_QUEUES = (
    "The step adds to a queue or a buffer that stops growing after some steps. nbsize sized the "
    "step with that queue full."
)
LATER_STEPS = (
    "Some steps differ from the first ones, such as an update that runs every 100 steps. The "
    "peak is that of the step that needs the most memory."
)
PERIODIC_GROWTH = (
    "Work that runs every so many steps keeps more tensors each time, and nbsize found no limit "
    "to that growth."
)

#: With more combinations of draws than this, one site is varied at a time.
_MOST_COMBINATIONS = 16
_MOST_TRACES = 48


@dataclass(frozen=True)
class _Trial:
    course: Course
    findings: Findings
    traced: Pass


#: It puts the findings in the list before it starts, since it may raise.
_Trace = Callable[[Course, list[Findings]], _Trial]


def at_its_worst(
    tracing: Tracing, workload: Workload, example: Example, describes_calls: bool
) -> Pass:
    """Trace the step that needs the most memory. With ``tracing`` bound, it is a ``Tracing``."""

    trace = functools.partial(
        _trace, lambda steered: tracing(steered, example, describes_calls), workload
    )
    trial, notes = _with_worst_draws(trace)
    if growth_by_layer(trial.traced.trace):
        trial = _with_full_queues(trace, trial)
    for note, could_add in notes.items():
        trial.traced.trace.assume(note, could_add)
    return trial.traced


def _trace(
    run: Callable[[Workload], Pass], workload: Workload, course: Course, log: list[Findings]
) -> _Trial:
    """If a later step fails, it traces again without that one."""
    steered, findings = on_course(workload, course)
    log.append(findings)
    try:
        traced = run(steered)
    except (Exception, SystemExit) as error:
        if not (findings.jumps or findings.has_replaced_counters):
            raise
        failure = one_line(error)
    else:
        if findings.jumps:
            traced.trace.assume(LATER_STEPS, UNBOUNDED if findings.has_more_jumps else 0)
        if findings.keeps_more_each_time and not growth_by_layer(traced.trace):
            traced.trace.assume(PERIODIC_GROWTH, UNBOUNDED)
        return _Trial(course, findings, traced)
    if findings.jumps:
        trial = _trace(
            run, workload, dataclasses.replace(course, most_jumps=len(findings.jumps) - 1), log
        )
    else:
        # Some code accepts no subclass of int.
        trial = _trace(run, workload, dataclasses.replace(course, watches_counters=False), log)
    # Past a limit, an error is the usual way in which a loop ends.
    could_add = 0 if findings.jumps[-1:] == ["limit"] else UNBOUNDED
    trial.traced.trace.assume(
        f"A later step failed, and is left out of the figures. {failure}", could_add
    )
    return trial


def _with_worst_draws(trace: _Trace) -> tuple[_Trial, dict[str, float]]:
    log: list[Findings] = []
    try:
        first = trace(Course(), log)
    except CannotTrain:
        # Chance may have dropped every layer.
        if not log[0].steering.offered or not (found := _search(trace, log, [])):
            raise
        return found
    if not first.findings.steering.offered:
        return first, {}
    return _search(trace, log, [first]) or (first, {})


def _search(
    trace: _Trace, log: list[Findings], by_chance: list[_Trial]
) -> tuple[_Trial, dict[str, float]] | None:
    sizes = [_size(trial) for trial in by_chance]
    best = by_chance[0] if by_chance else None
    #: Of each steered trace: its draws, and the layers that it did not reach.
    reached: list[tuple[Luck, set[str]]] = []
    tried: list[dict[Site, float]] = []
    for _ in range(_MOST_TRACES):
        luck = next(_untried(log, tried, best.findings.steering.taken if best else {}), None)
        if luck is None:
            break
        # Not every draw makes sense: with every layer dropped there may be nothing to train.
        with suppress(TraceError, CannotTrain):
            trial = trace(Course(luck), log)
            reached.append((luck, trial.traced.unreached))
            sizes.append(_size(trial))
            best = trial if sizes[-1] == max(sizes) else best
        tried.append(log[-1].steering.taken or dict(luck.chosen))
    if best is None:
        return None
    if detours := _detours(best.traced.unreached, reached):
        with suppress(TraceError, CannotTrain):
            best = trace(dataclasses.replace(best.course, detours=detours), log)
    # If the search was cut short, the draws that it did not try may differ as much again.
    spread = max(sizes)[0] - min(sizes)[0]
    return best, {RANDOM_BRANCHES: 0 if luck is None else spread} if spread else {}


def _untried(
    log: list[Findings], tried: list[dict[Site, float]], best: dict[Site, float]
) -> Iterator[Luck]:
    offered: dict[Site, set[float]] = {}
    for findings in log:
        for site, quantiles in findings.steering.offered.items():
            offered.setdefault(site, set()).update(quantiles)
    choices = [dict.fromkeys(offered, end) for end in ENDS]
    if math.prod(map(len, offered.values())) <= _MOST_COMBINATIONS:
        combinations = itertools.product(*map(sorted, offered.values()))
        choices += [dict(zip(offered, item, strict=True)) for item in combinations]
    else:
        base = choices[-1] | best
        choices += [base | {site: item} for site in offered for item in sorted(offered[site])]
    for chosen in choices:
        # The sites that a trace never came to made no difference to it.
        if not any(earlier.items() <= chosen.items() for earlier in tried):
            yield Luck(chosen, next(iter(chosen.values())))


def _detours(unreached: set[str], reached: list[tuple[Luck, set[str]]]) -> tuple[Luck, ...]:
    detours = []
    for luck, missed in reached:
        if unreached - missed:
            detours.append(luck)
            unreached = unreached & missed
    return tuple(detours)


def _size(trial: _Trial) -> tuple[int, int]:
    """The key that ranks trials: by their peak, and then by their number of allocations."""
    footprint = classify(trial.traced.trace)
    return footprint.schedule.peak_bytes(), len(footprint.lifetimes)


def _with_full_queues(trace: _Trace, trial: _Trial) -> _Trial:
    """The trial as it is, if what grows is not seen to stop."""
    log: list[Findings] = []
    with suppress(TraceError, CannotTrain, SystemExit):
        trace(dataclasses.replace(trial.course, probes_queues=True), log)
    if capacities := log[0].capacities:
        with suppress(TraceError, CannotTrain):
            trial = trace(dataclasses.replace(trial.course, capacities=capacities), log)
            trial.traced.trace.assume(FULL_QUEUES)
    return trial
