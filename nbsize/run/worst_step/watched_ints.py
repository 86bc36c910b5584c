"""An integer that notes what it is tested for, as in ``step % 200 == 0`` or ``step > warmup``."""

import math
import sys
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbsize.run.worst_step.run_variables import Variable

#: The second time, what the first has made is still alive.
VISITS = 2
#: The key of the trigger that takes an optimizer past its warm-up, which no line of code tests.
WARM_UP = "warm-up"
#: Every value of a shorter cycle is tried, since it may choose a branch, as in `sizes[i % 3]`.
_LONGEST_CYCLE = 8
#: By this step a size that follows the counter, as in `min(512, 64 + step // 10)`, has settled.
_LATE = 100_000


class Trigger(NamedTuple):
    #: The counter's value, at the start of a round, with which the test comes out the other way.
    value: int
    #: 0 for a comparison.
    period: int = 0
    visits: int = VISITS
    #: Whether the same periodic work has been visited before.
    is_repeat: bool = False
    #: It may lie past the end of the job and fail, which must not hide the other tests.
    is_last: bool = False


@dataclass
class Tally:
    variable: Variable
    #: Its value when the round began.
    start: int = 0
    is_rising: bool = True
    #: Those of the latest round, by the instruction that made each.
    tests: dict[Hashable, Trigger] = field(default_factory=dict)
    visited: Counter[Hashable] = field(default_factory=Counter)

    def watch(self, value: int) -> None:
        self.start = int(value)
        self.tests = {site: test for site, test in self.tests.items() if site == WARM_UP}
        self.variable.set(WatchedInt(value, self))

    def note(
        self,
        distance: int,
        period: int = 0,
        visits: int = VISITS,
        key: int = 0,
        is_last: bool = False,
    ) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals is globals():
            frame = frame.f_back
        # A scheduler only computes numbers, and may refuse a step past its last.
        if frame.f_globals.get("__name__") == "torch.optim.lr_scheduler":
            return
        site = frame.f_code, frame.f_lasti, period, key
        self.tests.setdefault(site, Trigger(self.start + distance, period, visits, is_last=is_last))

    def next_test(self, now: int, *, may_be_last: bool) -> Trigger | None:
        """The nearest that has yet to be visited. Periods that can coincide are made to."""
        sign, advance = 1 if self.is_rising else -1, abs(now - self.start)
        due = {site: test for site, test in self.tests.items() if self.visited[site] < test.visits}
        # With accumulation a round is several steps, and a short period passes within it.
        periodic = {site: test for site, test in due.items() if test.period > advance}
        options = [
            (test, [site])
            for site, test in due.items()
            if not test.period
            and (may_be_last or not test.is_last)
            and sign * (test.value - now) >= 0
        ]
        if periodic:
            options.append(_coinciding(periodic, now, sign))
        if not options:
            return None
        test, sites = min(options, key=lambda option: sign * option[0].value)
        if not test.period:
            # Periodic work may begin only after a warm-up.
            self.revisit_periods()
        self.visited.update(sites)
        return test._replace(
            is_repeat=all(self.visited[site] > 1 for site in sites) and test.period > 0
        )

    def revisit_periods(self) -> None:
        for site, test in self.tests.items():
            if test.period and test.visits == VISITS:
                del self.visited[site]


def _coinciding(
    tests: dict[Hashable, Trigger], now: int, sign: int
) -> tuple[Trigger, list[Hashable]]:
    value, period, sites = now, 1, []
    for site, test in tests.items():
        common = math.gcd(period, test.period)
        gap = sign * (test.value - value)
        if gap % common == 0:
            turns = gap // common * pow(period // common, -1, test.period // common)
            value += sign * period * (turns % (test.period // common))
            period = math.lcm(period, test.period)
            sites.append(site)
    return Trigger(value, period), sites


class WatchedInt(int):
    """A counter, give or take a constant. With a ``period`` it is a remainder of one."""

    tally: Tally
    period: int

    def __new__(cls, value: int, tally: Tally | None = None, period: int = 0) -> "WatchedInt":
        count = super().__new__(cls, value)
        count.tally, count.period = tally or Tally(Variable((), {}, None)), period
        return count

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    def __add__(self, other: Any) -> Any:
        total = int(self) + other if type(other) is not WatchedInt else int(self) + int(other)
        return WatchedInt(total, self.tally, self.period) if type(total) is int else total

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int) else int(self) - other

    def __mod__(self, other: Any) -> Any:
        if not isinstance(other, int) or int(other) <= 0:
            return int(self) % other
        period, value = int(other), int(self)
        for remainder in range(period) if 2 < period <= _LONGEST_CYCLE else ():
            self.tally.note(remainder - value, period, visits=1, key=remainder + 1)
        return WatchedInt(value % period, self.tally, period)

    def __mul__(self, other: Any) -> Any:
        return self._scaled(other) * other

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return self._scaled(other) // other

    def _scaled(self, factor: Any) -> int:
        """A whole number that follows the counter may be a size."""
        if type(factor) is int and not self.period and self.tally.is_rising:
            self.tally.note(_LATE - int(self), visits=1, is_last=True)
        return int(self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __eq__(self, other: Any) -> Any:
        return int(self) == self._noted(other, 0, 0)

    def __ne__(self, other: Any) -> Any:
        return int(self) != self._noted(other, 0, 0)

    def __lt__(self, other: Any) -> Any:
        return int(self) < self._noted(other, 0, -1)

    def __ge__(self, other: Any) -> Any:
        return int(self) >= self._noted(other, 0, -1)

    def __le__(self, other: Any) -> Any:
        return int(self) <= self._noted(other, 1, 0)

    def __gt__(self, other: Any) -> Any:
        return int(self) > self._noted(other, 1, 0)

    def __hash__(self) -> int:
        # `step in {20, 30}` compares only with members that have the same hash.
        sets = [item for item in sys._getframe(1).f_code.co_consts if type(item) is frozenset]
        for member in (item for members in sets for item in members if type(item) is int):
            self.tally.note(member - int(self), self.period, visits=1, key=member)
        return hash(int(self))

    def _noted(self, other: Any, on_the_way_up: int, on_the_way_down: int) -> Any:
        """The outcome changes that far from ``other``."""
        other = int(other) if type(other) is WatchedInt else other
        if isinstance(other, int | float) and math.isfinite(other):
            past = on_the_way_up if self.tally.is_rising else on_the_way_down
            self.tally.note(math.ceil(other) + past - int(self), self.period)
        return other


def period_of(key: object) -> int:
    """``n``, for ``counter % n`` or a counter that wraps round at ``n``. Otherwise 0."""
    if type(key) is not WatchedInt:
        return 0
    return key.period or getattr(key.tally.variable.get(), "period", 0)
