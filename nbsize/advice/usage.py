"""How much memory a job needs with some of its options changed, and what that memory holds."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nbsize.advice.budget import Budget
from nbsize.advice.fitting import sequence_length_of
from nbsize.advice.job import Job
from nbsize.advice.trace_arrays import TraceArrays
from nbsize.analysis.requirement import Demand
from nbsize.analysis.verdict import Verdict
from nbsize.analysis.weight_columns import weight_tensors
from nbsize.hardware.allocator_settings import parse_settings
from nbsize.options.declared import parse_for_one_pass
from nbsize.records.errors import TraceError, as_cause
from nbsize.records.parallelism import Parallelism
from nbsize.run.session import Session
from nbsize.run.sizing import Sizing

_WHOLE_BATCH = (
    "On a CPU the whole batch stays in memory while each part of it runs, so the margin includes "
    "the other parts."
)


@dataclass(frozen=True)
class Usage:
    """A summary of one trace. A search makes dozens of traces, so it does not keep them whole."""

    demand: Demand
    arrays: TraceArrays
    budget: Budget
    #: The peak of tensors and workspaces.
    allocated: int
    #: The most that the budget lets them take, leaving room for the margin.
    available: int
    #: Weights, gradients and optimizer state.
    state_bytes: int
    #: The same plus the optimizer's temporaries: the memory that no smaller input reduces.
    fixed_bytes: int
    #: The phase of the step in which the peak occurs.
    phase: str
    activations_at_peak: int
    log_softmax_bytes: int
    #: The share of the weights' bytes that is float32.
    float32_share: float
    flops_per_sample: float | None
    #: The unchanged job rests on an assumption whose error has no bound. No change removes that
    #: assumption, so the search accepts whatever may fit.
    accepts_may_fit: bool
    #: Set in a forecast, which estimates the byte counts and the phase, and otherwise repeats a
    #: similar trace. Any error is in proportion to these bytes, which were not traced.
    extrapolated_bytes: float | None = None

    @functools.cached_property
    def fits(self) -> bool:
        if self.extrapolated_bytes is not None:
            return self.allocated <= self.available
        demand = self.demand.without_unbounded_doubts() if self.accepts_may_fit else self.demand
        return self.budget.verdict(demand, is_rough=True).fits

    @property
    def verdict(self) -> Verdict:
        return self.budget.verdict(self.demand)

    @property
    def has_room_for_inputs(self) -> bool:
        return self.fixed_bytes <= self.available

    @property
    def shortfall(self) -> int:
        return self.allocated - self.available


class UsageCache:
    """Traces the job with some of the user's options overridden, once for each set of them."""

    def __init__(
        self,
        session: Session,
        given: Mapping[str, Any],
        budget: Budget,
        job: Job,
        on_trace: Callable[[int], None],
    ) -> None:
        #: Why tracing failed, by the overrides that it failed with.
        self.failures: dict[str, str] = {}
        self._session, self._given, self._budget, self._job = session, given, budget, job
        self._on_trace = on_trace
        self._accepts_may_fit = bool(job.sizing.demand().doubts.unbounded)
        #: The usage of the job as the user gave it.
        self.baseline = self._summary_of(job.sizing)
        self._known: dict[str, Usage | None] = {"{}": self.baseline}

    def is_traced(self, overrides: Mapping[str, Any]) -> bool:
        return key_of(overrides, ignoring=["allocator"]) in self._known

    def has_tried(self, option: str) -> bool:
        return any(option in json.loads(key) for key in self._known)

    def __call__(self, overrides: Mapping[str, Any]) -> Usage | None:
        """None if the job cannot be traced with these overrides."""
        key = key_of(overrides)
        if key not in self._known:
            self._known[key] = self._trace(dict(overrides), key)
        return self._known[key]

    def _trace(self, overrides: dict[str, Any], key: str) -> Usage | None:
        if "allocator" in overrides:
            # Allocator settings need no new trace: the same allocations are replayed under them.
            settings = parse_settings("allocator", overrides.pop("allocator"))
            if (usage := self(overrides)) is None:
                return None
            hardware = dataclasses.replace(usage.demand.hardware, allocator=settings)
            return _with_demand(usage, hardware=hardware)
        self._on_trace(len(self._known))
        try:
            sizing = self._session.size(parse_for_one_pass({**self._given, **overrides}))
            if sizing.leaks:
                raise TraceError("With these options, each step leaks memory.")
            usage = self._summary_of(sizing)
        except (TraceError, ValueError, ImportError) as error:
            self.failures[key] = as_cause(error)
            return None
        if "accumulation_steps" not in overrides or sizing.hardware.family.has_host_memory:
            return usage
        # The trace holds one part of the batch. On a CPU, the other parts are in the same memory.
        other_parts = _at_peak(self._job.sizing, "input") - _at_peak(sizing, "input")
        doubts = usage.demand.doubts
        could_add, bounded = doubts.could_add + max(other_parts, 0), (*doubts.bounded, _WHOLE_BATCH)
        doubts = dataclasses.replace(doubts, could_add=could_add, bounded=bounded)
        return _with_demand(usage, doubts=doubts)

    def _summary_of(self, sizing: Sizing) -> Usage:
        footprint, demand = sizing.footprints[sizing.required_pass()], sizing.demand()
        example = sizing.passes.example
        weights = [item for layer in sizing.inventory.layers for item in weight_tensors(layer)]
        in_float32 = sum(item.nbytes or 0 for item in weights if item.dtype == "float32")
        layout = sizing.options.parallel or Parallelism()
        # A stage has an uneven part of the work, and the ring leaves out masked attention.
        flops = None if layout.pp or layout.cp else footprint.flops
        # The ranks of a tensor parallel group share the work on one batch.
        ranks = layout.tp or 1
        samples = (example and example.batch_size) or 1
        blocks = [block.name for block in self._job.blocks]
        arrays = TraceArrays(footprint, blocks, samples, sequence_length_of(sizing))
        return Usage(
            demand,
            arrays,
            self._budget,
            allocated=demand.allocated(),
            available=self._budget.available(demand),
            state_bytes=arrays.state_bytes,
            fixed_bytes=arrays.fixed_bytes,
            phase=footprint.peak_phase,
            activations_at_peak=_at_peak(sizing, "activation"),
            log_softmax_bytes=arrays.largest_log_softmax,
            float32_share=in_float32 / (sum(item.nbytes or 0 for item in weights) or 1),
            flops_per_sample=None if flops is None else flops * ranks / samples,
            accepts_may_fit=self._accepts_may_fit,
        )


def key_of(options: Mapping[str, Any], ignoring: Collection[str] = ()) -> str:
    return json.dumps({name: options[name] for name in sorted(options) if name not in ignoring})


def _at_peak(sizing: Sizing, category: str) -> int:
    alive = sizing.footprints[sizing.required_pass()].at_peak
    return sum(item.nbytes for item in alive if item.category == category)


def _with_demand(usage: Usage, **fields: Any) -> Usage:
    return dataclasses.replace(usage, demand=dataclasses.replace(usage.demand, **fields))
