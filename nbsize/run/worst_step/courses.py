"""A workload whose rounds are steered: how its draws fall, and which later steps it skips to."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbsize.guard.draws import Site, Steering
from nbsize.run.phantom_backend import PhantomBackend
from nbsize.run.worst_step import queue_kinds, queues
from nbsize.run.worst_step.counters import Counters, Jump
from nbsize.steps.workload import Run, Workload

MOST_JUMPS = 16


@dataclass(frozen=True)
class Luck:
    """How the random draws of one run are steered: the arguments of a ``Steering``."""

    chosen: Mapping[Site, float] = field(default_factory=dict)
    default: float | None = None


@dataclass(frozen=True)
class Course:
    """The settings of one run: its random draws, its skips ahead and the lengths of its queues."""

    luck: Luck = field(default_factory=Luck)
    #: Each gets a round first, so that the branches which it takes have their optimizer's state.
    detours: tuple[Luck, ...] = ()
    watches_counters: bool = True
    most_jumps: int = MOST_JUMPS
    #: The run only serves to learn the capacities of the queues.
    probes_queues: bool = False
    capacities: queues.Capacities = field(default_factory=dict)


@dataclass
class Findings:
    """What a run has learnt. It is plain data, and is there even if the run fails."""

    steering: Steering
    has_replaced_counters: bool = False
    jumps: list[Jump] = field(default_factory=list)
    has_more_jumps: bool = False
    keeps_more_each_time: bool = False
    capacities: queues.Capacities = field(default_factory=dict)


@dataclass
class _Underway:
    run: Run
    #: Resumed after each round. It readies the next, and says whether there must be one.
    turns: Iterator[bool]
    #: For this round, and for those that follow.
    steerings: list[Steering]


def on_course(workload: Workload, course: Course) -> tuple[Workload, Findings]:
    findings = Findings(Steering(course.luck.chosen, course.luck.default))

    def prepare(run: Run) -> None:
        inner = copy.copy(run)
        if workload.prepare:
            workload.prepare(inner)
        steerings = [Steering(luck.chosen, luck.default) for luck in course.detours]
        # A cache among the inputs is used up by the first round.
        is_repeatable = workload.trusts_first_round != "always"
        steerings = [*(steerings if is_repeatable else []), findings.steering]
        turns = _turns(inner, course, findings, steerings) if is_repeatable else iter(())
        next(turns, None)
        run.state = _Underway(inner, turns, steerings)

    def steered(part: Callable[[Run], Any], run: Run) -> Any:
        with run.state.steerings[0].in_force():
            return part(run.state.run)

    def take_round(run: Run) -> Any:
        result = steered(workload.round, run)
        goes_on = next(run.state.turns, False)
        # A real run takes as many rounds as the trace did.
        if isinstance(run.backend, PhantomBackend):
            if goes_on:
                run.backend.rounds.extend()
            elif course.probes_queues:
                run.backend.rounds.end()
        return result

    def lead_in(run: Run) -> None:
        assert workload.lead_in is not None
        steered(workload.lead_in, run)

    changes: dict[str, Any] = {"prepare": prepare, "round": take_round}
    return dataclasses.replace(workload, lead_in=workload.lead_in and lead_in, **changes), findings


def _turns(
    run: Run, course: Course, findings: Findings, steerings: list[Steering]
) -> Iterator[bool]:
    counters = Counters(run)
    yield True
    while len(steerings) > 1:
        del steerings[0]
        yield True
    has_counters = course.watches_counters and counters.watch()
    findings.has_replaced_counters = counters.are_replaced
    if not (course.probes_queues or course.capacities):
        yield has_counters
        yield from _jumps(counters, course, findings)
        return
    before = queue_kinds.extents(run)
    yield True
    growing = queue_kinds.growing(run, before)
    if course.probes_queues:
        for _ in queues.find_capacities(
            run, growing, counters, course.most_jumps, findings.capacities
        ):
            yield True
        return
    filler = queues.Filler(run, growing, course.capacities)
    del growing
    for is_needed in itertools.chain(
        [True], _jumps(counters, course, findings), itertools.repeat(False)
    ):
        filler.fill()
        yield is_needed


def _jumps(counters: Counters, course: Course, findings: Findings) -> Iterator[bool]:
    findings.jumps.clear()
    for jump in itertools.islice(counters.jumps(), course.most_jumps):
        findings.jumps.append(jump)
        yield True
    findings.has_more_jumps = len(findings.jumps) == MOST_JUMPS
    findings.keeps_more_each_time = counters.keeps_more_each_time
    # The frame's calls and FLOPs are those of the last round, which must be an ordinary one.
    if findings.jumps:
        yield True
