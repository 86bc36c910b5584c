"""The caching allocator under ``expandable_segments:True``.

Each pool is one long range of addresses, and memory is mapped into it a page at a time. Free spans
can therefore always merge, and when memory is short any page that is wholly free goes back.
"""

from nbsize.hardware.allocator import (
    BLOCK_MULTIPLE,
    SMALL_SEGMENT,
    UNLIMITED,
    CachingAllocator,
    Route,
)
from nbsize.hardware.pool import ADDRESS_MASK, Pool
from nbsize.records.units import round_up


class ExpandableAllocator(CachingAllocator):
    def _new_pool(self, stream: int, is_small: bool) -> Pool:
        return Pool(stream, is_small, gaps={0: UNLIMITED})

    def _least_rest(self, size: int) -> int:
        return BLOCK_MULTIPLE

    def _find_room(self, route: Route, place: int, pool: Pool) -> int:
        """A span counts with the gap after it, so the one at the end of the range comes last."""
        size, _, rank_too_high, _, _ = route
        ranks = pool.ranks
        if place < len(ranks) and pool.ends[ranks[place] & ADDRESS_MASK] in pool.gaps:
            while place + 1 < len(ranks) and _room(place + 1, pool) < _room(place, pool):
                place += 1
        if place < len(ranks) and ranks[place] < rank_too_high:
            return place
        return pool.place_of(self._map_pages(size, pool))

    def _map_pages(self, size: int, pool: Pool) -> int:
        """Returns the start of a free span of at least this size."""
        start, pages = self._first_stretch(size, pool)
        if not self._has_room(sum(nbytes for _, nbytes in pages)):
            self.empty_cache()
            start, pages = self._first_stretch(size, pool)
        for gap, nbytes in pages:
            self._reserve(nbytes)
            end, gap_end = gap + nbytes, pool.gaps.pop(gap)
            if end < gap_end:
                pool.gaps[end] = gap_end
            elif end in pool.ends:
                end = pool.remove(end)
            if start in pool.ends:
                pool.remove(start)
            pool.add(start, end)
        return start

    def _first_stretch(self, size: int, pool: Pool) -> tuple[int, list[tuple[int, int]]]:
        """The start of the lowest run of gaps and free spans that is long enough.

        With it come the gaps in that run, each as its start and the bytes to map there.
        """
        for gap in sorted(pool.gaps):
            start = address = pool.starts.get(gap, gap)
            pages = []
            while (missing := start + size - address) > 0:
                if address in pool.ends:
                    address = pool.ends[address]
                elif address in pool.gaps:
                    length = pool.gaps[address] - address
                    pages.append((address, min(round_up(missing, self._page(pool)), length)))
                    address += length
                else:
                    break
            if missing <= 0:
                break
        # The last gap has no end, so some stretch is long enough.
        return start, pages

    def _release_unused(self, pool: Pool) -> None:
        """Give back each page of which nothing is in use."""
        page = self._page(pool)
        for start, end in list(pool.ends.items()):
            first, last = round_up(start, page), end // page * page
            if first >= last:
                continue
            pool.remove(start)
            self.reserved -= last - first
            pool.gaps[first] = last
            if start < first:
                pool.add(start, first)
            if last < end:
                pool.add(last, end)
        for gap in sorted(pool.gaps, reverse=True):
            if pool.gaps[gap] in pool.gaps:
                pool.gaps[gap] = pool.gaps.pop(pool.gaps[gap])

    def _page(self, pool: Pool) -> int:
        return SMALL_SEGMENT if pool.is_small else self._settings.shared_segment_bytes


def _room(place: int, pool: Pool) -> int:
    start = pool.ranks[place] & ADDRESS_MASK
    end = pool.ends[start]
    return pool.gaps.get(end, end) - start
