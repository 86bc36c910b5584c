"""Tells a queue that is filling up from a leak, and fills it.

Both grow in the first steps. So a container that grows is padded to the length that it would have
many steps later, and one more step shows whether it still grows there.
"""

import itertools
import math
import types
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from nbsize.introspect.user_code import methods_of, names_used
from nbsize.run.worst_step.counters import Counters
from nbsize.run.worst_step.queue_kinds import Queue, Rows
from nbsize.run.worst_step.run_variables import variables_in
from nbsize.steps.workload import Run

#: By a queue's path, its length when it is full.
Capacities = dict[Hashable, int]

#: After how many steps a queue is looked at, beside the lengths that the code names.
_STEPS_TRIED = (16, 256, 4096)
#: A longer tensor costs the tracer nothing, unlike a longer list.
_STEPS_TRIED_ON_TENSORS = (2**24,)
_MOST_GUESSES = 6
_MOST_PROBES = 64
_LONGEST_PERIOD = 100_000
#: Past this many rounds, the items of a full queue share one allocation.
_MOST_SEPARATE_ROUNDS = 256


def find_capacities(
    run: Run, queues: list[Queue], counters: Counters, most_jumps: int, found: Capacities
) -> Iterator[None]:
    """Fills in ``found``. Each item asks for one more round, whose memory means nothing."""
    for queue in queues:
        if capacity := queue.declared_capacity():
            found[queue.variable.path] = capacity
    queues = [queue for queue in queues if queue.variable.path not in found]
    # Some are emptied every so many steps.
    for jump in itertools.islice(counters.jumps(), most_jumps if queues else 0):
        period = counters.period if counters.period <= _LONGEST_PERIOD else 0
        _pad(queues, 2 * period)
        yield
        for queue in queues if jump == "periodic" or counters.was_reset() else ():
            if period and queue.length() <= period * queue.rate:
                found.setdefault(queue.variable.path, queue.length() + (period - 1) * queue.rate)
    queues = [queue for queue in queues if queue.variable.path not in found]
    yield from _bisect(queues, _steps_to_try(run, queues), found)


def _bisect(queues: list[Queue], trials: list[int], found: Capacities) -> Iterator[None]:
    """Find each queue's capacity by bisection.

    All queues are padded to the same number of steps, since one's length may decide when another is
    trimmed.
    """
    #: For each queue, in steps: where it still grew, and where it no longer did.
    grew = dict.fromkeys(queues, 0)
    stopped = dict.fromkeys(queues, math.inf)
    for _ in range(_MOST_PROBES):
        wanted = [
            next((steps for steps in trials if steps > grew[queue]), 0)
            if math.isinf(stopped[queue])
            else int(grew[queue] + stopped[queue] + 1) // 2
            for queue in queues
        ]
        open_ones = [n for n, queue in zip(wanted, queues, strict=True) if 0 < n < stopped[queue]]
        if not (steps := min(open_ones, default=0)):
            return
        _pad(queues, steps)
        yield
        for queue in queues:
            length = queue.length()
            if not grew[queue] < steps < stopped[queue]:
                continue
            if length > steps * queue.rate:
                grew[queue] = steps
                continue
            stopped[queue] = steps
            if grew[queue] * queue.rate < length < (steps - 1) * queue.rate:
                # A slice has cut it down to its capacity.
                stopped[queue] = math.ceil(length / queue.rate)
                grew[queue] = int(stopped[queue]) - 1
            found[queue.variable.path] = int(stopped[queue]) * queue.rate


def _pad(queues: list[Queue], steps: int) -> None:
    for queue in queues:
        queue.resize(steps * queue.rate, itertools.cycle(queue.new_items({})))


def _steps_to_try(run: Run, queues: list[Queue]) -> list[int]:
    """``if len(bank) == self.size`` holds at one length only, which the code has to reveal."""
    values = [(item.key, value) for item, value in variables_in(run)]
    functions = [value for _, value in values if type(value) is types.FunctionType]
    for cls in {type(value) for _, value in values}:
        functions += methods_of(cls).values()
    codes = [item.__code__ for item in functions if "len" in item.__code__.co_names]
    names = {name for code in codes for name in (*names_used(code), *code.co_freevars)}
    numbers = [value for key, value in values if type(key) is str and key in names]
    numbers += [item for code in codes for item in code.co_consts]
    sizes = sorted({int(item) for item in numbers if isinstance(item, int) and int(item) > 2})
    guesses = {
        math.ceil(size / queue.rate) - early
        for size in sizes[-_MOST_GUESSES:]
        for queue in queues
        for early in (0, 1)
        if size < _STEPS_TRIED_ON_TENSORS[0]
    }
    are_tensors = all(isinstance(queue, Rows) for queue in queues)
    return sorted({*guesses, *_STEPS_TRIED, *(_STEPS_TRIED_ON_TENSORS if are_tensors else ())})


class Filler:
    """Keeps the queues full."""

    def __init__(self, run: Run, queues: list[Queue], capacities: Capacities) -> None:
        self._granule = run.backend.hardware.family.block_bytes
        self._capacities = {
            queue: capacities[queue.variable.path]
            for queue in queues
            if queue.variable.path in capacities
        }
        #: Stands for the memory of the items that were not made one by one.
        self._ballast: dict[Queue, torch.Tensor] = {}

    def fill(self) -> None:
        for queue, capacity in self._capacities.items():
            if abs(queue.length() - capacity) >= queue.rate:
                queue.resize(capacity, self._items(queue, capacity))

    def _items(self, queue: Queue, capacity: int) -> Iterator[Any]:
        rounds = math.ceil((capacity - queue.length()) / queue.rate)
        self._ballast.pop(queue, None)
        bases: dict[int, torch.Tensor] = {}
        for _ in range(_MOST_SEPARATE_ROUNDS):
            items = queue.new_items(bases := {})
            yield from items
        if bases:
            granules = sum(math.ceil(base.nbytes / self._granule) for base in bases.values())
            nbytes = granules * self._granule * (rounds - _MOST_SEPARATE_ROUNDS)
            self._ballast[queue] = next(iter(bases.values())).new_empty(nbytes, dtype=torch.uint8)
        yield from itertools.cycle(items)
