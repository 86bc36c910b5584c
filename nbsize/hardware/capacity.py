"""Replays a sequence of requests in the allocator, to learn how much memory it takes."""

import functools
from collections.abc import Callable, Sequence
from itertools import takewhile

from nbsize.hardware.allocator import UNLIMITED, CachingAllocator, OutOfMemory, Request, Streams
from nbsize.hardware.allocator_settings import AllocatorSettings
from nbsize.hardware.expandable import ExpandableAllocator

#: The search for the least capacity stops within this fraction of it.
_TOLERANCE = 0.005
#: Each of its tries goes down by this fraction of the range that is left.
_STRIDE = 1 / 8
#: A replay saves the allocator's state each time that it has done half of what was left.
_FEWEST_REQUESTS_PER_SAVE = 200


class Replays:
    """Replays one sequence of requests in CUDA's caching allocator, under any capacity.

    Where the driver puts segments is not known, so each answer is the worse of two replays: one
    with ascending addresses and one with descending. torch 2.14 breaks ties by a segment's age
    instead, but the job may run on an older release, and a published run on 2.14.0 matches only the
    descending order.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        settings: AllocatorSettings,
        live: int,
        streams: Streams | None = None,
    ) -> None:
        """``live`` is the most that is in use at once, under which there is no need to look."""
        # What is freed after the last allocation makes no difference.
        last_frees = takewhile(lambda request: request[1] is None, reversed(requests))
        requests = requests[: len(requests) - len(list(last_frees))]
        if settings.is_expandable:
            allocators: list[CachingAllocator] = [ExpandableAllocator(settings)]
        else:
            allocators = [CachingAllocator(settings, descends=item) for item in (False, True)]
        self._runs = [_Replayer(requests, streams, allocator, live) for allocator in allocators]

    @property
    def unhurried(self) -> int:
        """The bytes that the allocator reserves when the device has plenty of memory."""
        return max(run.unhurried for run in self._runs)

    def least_capacity(self, is_enough: Callable[[int], bool] | None = None) -> int:
        """The least that the allocator can work in, such that it works in any more as well.

        More memory is not always better: it changes when segments are given back, and so what
        lands where. The search therefore comes down from the top, and ends at the first failure.

        With ``is_enough``, it stops as soon as it is clear what that would say of the answer.
        """
        least = 0
        for run in self._runs:
            least = max(least, run.search(is_enough, least))
            if is_enough and not is_enough(least):
                break
        return least


class _Replayer:
    """Replays under different capacities run alike until one finds no room, which is mostly late.

    Each replay therefore goes on from the furthest saved state that it would have reached itself.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        streams: Streams | None,
        allocator: CachingAllocator,
        live: int,
    ) -> None:
        self._requests, self._streams, self._live = requests, streams, live
        #: By the capacities that lead to it, the furthest state and how many requests it has had.
        self._saved = {allocator.alike_capacities(): (allocator, 0)}

    @functools.cached_property
    def unhurried(self) -> int:
        return max(self._replay(UNLIMITED), self._live)

    def reserved_within(self, capacity: int) -> int | None:
        """The most that is reserved under ``capacity``, or None if memory runs out."""
        try:
            return self._replay(capacity)
        except OutOfMemory:
            return None

    def _replay(self, capacity: int) -> int:
        usable = (state for capacities, state in self._saved.items() if capacity in capacities)
        saved, done = max(usable, key=lambda state: state[1])
        allocator = saved.copy(capacity)
        while (left := len(self._requests) - done) > 0:
            start, done = done, done + max(left // 2, _FEWEST_REQUESTS_PER_SAVE)
            allocator.replay(self._requests[start:done], self._streams)
            self._saved[allocator.alike_capacities()] = allocator.copy(capacity), done
        return allocator.most_reserved

    def search(self, is_enough: Callable[[int], bool] | None, needed_anyway: int) -> int:
        """A replay stands for every capacity from its own down to the most that it reserved.

        The search goes no lower than ``needed_anyway``, which another order of addresses needs.
        """
        too_small, works = self._live, self.unhurried
        while works > needed_anyway and too_small < (just_under := int(works * (1 - _TOLERANCE))):
            if is_enough and (is_enough(works) or not is_enough(too_small)):
                break
            # Most steps leave little to give back, which one try just under the top shows.
            stride = 0 if works == self.unhurried else int((works - too_small) * _STRIDE)
            capacity = min(just_under, works - stride)
            if (reserved := self.reserved_within(capacity)) is None:
                too_small = capacity
            else:
                works = max(reserved, self._live)
        return works
