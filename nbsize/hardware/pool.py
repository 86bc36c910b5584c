"""The free memory that CUDA's caching allocator keeps for one stream and one class of sizes."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field

#: A span's rank is ``size << ADDRESS_BITS | start``. Numbers compare much faster than pairs do.
ADDRESS_BITS = 80
ADDRESS_MASK = (1 << ADDRESS_BITS) - 1


@dataclass(slots=True, eq=False)
class Pool:
    """A span is a stretch of a segment, from a start address to an end. torch calls it a block.

    A pool holds only numbers, so it is quick to copy.
    """

    stream: int
    is_small: bool
    #: The ranks of the free spans, ascending, so that the first that fits is the best fit.
    ranks: list[int] = field(default_factory=list)
    #: The end of each free span by its start, and its start by its end.
    ends: dict[int, int] = field(default_factory=dict)
    starts: dict[int, int] = field(default_factory=dict)
    #: The end of each segment by its start. No two segments touch, so their spans never merge.
    segments: dict[int, int] = field(default_factory=dict)
    #: Only with expandable segments: the same for the stretches with no memory behind them.
    gaps: dict[int, int] = field(default_factory=dict)

    def copy(self) -> "Pool":
        addresses = (item.copy() for item in (self.ends, self.starts, self.segments, self.gaps))
        return Pool(self.stream, self.is_small, self.ranks.copy(), *addresses)

    def add(self, start: int, end: int) -> None:
        """Put in a free span that has no free neighbour."""
        self.starts[end], self.ends[start] = start, end
        insort(self.ranks, (end - start) << ADDRESS_BITS | start)

    def remove(self, start: int) -> int:
        """Take out a free span. Returns its end."""
        del self.ranks[self.place_of(start)]
        end = self.ends.pop(start)
        del self.starts[end]
        return end

    def place_of(self, start: int) -> int:
        """Where a free span is in ``ranks``."""
        return bisect_left(self.ranks, (self.ends[start] - start) << ADDRESS_BITS | start)
