"""torch's allocator for Apple's GPUs, with sizes from ``MPSAllocator.h``.

It cuts buffers from Metal heaps, and gives a heap back only once it holds 1.4 times the recommended
working set. A Mac is swapping by then. So a job needs all that the allocator would take on a
machine of any size, and there is no smaller capacity to search for, as there is on CUDA.
"""

import functools
import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from nbsize.hardware.allocator import EMPTY_CACHE, MIB, Request, Streams
from nbsize.hardware.allocator_settings import AllocatorSettings
from nbsize.records.units import round_up

ALIGNMENT = 256
_LARGEST_SMALL = 1 * MIB
#: By the largest request that each serves, the heaps that requests share. The rest get their own.
_SHARED_HEAPS = ((_LARGEST_SMALL, 8 * MIB), (10 * MIB - 1, 32 * MIB), (512 * MIB - 1, 1024 * MIB))
_HEAP_MULTIPLE = 2 * MIB
#: Large requests are rounded up to one of this many sizes between two powers of two.
_BUCKETS = 32
#: A cached buffer serves a request that is smaller by no more than this.
_MOST_WASTE = 32 * MIB


@dataclass(slots=True, eq=False)
class _Heap:
    size: int
    free_bytes: int
    #: In the order of their addresses. They cover the heap.
    blocks: list["_Block"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Block:
    pool: "_Pool"
    heap: _Heap
    address: int
    size: int
    in_use: bool = False


def _shared_heap(size: int) -> int | None:
    return next((heap for largest, heap in _SHARED_HEAPS if size <= largest), None)


class _BySize(list[tuple[int, int, _Block]]):
    """Blocks in such an order that the first that fits is the best fit."""

    def add(self, block: _Block) -> None:
        insort(self, (block.size, block.address, block))

    def discard(self, block: _Block) -> None:
        del self[bisect_left(self, (block.size, block.address))]

    def best_fit(self, size: int) -> _Block | None:
        index = bisect_left(self, (size,))
        return self[index][2] if index < len(self) else None


@dataclass(slots=True, eq=False)
class _Pool:
    #: A smaller remainder stays with the block that it would be cut from.
    smallest_rest: int
    heaps: list[_Heap] = field(default_factory=list)
    free: _BySize = field(default_factory=_BySize)
    #: Only for ``WholeBuffers``. To their heaps these are still in use.
    cached: _BySize = field(default_factory=_BySize)


class PlacedBuffers:
    """From torch 2.14: it splits free blocks, and joins neighbours when no single one will do."""

    def __init__(self) -> None:
        self.reserved = self.most_reserved = self._addresses_used = 0
        self._pools = _Pool(ALIGNMENT), _Pool(_LARGEST_SMALL)

    def replay(self, requests: Sequence[Request]) -> int:
        """The most that it has reserved after these requests."""
        blocks: dict[Hashable, _Block] = {}
        for key, nbytes in requests:
            if nbytes is not None:
                blocks[key] = self.allocate(nbytes)
            elif key == EMPTY_CACHE:
                self.empty_cache()
            else:
                self.free(blocks.pop(key))
        return self.most_reserved

    def allocate(self, nbytes: int) -> _Block:
        size = round_up(nbytes, ALIGNMENT)
        if size > _LARGEST_SMALL:
            bucket = round_up(size, 2 ** (size.bit_length() - 1) // _BUCKETS)
            size = bucket if _shared_heap(bucket) == _shared_heap(size) else size
        pool = self._pools[size > _LARGEST_SMALL]
        return self._cut(self._room_in(pool, size) or self._new_heap(pool, size), size)

    def free(self, block: _Block) -> None:
        block.in_use = False
        block.heap.free_bytes += block.size
        block.pool.free.add(block)

    def empty_cache(self) -> None:
        for pool in self._pools:
            for heap in [heap for heap in pool.heaps if heap.free_bytes == heap.size]:
                pool.heaps.remove(heap)
                self.reserved -= heap.size
                for block in heap.blocks:
                    pool.free.discard(block)

    def _room_in(self, pool: _Pool, size: int) -> _Block | None:
        if block := pool.free.best_fit(size):
            return block
        for heap in (heap for heap in pool.heaps if heap.free_bytes >= size):
            start = run = 0
            for index, block in enumerate(heap.blocks):
                start, run = (index + 1, 0) if block.in_use else (start, run + block.size)
                if run >= size:
                    return self._joined(heap.blocks[start : index + 1], start)
        return None

    def _joined(self, blocks: list[_Block], start: int) -> _Block:
        first = blocks[0]
        for block in blocks:
            first.pool.free.discard(block)
        first.size = sum(block.size for block in blocks)
        del first.heap.blocks[start + 1 : start + len(blocks)]
        first.pool.free.add(first)
        return first

    def _new_heap(self, pool: _Pool, size: int) -> _Block:
        size = _shared_heap(size) or round_up(size, _HEAP_MULTIPLE)
        pool.heaps.append(heap := _Heap(size, size))
        heap.blocks.append(block := _Block(pool, heap, self._addresses_used, size))
        pool.free.add(block)
        self._addresses_used += size
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        return block

    def _cut(self, block: _Block, size: int) -> _Block:
        pool, heap = block.pool, block.heap
        pool.free.discard(block)
        if block.size - size >= pool.smallest_rest:
            rest = _Block(pool, heap, block.address + size, block.size - size)
            insort(heap.blocks, rest, key=lambda item: item.address)
            pool.free.add(rest)
            block.size = size
        block.in_use = True
        heap.free_bytes -= block.size
        return block


class WholeBuffers(PlacedBuffers):
    """Before torch 2.14: a freed buffer is kept whole, for a request of about its size.

    Metal places new buffers in a heap, and is taken to do that as torch now does.
    """

    def allocate(self, nbytes: int) -> _Block:
        size = round_up(nbytes, ALIGNMENT)
        pool = self._pools[size > _LARGEST_SMALL]
        cached = pool.cached.best_fit(size)
        if cached and cached.size <= size + _MOST_WASTE:
            pool.cached.discard(cached)
            return cached
        room = self._room_in(pool, size)
        if room is None and cached:
            self._release(room := cached)
        return self._cut(room or self._new_heap(pool, size), size)

    def free(self, block: _Block) -> None:
        block.pool.cached.add(block)

    def empty_cache(self) -> None:
        for *_, block in list(itertools.chain(*(pool.cached for pool in self._pools))):
            self._release(block)
        super().empty_cache()

    def _release(self, block: _Block) -> None:
        block.pool.cached.discard(block)
        super().free(block)


class HeapReplays:
    """The worse of the two allocators, since the job may run on either release."""

    def __init__(
        self,
        requests: Sequence[Request],
        settings: AllocatorSettings,
        live: int,
        streams: Streams | None = None,
    ) -> None:
        self._requests, self._live = requests, live

    @functools.cached_property
    def unhurried(self) -> int:
        reserved = (make().replay(self._requests) for make in (PlacedBuffers, WholeBuffers))
        return max(self._live, *reserved)

    def least_capacity(self, is_enough: Callable[[int], bool] | None = None) -> int:
        return self.unhurried
