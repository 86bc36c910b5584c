"""What a plan would need, told from the traces of plans that are like it.

Plans are alike if they differ only in the batch, the checkpointed blocks, the chunks of the loss,
the number of shards and the allocator. A forecast only steers the search: no row is given on the
strength of one.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nbsize.advice.outcomes import Outcome, key_of
from nbsize.advice.situation import Situation
from nbsize.advice.sketch import Relief
from nbsize.advice.way import Plan, Way, changes_of, fixed, merged_options

#: The kinds of way whose effect can be forecast, and their options.
FORESEEN_KINDS = ("allocator", "batch", "checkpointing", "loss")
_FORESEEN = ("allocator", "batch_size", "accumulation_steps", "checkpointing", "loss_chunks")
_ONE_SAMPLE = Way("batch", "training", fixed("", {"batch_size": 1}, ""))


@dataclass(frozen=True)
class Forecast:
    outcome: Outcome
    #: The bytes of it that are worked out and not seen, to which any error is in proportion.
    reach: float


@dataclass(frozen=True)
class _Settings:
    batch_size: int
    accumulates: bool
    chunks_the_loss: bool
    recomputed: frozenset[str]
    shards: int

    def relief_over(self, traced: "_Settings") -> Relief | None:
        """None if that trace lacks what this pass would hold."""
        if (
            traced.accumulates > self.accumulates
            or traced.chunks_the_loss > self.chunks_the_loss
            or not traced.recomputed <= self.recomputed
            or traced.shards > self.shards
        ):
            return None
        return Relief(
            self.batch_size / traced.batch_size,
            traced.shards / self.shards,
            self.accumulates,
            self.chunks_the_loss > traced.chunks_the_loss,
            self.recomputed - traced.recomputed,
        )


class Forecasts:
    def __init__(self, now: Situation, as_it_is: Outcome) -> None:
        self._batch_size = now.batch_size
        self._alike: dict[str, dict[_Settings, Outcome]] = defaultdict(dict)
        for_a_sample = (as_it_is.allocated - as_it_is.state_bytes) / now.batch_size
        is_heading_for_one = 2 * for_a_sample > as_it_is.available and not now.normalizes_batches
        # One text has no padding and so needs no mask, which a trace of several cannot show.
        self._starts_from_one = is_heading_for_one and now.has_made_up_padding

    def basis_of(self, plan: Plan) -> Plan:
        """The plan like it whose trace is the quickest, and from which the most can be forecast."""
        basis = {way: size for way, size in plan.items() if way.kind not in FORESEEN_KINDS}
        is_several = self._placed(basis)[1].batch_size > 1
        return {**basis, _ONE_SAMPLE: 1} if self._starts_from_one and is_several else basis

    def learn(self, plan: Plan, outcome: Outcome) -> None:
        alike, settings = self._placed(plan)
        alike.setdefault(settings, outcome)

    def __call__(self, plan: Plan) -> Forecast | None:
        """None if nothing like it has been traced."""
        alike, settings = self._placed(plan)
        reliefs = ((item, settings.relief_over(item)) for item in alike)
        origin, relief = next((pair for pair in reliefs if pair[1]), (None, None))
        if origin is None or relief is None:
            return None
        sketch = alike[origin].sketch
        live = sketch.live_bytes(relief)
        # It is corrected by how far off the same forecast was for the most similar trace.
        checks = [
            (sketch.live_bytes(other), outcome.allocated)
            for item, outcome in alike.items()
            if (other := item.relief_over(origin))
        ]
        nearest, really = min(checks, key=lambda check: np.abs(check[0] - live).max())
        peak = int(live.argmax())
        outcome = dataclasses.replace(
            alike[origin],
            allocated=int(live[peak] + really - nearest.max()),
            floor=int(sketch.floor * relief.shard_ratio),
            state_bytes=int(sketch.state_bytes * relief.shard_ratio),
            phase=sketch.phase_at(peak),
            activations_at_peak=int(sketch.live_bytes(relief, only_activations=True)[peak]),
            log_softmax_bytes=int(alike[origin].log_softmax_bytes * max(relief.batch_ratio, 1)),
            is_forecast=True,
        )
        distance = float(np.abs(nearest - live).max())
        return Forecast(outcome, min(distance, max(outcome.allocated - outcome.state_bytes, 0)))

    def _placed(self, plan: Plan) -> tuple[dict[_Settings, Outcome], _Settings]:
        changes = changes_of(plan)
        options = merged_options(changes)
        shards = max((change.shards for change in changes), default=0)
        settings = _Settings(
            options.get("batch_size", self._batch_size),
            "accumulation_steps" in options,
            "loss_chunks" in options,
            frozenset(name for change in changes for name in change.recomputed),
            shards or 1,
        )
        layout = {"parallel": "fsdp"} if shards else {}
        return self._alike[key_of(options | layout, but=_FORESEEN)], settings
