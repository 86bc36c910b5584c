"""torch's CUDA caching allocator, with sizes from ``AllocatorConfig.h``."""

import copy
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

from nbsize.hardware.allocator_settings import AllocatorSettings
from nbsize.hardware.pool import ADDRESS_BITS, ADDRESS_MASK, Pool
from nbsize.records.units import round_up

MIB = 2**20
BLOCK_MULTIPLE = 512
LARGEST_SMALL = 1 * MIB
SMALL_SEGMENT = 2 * MIB
SMALLEST_OWN_SEGMENT = 10 * MIB
SEGMENT_MULTIPLE = 2 * MIB
#: More than any card has.
UNLIMITED = 2**62
#: Stands for a stream, to name the private pool of CUDA graphs. A graph has the addresses of its
#: buffers recorded in it, so that pool gives nothing back, even when memory runs out.
GRAPH_POOL = -1
#: Segments go up or down from here.
_FIRST_ADDRESS = ADDRESS_MASK // 2

#: An allocation as ``(key, bytes)``, a free as ``(key, None)``, or ``(EMPTY_CACHE, None)``.
Request = tuple[Hashable, int | None]
#: A call of ``torch.cuda.empty_cache()``. It is also the name of that op in a trace.
EMPTY_CACHE = "empty_cache"
#: By key, the stream of each allocation that is not on the default one.
Streams = Mapping[Any, int]
#: How requests of one size on one stream are served: the size that they are rounded up to, the
#: lowest rank of a span that will do and the lowest that is too large, the least that is worth
#: splitting off, and the index of the pool.
Route = tuple[int, int, int, int, int]


class OutOfMemory(Exception):
    pass


class CachingAllocator:
    """Of two free spans of one size it takes the one in the older segment.

    Before torch 2.14 it may take the one at the lower address, and the driver puts most segments
    below the one before. ``descends`` models that.
    """

    def __init__(
        self, settings: AllocatorSettings, capacity: int = UNLIMITED, *, descends: bool = False
    ) -> None:
        self.reserved = 0
        self.most_reserved = 0
        #: By key, the start and the end of each span in use, and the index of its pool.
        self.in_use: dict[Hashable, tuple[int, int, int]] = {}
        self._settings = settings
        self._unsplit = settings.unsplit_bytes or UNLIMITED
        self._capacity = capacity
        #: The least total that it has wanted to reserve, and has had no room for.
        self._least_refused = UNLIMITED + 1
        self._descends = descends
        #: Up to two a stream, for small and for large sizes. No stream uses another's memory.
        self._pools: list[Pool] = []
        #: What ``_route`` has answered, by bytes alone for the default stream.
        self._routes: dict[Hashable, Route] = {}
        self._addresses_used = 0

    def replay(self, requests: Iterable[Request], streams: Streams | None = None) -> int:
        """The most that it has reserved after these requests. Raises ``OutOfMemory``.

        As in torch, a request for no bytes takes nothing. Sizing a model spends much of its time in
        this loop, so the loop changes the pools itself and calls a method only for what is rare.
        """
        in_use, pools, routes, streams = self.in_use, self._pools, self._routes, streams or {}
        for key, nbytes in requests:
            if nbytes:
                kind = (nbytes, streams[key]) if key in streams else nbytes
                if kind not in routes:
                    routes[kind] = self._route(nbytes, streams.get(key, 0))
                size, lowest_rank, rank_too_high, least_rest, index = routes[kind]
                pool = pools[index]
                ranks = pool.ranks
                place = bisect_left(ranks, lowest_rank)
                if place == len(ranks) or ranks[place] >= rank_too_high or pool.gaps:
                    place = self._find_room(routes[kind], place, pool)
                start = ranks.pop(place) & ADDRESS_MASK
                end = pool.ends.pop(start)
                cut = start + size
                if end - cut < least_rest:
                    del pool.starts[end]
                    in_use[key] = start, end, index
                else:
                    pool.starts[end], pool.ends[cut] = cut, end
                    insort(ranks, (end - cut) << ADDRESS_BITS | cut)
                    in_use[key] = start, cut, index
            elif key in in_use:
                start, end, index = in_use.pop(key)
                pool = pools[index]
                ranks, starts, ends = pool.ranks, pool.starts, pool.ends
                # The span merges with the free ones before it and after it.
                if start in starts:
                    before = starts.pop(start)
                    del ranks[bisect_left(ranks, (start - before) << ADDRESS_BITS | before)]
                    start = before
                if end in ends:
                    after = ends.pop(end)
                    del ranks[bisect_left(ranks, (after - end) << ADDRESS_BITS | end)]
                    end = after
                starts[end], ends[start] = start, end
                insort(ranks, (end - start) << ADDRESS_BITS | start)
            elif key == EMPTY_CACHE:
                self.empty_cache()
        return self.most_reserved

    def alike_capacities(self) -> range:
        """Those under which it would have done exactly the same so far."""
        return range(self.most_reserved, self._least_refused)

    def copy(self, capacity: int) -> Self:
        """One that goes on from here by itself, under one of the ``alike_capacities``."""
        other = copy.copy(self)
        other.in_use, other._routes = self.in_use.copy(), self._routes.copy()
        other._pools = [pool.copy() for pool in self._pools]
        other._capacity = capacity
        return other

    def empty_cache(self) -> None:
        for pool in self._pools:
            if pool.stream != GRAPH_POOL:
                self._release_unused(pool)

    def _route(self, nbytes: int, stream: int) -> Route:
        size = round_up(nbytes, BLOCK_MULTIPLE)
        if (divisions := self._settings.divisions) > 1 and nbytes > divisions * BLOCK_MULTIPLE:
            size = round_up(nbytes, 2 ** (nbytes.bit_length() - 1) // divisions)
        is_oversize = size >= self._unsplit
        too_large = size + self._settings.most_waste_bytes if is_oversize else self._unsplit
        kinds = [(pool.stream, pool.is_small) for pool in self._pools]
        if (kind := (stream, size <= LARGEST_SMALL)) not in kinds:
            kinds.append(kind)
            self._pools.append(self._new_pool(*kind))
        ranks = size << ADDRESS_BITS, too_large << ADDRESS_BITS
        return size, *ranks, self._least_rest(size), kinds.index(kind)

    def _new_pool(self, stream: int, is_small: bool) -> Pool:
        return Pool(stream, is_small)

    def _least_rest(self, size: int) -> int:
        if size <= LARGEST_SMALL:
            return BLOCK_MULTIPLE
        return LARGEST_SMALL + 1 if size < self._unsplit else UNLIMITED

    def _find_room(self, route: Route, place: int, pool: Pool) -> int:
        """Reserve more for a request that the span at ``place`` cannot serve, if there is one.

        Returns the place in ``pool.ranks`` of the span that is to serve it.
        """
        size = route[0]
        if size <= LARGEST_SMALL:
            segment = SMALL_SEGMENT
        elif size < SMALLEST_OWN_SEGMENT:
            segment = self._settings.shared_segment_bytes
        else:
            segment = round_up(size, SEGMENT_MULTIPLE)
        if not self._has_room(segment):
            self._release_oversize(size, pool)
            if not self._has_room(segment):
                self.empty_cache()
        self._reserve(segment)
        # The spare byte keeps segments from touching.
        self._addresses_used += segment + 1
        start = _FIRST_ADDRESS + (
            -self._addresses_used if self._descends else self._addresses_used - segment
        )
        pool.segments[start] = start + segment
        pool.add(start, start + segment)
        return pool.place_of(start)

    def _has_room(self, size: int) -> bool:
        if self.reserved + size <= self._capacity:
            return True
        self._least_refused = min(self._least_refused, self.reserved + size)
        return False

    def _reserve(self, size: int) -> None:
        if not self._has_room(size):
            raise OutOfMemory
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)

    def _release_oversize(self, size: int, pool: Pool) -> None:
        """The smallest unsplit span that would make room, or else as many as it takes."""
        wanted, ranks = max(size, self._unsplit), pool.ranks
        if (place := bisect_left(ranks, wanted << ADDRESS_BITS)) < len(ranks):
            self._release_segment(ranks[place] & ADDRESS_MASK, pool)
            return
        while wanted > 0 and ranks and (largest := ranks[-1] >> ADDRESS_BITS) >= self._unsplit:
            self._release_segment(ranks[-1] & ADDRESS_MASK, pool)
            wanted -= largest

    def _release_unused(self, pool: Pool) -> None:
        """Give back each segment of which nothing is in use."""
        for start, end in list(pool.ends.items()):
            if pool.segments.get(start) == end:
                self._release_segment(start, pool)

    def _release_segment(self, start: int, pool: Pool) -> None:
        self.reserved -= pool.remove(start) - start
        del pool.segments[start]
