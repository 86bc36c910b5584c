"""Estimates what a combination of changes would need, from the trace of a similar one.

For example, a trace at a batch of 16 predicts the peak at a batch of 4 with three blocks
checkpointed. Two combinations are similar if they differ only in the batch size, the sequence
length, the checkpointed blocks, the chunking of the loss, the fusing of the optimizer, the number
of shards and the allocator. For some other changes, such as LoRA, the unchanged job gives a lower
bound. Forecasts and bounds only steer the search: every row of advice has been traced.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nbsize.advice.change import Change, Combination, Edit, edits_of, options_of
from nbsize.advice.job import Job
from nbsize.advice.trace_arrays import Difference
from nbsize.advice.usage import Usage, key_of

#: The kinds of change whose saving can be forecast. So can that of a fused optimizer.
_KINDS = ("allocator", "batch", "checkpointing", "loss", "length")
#: A bound counts only this share of the memory that depends on the input.
_SURE_SHARE = 0.9
_ONE_SAMPLE = Change("batch", "training", Edit("", {"batch_size": 1}, ""))


@dataclass(frozen=True)
class _Settings:
    """The settings in which similar combinations may differ."""

    batch_size: int
    accumulates: bool
    chunks_the_loss: bool
    recomputed: frozenset[str]
    shards: int
    length_share: float
    fuses_optimizer: bool

    def difference_from(self, traced: "_Settings") -> Difference | None:
        """None if the trace made a saving that these settings do not, since none can be undone."""
        if (
            traced.accumulates > self.accumulates
            or traced.chunks_the_loss > self.chunks_the_loss
            or not traced.recomputed <= self.recomputed
            or traced.shards > self.shards
            or traced.fuses_optimizer > self.fuses_optimizer
        ):
            return None
        return Difference(
            self.batch_size / traced.batch_size,
            traced.shards / self.shards,
            self.accumulates,
            self.chunks_the_loss > traced.chunks_the_loss,
            self.recomputed - traced.recomputed,
            self.length_share / traced.length_share,
            self.fuses_optimizer,
        )


def without_forecastable(changes: Combination) -> Combination:
    return {change: level for change, level in changes.items() if change.kind not in _KINDS}


def _only_traceable(changes: Combination) -> Combination:
    return {
        change: level
        for change, level in without_forecastable(changes).items()
        if callable(change.edit) or not change.edit.fuses_optimizer
    }


class Forecaster:
    def __init__(self, job: Job, baseline: Usage) -> None:
        self._batch_size, self._baseline = job.batch_size, baseline
        self._is_padded = job.has_generated_padding
        #: The traces so far, grouped by the options that cannot be forecast.
        self._traces: dict[str, dict[_Settings, Usage]] = defaultdict(dict)
        per_sample = (baseline.allocated - baseline.state_bytes) / job.batch_size
        only_one_fits = 2 * per_sample > baseline.available and not job.normalizes_batches
        # A single text needs no padding mask, and a trace of several texts cannot show that.
        self._starts_from_one = only_one_fits and self._is_padded

    def basis_of(self, changes: Combination) -> Combination:
        """The similar combination to trace first: the quickest, and the best to forecast from."""
        basis = without_forecastable(changes)
        has_several = self._look_up(basis)[1].batch_size > 1
        return {**basis, _ONE_SAMPLE: 1} if self._starts_from_one and has_several else basis

    def learn(self, changes: Combination, usage: Usage) -> None:
        similar, settings = self._look_up(changes)
        similar.setdefault(settings, usage)

    def __call__(self, changes: Combination) -> Usage | None:
        """None if nothing similar has been traced."""
        similar, settings = self._look_up(changes)
        differences = ((item, settings.difference_from(item)) for item in similar)
        origin, difference = next((pair for pair in differences if pair[1]), (None, None))
        if origin is None or difference is None:
            return None
        traced = similar[origin]
        arrays = traced.arrays
        live = arrays.live_bytes(difference)
        # Forecast each known trace in the same way, and correct by the error on the nearest one.
        checks = [
            (arrays.live_bytes(other), usage.allocated)
            for item, usage in similar.items()
            if (other := item.difference_from(origin))
        ]
        nearest, actual = min(checks, key=lambda check: np.abs(check[0] - live).max())
        peak = int(live.argmax())
        allocated = int(live[peak] + actual - nearest.max())
        state_bytes = int(arrays.state_bytes * difference.shard_ratio)
        fixed_bytes = arrays.state_bytes if difference.fuses_optimizer else arrays.fixed_bytes
        unchanged = arrays.live_bytes(difference, only=arrays.unchanged_by(difference))
        sure = max(state_bytes, unchanged[peak])
        logits = max(difference.batch_ratio * difference.length_ratio, 1)
        return dataclasses.replace(
            traced,
            allocated=allocated,
            fixed_bytes=int(fixed_bytes * difference.shard_ratio),
            state_bytes=state_bytes,
            phase=arrays.phase_at(peak),
            activations_at_peak=int(arrays.live_bytes(difference, only=arrays.is_activation)[peak]),
            log_softmax_bytes=int(traced.log_softmax_bytes * logits),
            extrapolated_bytes=min(np.abs(nearest - live).max(), max(allocated - sure, 0)),
        )

    def least_bytes(self, changes: Combination) -> float:
        """A lower bound on the peak, from the trace of the unchanged job. 0 if there is none."""
        remainders = [edit.remainder for edit in edits_of(_only_traceable(changes))]
        # A remainder accounts for the shards, and no optimizer needs less than a fused one.
        settings = dataclasses.replace(self._settings_of(changes), shards=1, fuses_optimizer=True)
        loses_its_mask = self._is_padded and settings.batch_size == 1
        if not all(remainders) or loses_its_mask:
            return 0
        difference = settings.difference_from(self._settings_of({}))
        assert difference is not None
        sure = dataclasses.replace(difference, batch_ratio=_SURE_SHARE * difference.batch_ratio)
        return float(self._baseline.arrays.live_bytes(sure, [*filter(None, remainders)]).max())

    def _look_up(self, changes: Combination) -> tuple[dict[_Settings, Usage], _Settings]:
        """The traces that are similar to a combination, and its own settings."""
        options = options_of(_only_traceable(changes))
        if any(edit.shards for edit in edits_of(changes)):
            options["parallel"] = "fsdp"
        return self._traces[key_of(options, ignoring=["batch_size"])], self._settings_of(changes)

    def _settings_of(self, changes: Combination) -> _Settings:
        edits, options = edits_of(changes), options_of(changes)
        return _Settings(
            options.get("batch_size", self._batch_size),
            "accumulation_steps" in options,
            "loss_chunks" in options,
            frozenset(name for edit in edits for name in edit.recomputed),
            max([1, *(edit.shards for edit in edits)]),
            min([1, *(edit.length_share for edit in edits)]),
            any(edit.fuses_optimizer for edit in edits),
        )
