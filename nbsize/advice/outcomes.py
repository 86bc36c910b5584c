"""What a pass needs under some change of its options, and where that memory is."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nbsize.advice.fitting import Budget
from nbsize.advice.situation import Situation
from nbsize.advice.sketch import Sketch
from nbsize.analysis.requirement import Demand
from nbsize.analysis.verdict import Verdict
from nbsize.analysis.weight_columns import weight_tensors
from nbsize.hardware.allocator_settings import parse_settings
from nbsize.options.declared import parse_for_one_pass
from nbsize.records.errors import TraceError, as_cause
from nbsize.run.session import Session
from nbsize.run.sizing import Sizing

_WHOLE_BATCH = (
    "On a CPU the whole batch stays in memory while each part of it runs, so the margin includes "
    "the other parts."
)


@dataclass(frozen=True)
class Outcome:
    """It keeps none of the trace, of which a search makes a dozen."""

    demand: Demand
    sketch: Sketch
    allocated: int
    #: Those of the sketch, or of a rank's smaller shard in a forecast.
    floor: int
    state_bytes: int
    budget: Budget
    #: What the budget leaves for tensors and workspaces, after the margin for their error.
    available: int
    phase: str
    activations_at_peak: int
    log_softmax_bytes: int
    #: The share of the weights' bytes that is float32.
    float32_share: float
    flops_per_sample: float | None
    #: The model as it is has a doubt without a bound. No change settles that, so the search is
    #: for what may fit.
    overlooks_unbounded_doubts: bool
    #: In a forecast only the peak, its place and the floor are new. The rest is of a traced pass.
    is_forecast: bool = False

    @functools.cached_property
    def fits(self) -> bool:
        if self.is_forecast:
            return self.allocated <= self.available
        demand = self.demand
        if self.overlooks_unbounded_doubts:
            demand = demand.without_unbounded_doubts()
        return self.budget.verdict(demand, is_rough=True).fits

    @property
    def verdict(self) -> Verdict:
        return self.budget.verdict(self.demand)

    @property
    def has_room_for_inputs(self) -> bool:
        return self.floor <= self.available

    @property
    def shortfall(self) -> int:
        return self.allocated - self.available

    @classmethod
    def of(cls, sizing: Sizing, budget: Budget, blocks: list[str], as_it_is: Demand) -> "Outcome":
        footprint, demand = sizing.footprints[sizing.required_pass()], sizing.demand()
        example = sizing.passes.example
        weights = [item for layer in sizing.inventory.layers for item in weight_tensors(layer)]
        in_float32 = sum(item.nbytes or 0 for item in weights if item.dtype == "float32")
        # The ranks of a tensor parallel group share the work on one batch.
        sharing = (sizing.options.parallel and sizing.options.parallel.tp) or 1
        samples = (example and example.batch_size) or 1
        sketch = Sketch(footprint, blocks)
        return cls(
            demand,
            sketch,
            demand.allocated(),
            sketch.floor,
            sketch.state_bytes,
            budget,
            budget.available(demand),
            footprint.peak_phase,
            sum(item.nbytes for item in footprint.at_peak if item.category == "activation"),
            sketch.largest_log_softmax,
            in_float32 / (sum(item.nbytes or 0 for item in weights) or 1),
            None if footprint.flops is None else footprint.flops * sharing / samples,
            bool(as_it_is.doubts.unbounded),
        )


class Outcomes:
    """Call it with options to lay over the user's. Each distinct change is traced once."""

    def __init__(
        self,
        session: Session,
        given: Mapping[str, Any],
        budget: Budget,
        now: Situation,
        on_trace: Callable[[int], None],
    ) -> None:
        #: By the options that were tried, why they could not be traced.
        self.failures: dict[str, str] = {}
        self._session, self._given, self._budget = session, given, budget
        self._on_trace = on_trace
        self._input_bytes = _input_bytes(now.sizing)
        self._blocks = [block.name for block in now.blocks]
        self.as_it_is = Outcome.of(now.sizing, budget, self._blocks, now.sizing.demand())
        self._known: dict[str, Outcome | None] = {"{}": self.as_it_is}

    def is_traced(self, changes: Mapping[str, Any]) -> bool:
        return key_of(changes, but=["allocator"]) in self._known

    def __call__(self, changes: Mapping[str, Any]) -> Outcome | None:
        key = key_of(changes)
        if key not in self._known:
            self._known[key] = self._work_out(dict(changes), key)
        return self._known[key]

    def _work_out(self, changes: dict[str, Any], key: str) -> Outcome | None:
        if "allocator" in changes:
            # The same requests are replayed in another allocator, with no new trace.
            settings = parse_settings("allocator", changes.pop("allocator"))
            if (outcome := self(changes)) is None:
                return None
            hardware = dataclasses.replace(outcome.demand.hardware, allocator=settings)
            demand = dataclasses.replace(outcome.demand, hardware=hardware)
            return dataclasses.replace(outcome, demand=demand)
        self._on_trace(len(self._known))
        try:
            sizing = self._session.size(parse_for_one_pass({**self._given, **changes}))
            if sizing.leaks:
                raise TraceError("With these options, each step leaks memory.")
            outcome = Outcome.of(sizing, self._budget, self._blocks, self.as_it_is.demand)
        except (TraceError, ValueError, ImportError) as error:
            self.failures[key] = as_cause(error)
            return None
        if "accumulation_steps" not in changes or sizing.hardware.is_gpu:
            return outcome
        # The trace has one part of the batch, and on a CPU the others are in the same memory.
        return _with_doubt(outcome, _WHOLE_BATCH, self._input_bytes - _input_bytes(sizing))


def _input_bytes(sizing: Sizing) -> int:
    at_peak = sizing.footprints[sizing.required_pass()].at_peak
    return sum(item.nbytes for item in at_peak if item.category == "input")


def _with_doubt(outcome: Outcome, text: str, could_add: int) -> Outcome:
    doubts = outcome.demand.doubts
    doubts = dataclasses.replace(
        doubts, could_add=doubts.could_add + max(could_add, 0), bounded=(*doubts.bounded, text)
    )
    return dataclasses.replace(outcome, demand=dataclasses.replace(outcome.demand, doubts=doubts))


def key_of(changes: Mapping[str, Any], but: Collection[str] = ()) -> str:
    return json.dumps({name: changes[name] for name in sorted(changes) if name not in but})
