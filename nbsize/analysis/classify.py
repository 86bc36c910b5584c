"""Works out from a finished trace what each allocation was, and how long it lived."""

import copy
import functools
from dataclasses import dataclass, field
from itertools import compress, pairwise
from typing import Literal

import numpy as np

from nbsize.analysis.flop_counts import StepFlops
from nbsize.analysis.liveness import NEVER, Schedule
from nbsize.hardware.allocator import EMPTY_CACHE
from nbsize.records.trace import (
    Allocation,
    Form,
    Free,
    GradientSum,
    Held,
    Mark,
    OpRecord,
    Trace,
    Use,
)

#: Each is a name in ``schema.CATEGORY_COLUMNS`` without its ``_bytes``.
Category = Literal[
    "weight", "input", "activation", "grad", "optimizer", "temporary", "communication"
]

_CATEGORY_OF_USE: dict[Use | None, Category] = {
    "weight": "weight",
    "moved": "weight",
    "unregistered": "weight",
    "scratch": "temporary",
    "input": "input",
    "grad": "grad",
    "optimizer": "optimizer",
    "communication": "communication",
}
#: A sum is followed by the frees of its two operands, in either order.
_OPERANDS_OF_A_SUM = 2


@dataclass(slots=True, eq=False)
class Lifetime:
    """One allocation. ``born`` and ``died`` count the allocations and frees that came before."""

    nbytes: int
    layer: str
    op: OpRecord
    is_on_host: bool
    use: Use | None
    category: Category
    born: int
    died: int = NEVER
    #: It was there before the step, or would be in every step but the first.
    persistent: bool = False
    #: Autograd keeps it for backward.
    saved: bool = False
    kv_cache: bool = False
    form: Form | None = None
    stream: int = 0


@dataclass(frozen=True)
class Footprint:
    """Every allocation of one optimizer step (or inference pass), with its category and lifetime.

    ``classify`` makes it from a trace. The peaks, the timeline and the traced columns of a frame
    are all read from it. ``lifetimes`` is in the order of allocation.
    """

    lifetimes: list[Lifetime]
    ops: list[OpRecord]
    #: Where there were several rounds, the allocations of them all.
    history: Schedule | None = None
    #: With a GPU, what is in host memory when that is at its highest.
    at_host_peak: list[Lifetime] = field(default_factory=list)
    #: Whether a stretch of the run was skipped, which the allocator would have seen.
    is_abridged: bool = False
    #: Some of its scratch memory comes from formulas that have been seen to fall short.
    has_estimates: bool = False
    step_flops: StepFlops = field(default_factory=StepFlops)
    #: When the allocator's cache was emptied, in a run of one round. See ``Schedule.emptied``.
    emptied: tuple[int, ...] = ()

    @property
    def flops(self) -> int | None:
        """Those of one step, on one batch. None if any are unknown."""
        return self.step_flops.total()

    @functools.cached_property
    def schedule(self) -> Schedule:
        return schedule_of(self.lifetimes, self.emptied)

    @functools.cached_property
    def peak_phase(self) -> str:
        """That of the last allocation before the peak."""
        last = next((item for item in reversed(self.at_peak) if not item.persistent), None)
        return self.phase_names([last.op])[0] if last else "start"

    def phase_names(self, ops: list[OpRecord]) -> list[str]:
        """As frames show them: in generation, the forward is called the prefill."""
        forward = "prefill" if self._is_generation else "forward"
        return [forward if op.phase == "forward" else op.phase for op in ops]

    @functools.cached_property
    def _is_generation(self) -> bool:
        return "decode" in {op.phase for op in self.ops}

    @property
    def has_communication(self) -> bool:
        return "communication" in {item.category for item in self.lifetimes}

    @functools.cached_property
    def at_peak(self) -> list[Lifetime]:
        return list(compress(self.lifetimes, self.schedule.alive_at_peak().tolist()))


def classify(trace: Trace) -> Footprint:
    """The round with the highest peak, and of equals the last. The trace is only read."""
    reader, marks = TraceReader(trace), _marks(trace)
    ends = [position + 1 for position, moment in marks.items() if moment == "round_end"]
    reader.read(0, ends[0] if ends else len(trace.events))
    rounds: list[list[Lifetime]] = []
    for start, end in pairwise(ends):
        rounds.append([copy.copy(item) for item in reader.on_device()])
        reader.read(start, end)
    hosted = [item for item in reader.lifetimes.values() if item.is_on_host]
    at_host_peak = list(compress(hosted, schedule_of(hosted).alive_at_peak()))
    ops, emptied = reader.ops, tuple(reader.emptied)
    flops = StepFlops.of(ops[reader.ops_before_round :], list(marks.values()), not trace.skipped)
    if not rounds:
        is_abridged = bool(trace.skipped)
        lifetimes = reader.on_device()
        return Footprint(
            lifetimes, ops, None, at_host_peak, is_abridged, step_flops=flops, emptied=emptied
        )
    rounds.append(reader.on_device())
    highest = max(reversed(rounds), key=lambda lifetimes: schedule_of(lifetimes).peak_bytes())
    history = [item for item in reader.history if not item.is_on_host]
    return Footprint(highest, ops, schedule_of(history, emptied), at_host_peak, step_flops=flops)


def _marks(trace: Trace) -> dict[int, str]:
    """The moment of each mark, by its position."""
    events = enumerate(trace.events)
    return {position: event.moment for position, event in events if type(event) is Mark}


def schedule_of(lifetimes: list[Lifetime], emptied: tuple[int, ...] = ()) -> Schedule:
    return Schedule(
        sizes=np.array([item.nbytes for item in lifetimes], dtype=np.int64),
        born=np.array([item.born for item in lifetimes], dtype=np.int64),
        died=np.array([item.died for item in lifetimes], dtype=np.int64),
        persistent=np.array([item.persistent for item in lifetimes], dtype=bool),
        streams=np.array([item.stream for item in lifetimes], dtype=np.int64),
        emptied=emptied,
    )


class TraceReader:
    """Reads a trace from its start, one stretch after another."""

    def __init__(self, trace: Trace) -> None:
        self._events = trace.events
        self._on_host, self._skipped, self._streams = trace.on_host, trace.skipped, trace.streams
        self._on_other_cards = trace.on_other_cards
        #: By position in the trace, those of the round that is being read.
        self.lifetimes: dict[int, Lifetime] = {}
        self.history: list[Lifetime] = []
        self.emptied: list[int] = []
        self.ops: list[OpRecord] = []
        #: How many of those came before the round that is being read.
        self.ops_before_round = 0
        self._is_first_round = True
        #: How many allocations and frees it has read.
        self.clock = 0
        #: When the backward that is running began.
        self._backward_start: int | None = None
        #: The first operand and the result of a sum of gradients, until the next allocation.
        self._sum: tuple[Lifetime, Lifetime] | None = None

    def read(self, start: int, end: int) -> list[OpRecord]:
        """Returns the ops among these events."""
        ops, skipped, known = self.ops, self._skipped, len(self.ops)
        for position, event in enumerate(self._events[start:end], start):
            if type(event) is OpRecord:
                if position not in skipped:
                    ops.append(event)
                    if event.name == EMPTY_CACHE:
                        self.emptied.append(self.clock)
            elif type(event) is Allocation:
                if position not in skipped:
                    self.allocate(position, event)
            elif type(event) is Free:
                self.free(event.allocation)
            elif type(event) is Held:
                self.hold(event)
            elif type(event) is GradientSum:
                self.add_gradients(event)
            elif type(event) is Mark:
                self.mark(event)
        return ops[known:]

    def on_device(self) -> list[Lifetime]:
        return [item for item in self.lifetimes.values() if not item.is_on_host]

    def allocate(self, position: int, event: Allocation) -> None:
        self.clock += 1
        self._sum = None
        nbytes, op, layer, use, form = event
        is_on_host = position in self._on_host
        if is_on_host and position in self._on_other_cards:
            nbytes = 0
        category = _CATEGORY_OF_USE.get(use) or _category_of_result(op)
        lifetime = self.lifetimes[position] = Lifetime(
            nbytes, layer, op, is_on_host, use, category, self.clock, NEVER, category == "weight"
        )
        lifetime.form = form
        if position in self._streams:
            lifetime.stream = self._streams[position]
        self.history.append(lifetime)

    def free(self, allocation: int) -> None:
        if allocation in self._skipped:
            return
        self.clock += 1
        lifetime = self.lifetimes[allocation]
        lifetime.died = self.clock
        if self._sum is not None:
            first, total = self._sum
            # Autograd adds into the first gradient when nothing else holds it, but never does so
            # for phantoms. One that is freed straight after the sum had no other holder.
            if lifetime is first and self.clock <= total.born + _OPERANDS_OF_A_SUM:
                lifetime.died = total.born
        # Only the graph lets go of older memory during backward, so the graph had kept it.
        is_older = self._backward_start is not None and lifetime.born <= self._backward_start
        if is_older and lifetime.category == "activation":
            lifetime.saved = True

    def hold(self, event: Held) -> None:
        lifetime = self.lifetimes.get(event.allocation)
        if lifetime is None or lifetime.use == "weight":
            return
        # What FSDP has gathered stands in a layer's parameters for a while, but is no weight.
        if lifetime.use == "communication" and event.use in ("weight", "unregistered"):
            return
        if event.use == "saved":
            if lifetime.op.phase != "backward" and lifetime.category in ("activation", "input"):
                lifetime.saved = True
        elif event.use == "kv_cache":
            lifetime.kv_cache = True
        else:
            lifetime.use, lifetime.category = event.use, _CATEGORY_OF_USE[event.use]
            lifetime.layer = event.layer or lifetime.layer
            lifetime.saved = False
            # Lazy weights and an optimizer's state are made once and stay for all later steps.
            if self._is_first_round and event.use not in ("grad", "communication", "moved"):
                lifetime.persistent = True

    def add_gradients(self, event: GradientSum) -> None:
        first, total = self.lifetimes[event.first], self.lifetimes[event.total]
        if first.nbytes == total.nbytes:
            self._sum = first, total

    def mark(self, event: Mark) -> None:
        if event.moment == "backward_start":
            self._backward_start = self.clock
        elif event.moment == "backward_end":
            self._backward_start = None
        elif event.moment == "round_end":
            self._is_first_round = False
        elif event.moment == "measuring":
            self.ops_before_round = len(self.ops)
            self.lifetimes = {
                key: item for key, item in self.lifetimes.items() if item.died == NEVER
            }
            for lifetime in self.lifetimes.values():
                lifetime.persistent = True


def _category_of_result(op: OpRecord) -> Category:
    if op.phase == "start":
        return "input"
    # What a layer recomputes during backward is an activation again.
    is_forward = op.phase in ("forward", "decode", "loss")
    return "activation" if is_forward or op.in_layer else "temporary"
