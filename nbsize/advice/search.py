"""Finds combinations of changes that make a job fit, and that change no more than they must.

Trying every combination would take thousands of traces. Instead each change in turn is the main
one, and cheaper changes are added to it, one at a time, until the job fits. Where the last peak
occurred tells which of them could help. Each change is then made as mild as it can be.

Most candidates are forecast and not traced. When the search ends on one, it traces that candidate
and starts again with what it has learnt, until it ends on a combination that is known to fit.
"""

import functools
from collections.abc import Iterator, Sequence

from nbsize.advice.change import (
    Change,
    Combination,
    adding,
    effect_of,
    kinds_of,
    options_of,
    without,
)
from nbsize.advice.forecast import Forecaster, without_forecastable
from nbsize.advice.usage import Usage, UsageCache
from nbsize.advice.wording import EFFECTS

#: When nothing fits, a change is still listed if it lowers the peak by this share.
_WORTH_MENTIONING = 0.01
#: After this many linear interpolations, the search for a level falls back on bisection.
_MOST_INTERPOLATIONS = 3
#: A forecast that is over the budget by less than this share of what it extrapolated is traced.
_TOLERANCE = 0.2
#: After this many forecasts that wrongly said "fits", a main change is searched by traces alone.
_MOST_WRONG_FORECASTS = 5
#: These changes cost next to nothing, so they may be added to any combination.
_FREE_KINDS = ("allocator", "optimizer")


class Search:
    def __init__(self, offered: Sequence[Change], cache: UsageCache, forecast: Forecaster) -> None:
        """``offered`` has the changes that apply to the job, cheapest first."""
        self._offered, self._cache, self._forecast = offered, cache, forecast
        self._found: list[Combination] = []
        self._tried: list[tuple[Combination, Usage]] = []
        #: The tolerance that forecasts now get, or None while every candidate is traced.
        self._tolerance: float | None = None
        #: By how many bytes each change lowered the peak when it was last added.
        self._savings: dict[Change, int] = {}

    def run(self) -> Iterator[Combination]:
        """Each combination that fits, as it is found. If none does, the one that comes closest."""
        self._traced({})
        for main in self._offered:
            is_hopeless = main.lowers_fixed_bytes and self._is_hopeless({main: 1})
            is_needless = main.is_last_resort and "none" in map(effect_of, self._found)
            if not (is_hopeless or is_needless) and (changes := self._built_around(main)):
                self._found.append(changes)
                yield changes
        if not self._found:
            yield self._nearest_miss()

    def _nearest_miss(self) -> Combination:
        """The combination that came closest, plus every other change that lowers its peak."""
        self._tolerance = 0
        changes, usage = min(self._tried, key=lambda item: item[1].shortfall)
        # The strongest changes come first, since they may leave the others nothing to save.
        strongest_first = self._offered[::-1]
        for change in sorted(strongest_first, key=lambda change: change.is_slow):
            can_be_added = change.kind not in {"gpus", *kinds_of(changes)}
            if can_be_added and not usage.fits and _could_lower_peak(change, usage):
                result = self._expected(better := adding(changes, change))
                enough = (1 - _WORTH_MENTIONING) * usage.allocated
                if result is not None and (result.fits or result.allocated < enough):
                    changes, usage = better, result
        # A combination that was only forecast may fail to trace.
        return changes if self._traced(changes) else {}

    def _built_around(self, main: Change) -> Combination | None:
        wrong_forecasts = 0
        # Forecasts are first taken at face value, since tracing that answer settles most cases.
        for tolerance in (0, _TOLERANCE):
            while True:
                self._tolerance = tolerance if wrong_forecasts < _MOST_WRONG_FORECASTS else None
                complete = self._on_fewest_gpus if main.kind == "gpus" else self._completed
                changes = complete(main, self._helpers_of(main))
                changes = changes and self._made_milder(changes, main)
                if not changes or main not in changes:
                    break
                was_traced = self._is_traced(changes)
                usage = self._traced(changes)
                if usage is None or not usage.fits:
                    wrong_forecasts += 1
                elif was_traced:
                    break
        return changes if changes and main in changes else None

    def _traced(self, changes: Combination) -> Usage | None:
        """Traces a candidate for a row. None if it cannot be traced."""
        if (usage := self._learn_from(changes)) is not None:
            self._tried.append((changes, usage))
        return usage

    def _learn_from(self, changes: Combination) -> Usage | None:
        """Traces a combination to forecast from. It need not be one that a user could apply."""
        if (usage := self._cache(options_of(changes))) is not None:
            self._forecast.learn(changes, usage)
        return usage

    def _is_traced(self, changes: Combination) -> bool:
        return self._cache.is_traced(options_of(changes))

    def _expected(self, changes: Combination) -> Usage | None:
        """A forecast. If there is none, or it is only just over the budget, a trace."""
        # A forecast needs a similar trace first, which would take as long as this one.
        is_slow = any(change.is_slow for change in changes)
        if self._tolerance is None or is_slow or self._is_traced(changes):
            return self._traced(changes)
        if not (forecast := self._forecast(changes)):
            self._learn_from(self._forecast.basis_of(changes))
            forecast = None if self._is_traced(changes) else self._forecast(changes)
        if not forecast:
            return self._traced(changes)
        if 0 < forecast.shortfall <= self._tolerance * (forecast.extrapolated_bytes or 0):
            return self._traced(changes)
        self._tried.append((changes, forecast))
        return forecast

    def _helpers_of(self, main: Change) -> list[Change]:
        """The changes that may be added. Nobody wants several costly ones if a mild one will do."""
        earlier = self._offered[: self._offered.index(main)]
        cheaper = [change for change in earlier if change.kind != main.kind and not change.is_slow]
        harmless = [change for change in cheaper if change.effect == "none"]
        if main.is_slow or self._is_outranked(main):
            return [change for change in harmless if change.kind in _FREE_KINDS]
        is_last_resort = main.kind in ("length", "tokens") and self._found
        return harmless if main.kind == "gpus" or is_last_resort else cheaper

    def _is_outranked(self, change: Change) -> bool:
        """Whether a row has been found with less effect, or with the same on fewer GPUs."""
        rank = EFFECTS.index(change.effect) + (change.kind == "gpus")
        return any(EFFECTS.index(effect_of(changes)) < rank for changes in self._found)

    def _is_new(self, changes: Combination) -> bool:
        """False if it only adds changes to a combination that is known to fit already."""
        return not any(_essential_changes(other) <= changes.keys() for other in self._found)

    def _is_hopeless(self, changes: Combination) -> bool:
        """Whether weights, gradients and optimizer are sure not to fit. This takes no trace."""
        baseline = self._cache.baseline
        bounds = [item.least_fixed_bytes for item in self._offered if item in changes]
        strongest = next(filter(None, reversed(bounds)), None)
        return (strongest(baseline) if strongest else baseline.fixed_bytes) > baseline.available

    def _is_ruled_out(self, changes: Combination, helpers: Sequence[Change]) -> bool:
        """Whether a bound shows that not even all the helpers are enough. This takes no trace."""
        # While nothing fits, each trace may yet be needed as the nearest miss.
        if not self._found or self._forecast(changes):
            return False
        strongest = functools.reduce(adding, helpers, changes)
        return self._forecast.least_bytes(strongest) > self._cache.baseline.available

    def _fits(self, changes: Combination) -> bool:
        if self._is_hopeless(changes):
            return False
        return (usage := self._expected(changes)) is not None and usage.fits

    def _completed(self, main: Change, helpers: Sequence[Change]) -> Combination | None:
        """The main change with enough helpers to fit, all at their strongest."""
        # QLoRA is not worth a row if LoRA fits without checkpointing.
        is_needless = any(
            main.needs in other and "checkpointing" not in kinds_of(other) for other in self._found
        )
        if main.needs and (is_needless or self._is_outranked(main)):
            return None
        if self._is_ruled_out(adding({}, main), helpers):
            return None
        start: Combination = {}
        if not main.lowers_fixed_bytes:
            start = self._with_helpers(start, helpers, only_fixed_bytes=True)
        usage = self._expected(start)
        if usage is None or not (main.lowers_fixed_bytes or usage.has_room_for_inputs):
            return None
        hopefuls = [main] if main.is_slow else [main, *helpers]
        could_help = any(change.could_help(usage) for change in hopefuls)
        if not could_help or not self._is_new(changes := adding(start, main)):
            return None
        changes = self._with_helpers(changes, helpers)
        return changes if self._fits(changes) else None

    def _with_helpers(
        self, changes: Combination, helpers: Sequence[Change], *, only_fixed_bytes: bool = False
    ) -> Combination:
        """Keeps adding the cheapest helper that saves memory, until the job fits or none does."""
        usage = self._expected(changes)
        while usage and not (usage.has_room_for_inputs if only_fixed_bytes else usage.fits):
            for helper in helpers:
                is_relevant = helper.lowers_fixed_bytes or usage.has_room_for_inputs
                if not (
                    is_relevant and self._is_stronger(helper, changes) and helper.could_help(usage)
                ):
                    continue
                if not self._is_new(larger := adding(changes, helper)) or self._is_hopeless(larger):
                    continue
                result = self._expected(larger)
                if result is not None and _is_better(result, usage):
                    self._savings[helper] = usage.allocated - result.allocated
                    changes, usage = larger, result
                    break
            else:
                break
        return changes

    def _is_stronger(self, change: Change, changes: Combination) -> bool:
        """Whether it is stronger than the change of its kind that it would replace, if any."""
        cost = self._offered.index
        return all(cost(other) < cost(change) for other in changes if other.kind == change.kind)

    def _on_fewest_gpus(self, gpus: Change, helpers: Sequence[Change]) -> Combination | None:
        """The highest level of ``gpus`` has the fewest GPUs. Each level below doubles them."""
        changes: Combination = {}
        last = self._expected(changes)
        # A model that is replicated now is first sharded over the GPUs that it has.
        is_distributed = bool(last and last.demand.hardware.nccl_bytes)
        level = gpus.levels + 1
        while last is not None:
            is_first = not changes
            # At best the state shrinks in proportion, so some numbers of GPUs need no trying.
            times_over = last.state_bytes // max(last.available, 1)
            level -= max(times_over.bit_length() - (is_first and is_distributed), 1)
            while level >= 1 and self._is_ruled_out({gpus: level}, helpers):
                level -= 1
            if level < 1:
                return None
            # From a trace without these helpers, every combination with them can be forecast.
            start = adding(without_forecastable(changes), gpus, level)
            changes = self._with_helpers(start, helpers)
            usage = self._expected(changes)
            if usage is not None and usage.fits:
                return changes
            is_stuck = usage and not is_first and _is_out_of_reach(usage, last)
            last = None if is_stuck else usage
        return None

    def _made_milder(self, changes: Combination, main: Change) -> Combination:
        """Drops the helpers that are not needed, and gives each change its mildest level."""
        used = [change for change in self._offered if change in changes]
        graded = [change for change in used if change.levels > 1 and change.kind != "gpus"]
        # Expandable segments keep fragmentation from forcing a stronger level. If they make no
        # difference, they are dropped again below.
        for change in [item for item in self._offered if item.kind == "allocator" and graded]:
            if self._is_new(larger := adding(changes, change)) and self._fits(larger):
                changes = larger
        for change in graded[:-1]:
            if self._fits(without(changes, change)):
                changes = without(changes, change)
        for change in reversed(graded):
            changes = self._at_mildest_level(changes, change) if change in changes else changes
        needed = {main, *(change.needs for change in changes)}
        for change in [item for item in changes if item.levels == 1 and item not in needed]:
            if self._may_be_needless(change, changes) and self._fits(without(changes, change)):
                changes = without(changes, change)
        return changes

    def _may_be_needless(self, change: Change, changes: Combination) -> bool:
        """Worth checking if that takes no trace, the change saved little, or the peak has moved."""
        usage = self._expected(changes)
        if usage is None or self._forecast(without(changes, change)):
            return True
        has_moved = (usage.phase == "optimizer") != (change.kind == "optimizer")
        return has_moved or self._savings.get(change, 0) <= -usage.shortfall

    def _at_mildest_level(self, changes: Combination, change: Change) -> Combination:
        """Interpolates between a level that fits and one that does not."""

        def at(level: int) -> Combination:
            return without(changes, change) if level > change.levels else {**changes, change: level}

        low, high = changes[change], change.levels + 1
        strongest, failing = self._expected(at(low)), self._expected(at(high))
        if strongest is None:
            return changes
        if failing is not None and failing.fits:
            return at(high)
        fitting, guesses = strongest, 0
        while high - low > 1:
            slope = (failing.allocated - fitting.allocated) / (high - low) if failing else 0
            steps = int(-fitting.shortfall / slope) if slope > 0 else 0
            # At the strongest levels the peak may be in a phase that the change does not affect.
            # Once the peak has begun to rise, each block adds the same, and the slope is exact.
            is_linear = fitting.allocated > strongest.allocated and high > change.levels
            if slope > 0 and not steps and is_linear and change.kind == "checkpointing":
                break
            interpolates = slope > 0 and guesses < _MOST_INTERPOLATIONS
            guess = min(max(low + steps, low + 1), high - 1) if interpolates else (low + high) // 2
            result = self._expected(at(guess))
            guesses += 1
            if result is not None and result.fits:
                low, fitting = guess, result
            else:
                high, failing = guess, result
        return at(low)


def _is_better(result: Usage, before: Usage) -> bool:
    if not before.has_room_for_inputs:
        return result.fixed_bytes < before.fixed_bytes
    return result.fits or result.allocated < before.allocated


def _could_lower_peak(change: Change, usage: Usage) -> bool:
    """A change that cannot make the job fit may still bring it closer."""
    is_idle = change.kind == "optimizer" and usage.phase != "optimizer"
    return change.could_help(usage) or (change.lowers_fixed_bytes and not is_idle)


def _is_out_of_reach(usage: Usage, on_fewer_gpus: Usage) -> bool:
    """Whether no number of GPUs is enough.

    Each doubling of the GPUs saves about half as much as the one before. All further doublings
    together therefore save as much as the last one did.
    """
    least = usage.allocated if usage.has_room_for_inputs else usage.fixed_bytes
    # Allow for twice that, since a batch seldom divides evenly.
    return max(least - usage.available, 0) >= 2 * (on_fewer_gpus.allocated - usage.allocated)


def _essential_changes(changes: Combination) -> set[Change]:
    """All but expandable segments, which beside other changes only let those be milder."""
    return {change for change in changes if change.kind != "allocator"} or set(changes)
