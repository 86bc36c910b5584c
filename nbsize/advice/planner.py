"""Finds the plans that fit and have nothing to spare, from a few traces for each way.

Trying every combination would take thousands. Instead each way in turn leads a plan, and cheaper
ways are added to it, one at a time, for as long as it does not fit. The peak of the last trace says
which of them could help. The plan is then eased until it only just fits.

Forecasts stand in for most of the traces. The plan that the search ends on is then traced, and the
search is made again with what that showed, until it ends on a plan that is known to fit.
"""

from collections.abc import Sequence

from nbsize.advice.forecasts import FORESEEN_KINDS, Forecasts
from nbsize.advice.outcomes import Outcome, Outcomes
from nbsize.advice.way import (
    EFFECTS,
    Plan,
    Way,
    changes_of,
    effect_of,
    merged_options,
    with_way,
    without_way,
)

#: A way joins the nearest miss if it lowers the peak by this share.
_WORTH_MENTIONING = 0.01
#: After this many guesses along a line, the search for a size halves what is left.
_TRUSTED_GUESSES = 3
#: A forecast rules a plan out only if it misses by more than this share of its reach.
_DOUBT = 0.2
#: A way that has led to this many plans that did not fit after all is searched by traces alone.
_MOST_LETDOWNS = 5
#: These cost next to nothing, so they may join any plan.
_FREE_KINDS = ("allocator", "optimizer")


class Planner:
    def __init__(self, ways: Sequence[Way], outcomes: Outcomes, forecasts: Forecasts) -> None:
        """``ways`` are in order of cost."""
        self.found: list[Plan] = []
        self._ways = ways
        self._outcomes = outcomes
        self._forecasts = forecasts
        #: The doubt with which forecasts are being taken, or None while they are not.
        self._doubt: float | None = None
        self._tried: list[tuple[Plan, Outcome]] = []
        #: By how much each helper lowered the peak when it was last added.
        self._gains: dict[Way, int] = {}

    def outcome(self, plan: Plan) -> Outcome | None:
        """As traced. None if it cannot be."""
        if (outcome := self._study(plan)) is not None:
            self._tried.append((plan, outcome))
        return outcome

    def search(self) -> None:
        self.outcome({})
        for lead in self._ways:
            is_hopeless = lead.lowers_floor and self._is_hopeless({lead: 1})
            if not is_hopeless and (plan := self._led_by(lead)):
                self.found.append(plan)

    def nearest_miss(self) -> Plan:
        """The plan that came closest, with all else that lowers it."""
        self._doubt = 0
        plan, outcome = min(self._tried, key=lambda item: item[1].shortfall)
        # The strongest come first, since they leave the others nothing to save.
        for way in reversed(self._ways):
            is_free = way.kind not in {"gpus", *(other.kind for other in plan)}
            if is_free and not outcome.fits and _could_bring_nearer(way, outcome):
                result = self._expected(better := with_way(plan, way))
                enough = (1 - _WORTH_MENTIONING) * outcome.allocated
                if result is not None and (result.fits or result.allocated < enough):
                    plan, outcome = better, result
        # A plan that was only forecast may fail to trace.
        return plan if self.outcome(plan) else {}

    def _led_by(self, lead: Way) -> Plan | None:
        letdowns = 0
        # Doubt comes second, since a trace of the likeliest plan settles most of it.
        for doubt in (0, _DOUBT):
            while True:
                self._doubt = doubt if letdowns < _MOST_LETDOWNS else None
                complete = self._on_fewest_gpus if lead.kind == "gpus" else self._completed
                plan = complete(lead, self._helpers_of(lead))
                plan = plan and self._eased(plan, lead)
                if not plan or lead not in plan:
                    break
                was_traced = self._is_traced(plan)
                outcome = self.outcome(plan)
                if outcome is None or not outcome.fits:
                    letdowns += 1
                elif was_traced:
                    break
        return plan if plan and lead in plan else None

    def _study(self, plan: Plan) -> Outcome | None:
        """Trace it for the forecasts' sake. It need not be one that a user could be offered."""
        if (outcome := self._outcomes(merged_options(changes_of(plan)))) is not None:
            self._forecasts.learn(plan, outcome)
        return outcome

    def _is_traced(self, plan: Plan) -> bool:
        return self._outcomes.is_traced(merged_options(changes_of(plan)))

    def _expected(self, plan: Plan) -> Outcome | None:
        """A forecast, unless there is none or it misses too narrowly to be believed."""
        if self._doubt is None or self._is_traced(plan):
            return self.outcome(plan)
        if not (forecast := self._forecasts(plan)):
            self._study(self._forecasts.basis_of(plan))
            forecast = None if self._is_traced(plan) else self._forecasts(plan)
        if not forecast:
            return self.outcome(plan)
        is_in_doubt = 0 < forecast.outcome.shortfall <= self._doubt * forecast.reach
        if is_in_doubt:
            return self.outcome(plan)
        self._tried.append((plan, forecast.outcome))
        return forecast.outcome

    def _helpers_of(self, lead: Way) -> list[Way]:
        """The cheaper ways. Nobody wants several costly changes where a milder one is enough."""
        cheaper = [way for way in self._ways[: self._ways.index(lead)] if way.kind != lead.kind]
        harmless = [way for way in cheaper if way.effect == "none"]
        if self._is_outranked(lead):
            return [way for way in harmless if way.kind in _FREE_KINDS]
        is_last_resort = lead.kind in ("length", "tokens") and self.found
        return harmless if lead.kind == "gpus" or is_last_resort else cheaper

    def _is_outranked(self, way: Way) -> bool:
        """By a plan that has less effect on the result, or as little on fewer GPUs."""
        rank = EFFECTS.index(way.effect) + (way.kind == "gpus")
        return any(EFFECTS.index(effect_of(plan)) < rank for plan in self.found)

    def _is_new(self, plan: Plan) -> bool:
        """One that has all the ways of another only adds to it."""
        return not any(_essence_of(other) <= plan.keys() for other in self.found)

    def _is_hopeless(self, plan: Plan) -> bool:
        """Whether its floor is too high for certain, which takes no trace to see."""
        as_it_is = self._outcomes.as_it_is
        lowering = [way for way in self._ways if way in plan and way.lowers_floor]
        least = lowering[-1].least_floor(as_it_is) if lowering else as_it_is.floor
        return least > as_it_is.available

    def _fits(self, plan: Plan) -> bool:
        if self._is_hopeless(plan):
            return False
        return (outcome := self._expected(plan)) is not None and outcome.fits

    def _completed(self, lead: Way, helpers: Sequence[Way]) -> Plan | None:
        is_enough = any(lead.needs in plan and not _recomputes(plan) for plan in self.found)
        if lead.needs and (is_enough or self._is_outranked(lead)):
            return None
        start: Plan = {}
        if not lead.lowers_floor:
            start = self._helped(start, helpers, only_the_floor=True)
        outcome = self._expected(start)
        if outcome is None or not (lead.lowers_floor or outcome.has_room_for_inputs):
            return None
        could_help = lead.could_help(outcome) or any(way.could_help(outcome) for way in helpers)
        if not could_help or not self._is_new(plan := with_way(start, lead)):
            return None
        plan = self._helped(plan, helpers)
        return plan if self._fits(plan) else None

    def _helped(self, plan: Plan, helpers: Sequence[Way], *, only_the_floor: bool = False) -> Plan:
        """The plan with the cheapest helper that lowers it, and so on, until it fits."""
        outcome = self._expected(plan)
        while outcome and not (outcome.has_room_for_inputs if only_the_floor else outcome.fits):
            for way in helpers:
                is_relevant = way.lowers_floor or outcome.has_room_for_inputs
                if not (is_relevant and self._is_a_step_up(plan, way) and way.could_help(outcome)):
                    continue
                if not self._is_new(larger := with_way(plan, way)) or self._is_hopeless(larger):
                    continue
                result = self._expected(larger)
                if result is not None and _is_better(result, outcome):
                    self._gains[way] = outcome.allocated - result.allocated
                    plan, outcome = larger, result
                    break
            else:
                break
        return plan

    def _is_a_step_up(self, plan: Plan, way: Way) -> bool:
        cost = self._ways.index
        return all(cost(other) < cost(way) for other in plan if other.kind == way.kind)

    def _on_fewest_gpus(self, gpus: Way, helpers: Sequence[Way]) -> Plan | None:
        """Its largest size is the fewest GPUs, and each smaller one has twice as many."""
        plan: Plan = {}
        last = self._expected(plan)
        # A model that is replicated now is first sharded over the GPUs that it has.
        is_spread = bool(last and last.demand.hardware.nccl_bytes)
        size = gpus.sizes + 1
        while last is not None:
            # At best the floor falls in proportion, so some counts are too few for certain.
            shortage = last.state_bytes // max(last.available, 1)
            size -= max(shortage.bit_length() - (not plan and is_spread), 1)
            if size < 1:
                return None
            # The trace with the fewest of these is the one from which all others can be forecast.
            is_first = not plan
            plan = {way: at for way, at in plan.items() if way.kind not in FORESEEN_KINDS}
            plan = self._helped(with_way(plan, gpus, size), helpers)
            outcome = self._expected(plan)
            if outcome is not None and outcome.fits:
                return plan
            is_stuck = outcome and not is_first and _is_out_of_reach(outcome, last)
            last = None if is_stuck else outcome
        return None

    def _eased(self, plan: Plan, lead: Way) -> Plan:
        """Without the helpers that it can do without, and with the mildest size of each way."""
        graded = [way for way in self._ways if way in plan and way.sizes > 1 and way.kind != "gpus"]
        # With it, fragmentation cannot decide a size. It is dropped below if it is not needed.
        for way in [way for way in self._ways if way.kind == "allocator" and graded]:
            if self._is_new(larger := with_way(plan, way)) and self._fits(larger):
                plan = larger
        for way in graded[:-1]:
            if self._fits(without_way(plan, way)):
                plan = without_way(plan, way)
        for way in reversed(graded):
            plan = self._mildest(plan, way) if way in plan else plan
        needed = {lead, *(way.needs for way in plan)}
        for way in [way for way in plan if way.sizes == 1 and way not in needed]:
            if self._might_do_without(plan, way) and self._fits(without_way(plan, way)):
                plan = without_way(plan, way)
        return plan

    def _might_do_without(self, plan: Plan, way: Way) -> bool:
        """Whether to look: that takes no trace, the way gained little, or the peak has moved on."""
        outcome = self._expected(plan)
        if outcome is None or self._forecasts(without_way(plan, way)):
            return True
        has_moved = (outcome.phase == "optimizer") != (way.kind == "optimizer")
        return has_moved or self._gains.get(way, 0) <= -outcome.shortfall

    def _mildest(self, plan: Plan, way: Way) -> Plan:
        """A search along the line between a size that fits and one that does not."""

        def at(size: int) -> Plan:
            return without_way(plan, way) if size > way.sizes else {**plan, way: size}

        low, high = plan[way], way.sizes + 1
        strongest, failing = self._expected(at(low)), self._expected(at(high))
        if strongest is None:
            return plan
        if failing is not None and failing.fits:
            return at(high)
        fitting, guesses = strongest, 0
        while high - low > 1:
            slope = (failing.allocated - fitting.allocated) / (high - low) if failing else 0
            steps = int(-fitting.shortfall / slope) if slope > 0 else 0
            # Another phase may hold the peak up at first. Past that, the line is the real one.
            is_on_the_line = fitting.allocated > strongest.allocated and high > way.sizes
            if slope > 0 and not steps and is_on_the_line and way.kind == "checkpointing":
                break
            is_trusted = slope > 0 and guesses < _TRUSTED_GUESSES
            guess = min(max(low + steps, low + 1), high - 1) if is_trusted else (low + high) // 2
            result = self._expected(at(guess))
            guesses += 1
            if result is not None and result.fits:
                low, fitting = guess, result
            else:
                high, failing = guess, result
        return at(low)


def _is_better(result: Outcome, before: Outcome) -> bool:
    if not before.has_room_for_inputs:
        return result.floor < before.floor
    return result.fits or result.allocated < before.allocated


def _could_bring_nearer(way: Way, outcome: Outcome) -> bool:
    """A way that cannot make it fit may still lower it."""
    is_idle = way.kind == "optimizer" and outcome.phase != "optimizer"
    return way.could_help(outcome) or (way.lowers_floor and not is_idle)


def _is_out_of_reach(outcome: Outcome, on_fewer: Outcome) -> bool:
    """Each doubling of the GPUs saves about half what the last did, so all save as much again."""
    least = outcome.allocated if outcome.has_room_for_inputs else outcome.floor
    # Twice that is allowed, since a batch seldom divides evenly.
    return max(least - outcome.available, 0) >= 2 * (on_fewer.allocated - outcome.allocated)


def _essence_of(plan: Plan) -> set[Way]:
    """Its ways, less an allocator that only lets the others be milder."""
    return {way for way in plan if way.kind != "allocator"} or set(plan)


def _recomputes(plan: Plan) -> bool:
    return any(way.kind == "checkpointing" for way in plan)
