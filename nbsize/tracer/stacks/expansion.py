"""Writes the trace of a whole stack, from that of four of its units."""

from collections.abc import Callable
from typing import Any

from nbsize.records.trace import Allocation, Event, Free, GradientSum, Held, LayerCall, OpRecord
from nbsize.tracer.stacks.periods import NO_UNIT, ShortTrace, Stretch
from nbsize.tracer.stacks.watching import Doubt

#: Makes an event as it is for one unit of the whole stack.
_Maker = Callable[[int], Event]
#: It skips a named tuple's own constructor, which is written in Python.
_new: Callable[..., Any] = tuple.__new__


class Expansion:
    def __init__(self, short: ShortTrace) -> None:
        self.events: list[Event] = []
        #: For each of those, the position in the short trace of the event that it is a copy of.
        self.origins: list[int] = []
        self._short = short
        #: By unit and ordinal, where an event has gone. The last list is for those about no unit.
        self._moved: list[list[int]] = [[] for _ in range(len(short.names) + 1)]
        first, second, third, last = short.traced
        #: The unit that each of the four stands for, away from the cuts.
        self._as_it_is = {first: first, second: second, third: last - 1, last: last}
        done = 0
        for stretch in short.stretches():
            done = self._write_through(done, stretch)
        self._write(short.kept[done:], self._as_it_is)

    def _write_through(self, start: int, stretch: Stretch) -> int:
        """Write from ``start`` to the end of this stretch, which is returned."""
        kept, length = self._short.kept, len(stretch.period)
        cut, direction, period = stretch
        early, late = self._short.traced[1:3][::direction]
        begins, ends = self._as_it_is[early], self._as_it_is[late]
        self._write(kept[start : cut - length], self._as_it_is)
        self._write(kept[cut - length : cut], self._as_it_is | {late: begins + direction})
        makers = [(self._maker(position), ahead) for position, ahead in period]
        events, moved = self.events, self._moved
        between = range(begins + direction, ends, direction)
        for unit in between:
            for make, ahead in makers:
                moved[unit + ahead].append(len(events))
                events.append(make(unit + ahead))
        self.origins += [position for position, _ in period] * len(between)
        self._write(kept[cut : cut + length], self._as_it_is | {early: ends - direction})
        return cut + length

    def _write(self, positions: list[int], units: dict[int, int]) -> None:
        for position in positions:
            unit = units.get(self._short.about[position], NO_UNIT)
            self._moved[unit].append(len(self.events))
            self.events.append(self._maker(position)(unit))
        self.origins += positions

    def _maker(self, position: int) -> _Maker:
        short, events, moved = self._short, self.events, self._moved
        event: Any = short.events[position]
        kind = type(event)
        if kind is Free:
            freed = short.ordinals[event.allocation]
            return lambda unit: _new(Free, (moved[unit][freed],))
        if kind is GradientSum:
            first, total = self._finder(position), short.ordinals[event.total]
            return lambda unit: GradientSum(first(unit), moved[unit][total])
        name = self._namer(position, getattr(event, "layer", None))
        if kind is Held:
            held, use = short.ordinals[event.allocation], event.use
            return lambda unit: _new(Held, (moved[unit][held], use, name(unit)))
        if kind is Allocation:
            nbytes, op, _, use, form = event
            if (at := short.op_positions.get(id(op))) is None:
                return lambda unit: _new(Allocation, (nbytes, op, name(unit), use, form))
            if short.about[at] != short.about[position]:
                # One op has allocated for many units, as `foreach` does.
                op = events[moved[self._as_it_is.get(short.about[at], NO_UNIT)][short.ordinals[at]]]
                return lambda unit: _new(Allocation, (nbytes, op, name(unit), use, form))
            own = short.ordinals[at]
            return lambda unit: _new(
                Allocation, (nbytes, events[moved[unit][own]], name(unit), use, form)
            )
        if kind is OpRecord:
            op_name, phase, _, in_layer, source, flops = event
            return lambda unit: _new(
                OpRecord, (op_name, phase, name(unit), in_layer, source, flops)
            )
        if kind is LayerCall:
            inputs, rest = [self._namer(position, layer) for layer in event.inputs], event[2:]
            return lambda unit: _new(
                LayerCall, (name(unit), tuple([read(unit) for read in inputs]), *rest)
            )
        return lambda unit: event._replace(layer=name(unit)) if "layer" in event._fields else event

    def _namer(self, position: int, layer: Any) -> Callable[[int], Any]:
        """A layer that reads the unit before its own does so in every unit."""
        short = self._short
        if layer not in short.places:
            return lambda unit: layer
        other, place = short.places[layer]
        names, distance = short.names, short.distance(short.about[position], other)
        if distance is None and other == short.traced[2]:
            raise Doubt("A layer outside the stack refers to the middle block.")
        if distance is None:
            return lambda unit: names[self._as_it_is.get(other, other)][place]
        return lambda unit: names[unit + distance][place]

    def _finder(self, position: int) -> Callable[[int], int]:
        """Where the first operand of a sum of gradients is. It may be a neighbour's."""
        short, moved = self._short, self._moved
        events: list[Any] = short.events
        other = short.about[events[position].first]
        distance = short.distance(short.about[position], other)
        # An operand can have another ordinal in a unit at the end than in those in the middle.
        operands = (events[at].first for at in short.counterparts(position))
        ordinals = {short.about[at]: short.ordinals[at] for at in operands}
        usual = ordinals.get(short.traced[1], ordinals.get(short.traced[2], 0))

        def find(unit: int) -> int:
            owner = self._as_it_is.get(other, other) if distance is None else unit + distance
            is_inner = short.traced[0] < owner < short.traced[-1]
            ordinal: int = usual if is_inner else ordinals[owner]
            return moved[owner][ordinal]

        return find
