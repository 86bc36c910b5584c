"""What is alive when, in one pass."""

import functools
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nbsize.hardware.allocator import EMPTY_CACHE, Request

#: When an allocation that outlives the pass dies.
NEVER = 2**62

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Schedule:
    """The size of each allocation and when it is made and freed, as parallel arrays."""

    sizes: Integers
    born: Integers
    died: Integers
    persistent: NDArray[np.bool_]
    #: The allocator keeps the memory of each CUDA stream apart.
    streams: Integers
    #: The times after which the code calls ``torch.cuda.empty_cache()``.
    emptied: tuple[int, ...] = ()

    def changes(self, *, steady: bool) -> tuple[Integers, NDArray[np.bool_]]:
        """In order of time, which allocation changes and whether it is made or freed.

        In the ``steady`` state all that persists is there from the start. Otherwise it is the first
        step, in which the optimizer's state is made among the gradients.
        """
        return self._steady_changes if steady else self._changes(self.born)

    @functools.cached_property
    def _steady_changes(self) -> tuple[Integers, NDArray[np.bool_]]:
        return self._changes(np.where(self.persistent, 0, self.born))

    def _changes(self, born: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        freed = np.flatnonzero(self.died != NEVER)
        indices = np.concatenate([freed, np.arange(len(self.sizes))])
        times = np.concatenate([self.died[freed], born])
        # Frees are listed first, so one comes before the allocation that replaces it.
        order = np.argsort(times, kind="stable")
        return indices[order], order >= len(freed)

    def requests(self) -> tuple[list[Request], list[Request]]:
        """What the allocator is asked in the first step, and what again in each later one."""
        indices, is_made = self.changes(steady=False)
        sizes = self.sizes[indices].astype(object)
        sizes[~is_made] = None
        first: list[Request] = list(zip(indices.tolist(), sizes.tolist(), strict=True))
        recurs = (self.died != NEVER)[indices].tolist()
        times = np.where(is_made, self.born[indices], self.died[indices])
        for position in np.unique(np.searchsorted(times, self.emptied, side="right"))[::-1]:
            first.insert(position, (EMPTY_CACHE, None))
            recurs.insert(position, True)
        return first, list(compress(first, recurs))

    def alive_at_peak(self) -> NDArray[np.bool_]:
        indices, is_made = self.changes(steady=True)
        alive = np.zeros(len(self.sizes), dtype=bool)
        if len(indices):
            live = np.cumsum(np.where(is_made, self.sizes[indices], -self.sizes[indices]))
            end = int(live.argmax()) + 1
            alive[indices[:end]] = True
            alive[indices[:end][~is_made[:end]]] = False
        return alive

    def peak_bytes(self) -> int:
        return self._peak_bytes

    @functools.cached_property
    def _peak_bytes(self) -> int:
        return int(self.sizes[self.alive_at_peak()].sum())

    def has_same_timing(self, other: "Schedule") -> bool:
        return (
            np.array_equal(self.born, other.born)
            and np.array_equal(self.died, other.died)
            and np.array_equal(self.persistent, other.persistent)
            and self.emptied == other.emptied
        )
