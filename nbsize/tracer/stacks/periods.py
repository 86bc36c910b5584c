"""Finds where the trace of a stack of four units repeats itself.

Say that the four are A, B, C and D. Each event is *about* one of them or about none: a free, for
one, is about the unit that made the allocation. The events about B and those about C must be the
same, apart from names. They come in stretches, such as the forward, the backward, or one
``foreach`` op of the optimizer, and each stretch has one period for B and one for C::

    B's period: B's ops, the free of A's output | C's period: C's ops, the free of B's output

In the whole stack, a period for each unit between them goes where the bar is.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbsize.records.schema import ROOT
from nbsize.records.trace import (
    Allocation,
    Event,
    Free,
    GradientSum,
    Held,
    LayerCall,
    Mark,
    OpRecord,
)
from nbsize.tracer.stacks.watching import Doubt

NO_UNIT = -1


class Stretch(NamedTuple):
    #: Where its second period starts, as an index into ``ShortTrace.kept``.
    cut: int
    #: 1 if it goes from the first unit to the last, and -1 if it goes the other way.
    direction: int
    #: For each event of a period: the position of one such event about B or C, and how many units
    #: it is ahead of the unit whose period it is.
    period: list[tuple[int, int]]


class ShortTrace:
    def __init__(
        self, events: list[Event], names: list[list[str]], traced: tuple[int, ...]
    ) -> None:
        """``names`` has the layers of each unit of the whole stack, and ``traced`` the four."""
        self.events, self.names, self.traced = events, names, traced
        #: By a layer's name: its unit, and its place among that unit's layers.
        self.places = {
            name: (unit, place) for unit, own in enumerate(names) for place, name in enumerate(own)
        }
        #: An allocation refers to its op by identity.
        self.op_positions = {id(op): at for at, op in enumerate(events) if type(op) is OpRecord}
        self.about = self._units_of_events()
        #: By unit, the positions of its events. An event's *ordinal* is its index there.
        self._positions: list[list[int]] = [[] for _ in range(len(names) + 1)]
        self.ordinals: list[int] = []
        for position, unit in enumerate(self.about):
            self.ordinals.append(len(self._positions[unit]))
            self._positions[unit].append(position)
        #: The positions of all events but those that record the weights of the other units.
        self.kept = [at for at, unit in enumerate(self.about) if unit == NO_UNIT or unit in traced]

    def distance(self, unit: int, other: int) -> int | None:
        """In the stack of four. None unless they are the same unit or neighbours there."""
        if unit in self.traced and other in self.traced:
            distance = self.traced.index(other) - self.traced.index(unit)
            return distance if abs(distance) <= 1 else None
        return 0 if unit == other else None

    def counterparts(self, position: int) -> list[int]:
        """For an event about B or C, that event in both. Any other is its own only counterpart."""
        inner = self.traced[1:3]
        if self.about[position] not in inner:
            return [position]
        return [self._positions[unit][self.ordinals[position]] for unit in inner]

    def check_units(self, tags: Mapping[int, Any]) -> None:
        """``tags`` has what else is known of some events, which must agree too."""

        def keys(unit: int) -> list[Any]:
            return [(self._key(at), tags.get(at)) for at in self._positions[unit]]

        expected = keys(self.traced[1])
        if keys(self.traced[2]) != expected:
            raise Doubt("The two blocks that stand for the rest differ from each other.")
        start = self.events.index(Mark("step"))
        weights = expected[: sum(at < start for at in self._positions[self.traced[1]])]
        if any(keys(unit) != weights for unit in range(len(self.names)) if unit not in self.traced):
            raise Doubt("A block that was left out holds other memory than the rest.")
        if self._count_loose_scalars() >= len(self.traced):
            raise Doubt("The optimizer may make a scalar for each parameter.")

    def _count_loose_scalars(self) -> int:
        """The optimizer's that come from no weight and do not repeat with the units."""
        held = {event.allocation for event in self.events if type(event) is Held}
        counts = Counter(
            self.about[position]
            for position, event in enumerate(self.events)
            if type(event) is Allocation and position not in held
            if (event.op.phase, event.layer) == ("optimizer", ROOT)
            if event.form and not event.form[0]
        )
        a, b, _, d = self.traced
        return max(counts[NO_UNIT], counts[a] - counts[b], counts[d] - counts[b])

    def stretches(self) -> list[Stretch]:
        """In order. Between them they have each event about B, and so about C, exactly once."""
        rank = {position: index for index, position in enumerate(self.kept)}
        pairs = zip(*(self._positions[unit] for unit in self.traced[1:3]), strict=True)
        indices = [(rank[of_b], rank[of_c]) for of_b, of_c in pairs]
        left, reached, found = set(range(len(indices))), 0, []
        for ordinal, (of_b, of_c) in sorted(enumerate(indices), key=lambda item: max(item[1])):
            cut, length = max(of_b, of_c), abs(of_c - of_b)
            if ordinal not in left or cut - length < reached or cut + length > len(self.kept):
                continue
            direction = 1 if of_c > of_b else -1
            period = self._period(cut, length, direction)
            ordinals = {self.ordinals[position] for position, _ in period}
            if len(ordinals) == length and ordinals <= left:
                left -= ordinals
                reached = cut + length
                found.append(Stretch(cut, direction, period))
                self._check_far_side(found[-1], rank)
        if left:
            raise Doubt("The events of the traced blocks do not repeat.")
        return found

    def _check_far_side(self, stretch: Stretch, rank: dict[int, int]) -> None:
        """C becomes the last unit but one, so D must follow it exactly as it follows B."""
        cut, direction, period = stretch
        length, (_, _, c, d) = len(period), self.traced
        border = cut + direction * length
        for position in (position for position, ahead in period if ahead == -1):
            of_b, of_c = (rank[item] for item in self.counterparts(position))
            if self._allocations_between(border, of_c) != self._allocations_between(cut, of_b):
                raise Doubt("A tensor of the middle block is kept for longer than another's.")
        following = self.kept[cut + length : cut + length + 1]
        if direction == 1 and any(self.about[position] not in (c, d) for position in following):
            raise Doubt("Something happens after the middle block alone.")

    def _allocations_between(self, *indices: int) -> int:
        """Only they make the time of a free matter. The end of a round counts as one."""
        events = (self.events[position] for position in self.kept[min(indices) : max(indices)])
        return sum(type(event) is Allocation or event == Mark("round_end") for event in events)

    def _period(self, cut: int, length: int, direction: int) -> list[tuple[int, int]]:
        """As far as the events on the two sides of the cut match."""
        a, b, c, d = self.traced[::direction]
        period = []
        for index in range(cut, cut + length):
            first, second = self.kept[index - length], self.kept[index]
            units = self.about[first], self.about[second]
            if type(self.events[first]) is not type(self.events[second]):
                break
            if units == (b, c) and self.ordinals[first] == self.ordinals[second]:
                period.append((second, 0))
            elif units == (a, b):
                period.append((second, -direction))
            elif units == (c, d):
                period.append((first, direction))
            else:
                break
        return period

    def _units_of_events(self) -> list[int]:
        events: list[Any] = self.events
        about = [NO_UNIT] * len(events)
        unit_of = {name: unit for name, (unit, _) in self.places.items()}
        following = NO_UNIT
        for position in reversed(self.op_positions.values()):
            op = events[position]
            # Adding to a gradient or to a count of steps has no layer, and goes with the next op.
            if op.layer != ROOT or op.phase not in ("backward", "optimizer"):
                following = unit_of.get(op.layer, NO_UNIT)
            about[position] = following
        for position, event in enumerate(events):
            kind = type(event)
            if kind is Free or kind is Held:
                about[position] = about[event.allocation]
            elif kind is GradientSum:
                about[position] = about[event.total]
            elif kind is Allocation and event.layer == event.op.layer == ROOT:
                op = self.op_positions.get(id(event.op))
                about[position] = NO_UNIT if op is None else about[op]
            elif kind is not OpRecord and kind is not Mark:
                about[position] = unit_of.get(event.layer, NO_UNIT)
        return about

    def _key(self, position: int) -> Any:
        """Equal for the same event of two units."""
        event, unit = self.events[position], self.about[position]

        def name(layer: str | None) -> Any:
            other, place = self.places.get(layer or "", (None, layer))
            if other is None or (distance := self.distance(unit, other)) is None:
                return layer
            return distance, place

        fields: tuple[Any, ...]
        if type(event) is OpRecord:
            fields = event.name, event.phase, name(event.layer), *event[3:]
        elif type(event) is Allocation:
            op = self.op_positions.get(id(event.op))
            is_own = op is not None and self.about[op] == unit
            made_by = self.ordinals[op or 0] if is_own else ("shared", id(event.op))
            fields = event.nbytes, made_by, name(event.layer), event.use, event.form
        elif type(event) is Free:
            fields = (self.ordinals[event.allocation],)
        elif type(event) is Held:
            fields = self.ordinals[event.allocation], event.use, name(event.layer)
        elif type(event) is GradientSum:
            distance = self.distance(unit, self.about[event.first])
            first = {0: self.ordinals[event.first], None: event.first}.get(distance)
            fields = self.ordinals[event.total], distance, first
        elif type(event) is LayerCall:
            fields = name(event.layer), *map(name, event.inputs), *event[2:]
        else:
            fields = (name(getattr(event, "layer", None)),)
        return type(event), fields
