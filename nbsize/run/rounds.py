"""How many rounds a trace needs.

The first makes what is made only once. The second is the steady state, unless it leaves more behind
than the first did. A third then tells a leak from something that took two rounds to fill.
"""

import gc

from nbsize.analysis.growth import was_there_before
from nbsize.records.trace import Mark
from nbsize.tracer.recorder import Recorder

_MOST_ROUNDS = 3


class Rounds:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: Where in the trace the first round began.
        self._beginning: int | None = None
        #: The bytes alive after each round.
        self._left: list[int] = []
        self._is_extended = self._is_ended = False

    @property
    def is_growing(self) -> bool:
        return len(self._left) > 1 and self._left[-1] > self._left[-2]

    def start(self) -> None:
        self._recorder.mark(Mark("measuring"))
        if self._beginning is None:
            self._beginning = len(self._recorder.trace.events)

    def extend(self) -> None:
        """The next round will differ from this one, so it must be run, and judged afresh."""
        self._is_extended = True

    def end(self) -> None:
        """This round is the last, whatever it leaves behind."""
        self._is_ended = True

    def is_tidy(self) -> bool:
        """Whether all that the run has left behind counts from the start of a step already."""
        recorder = self._recorder
        return all(
            index < (self._beginning or 0)
            or allocation.use is not None
            or recorder.uses.get(index) in ("weight", "optimizer", "input")
            for index, allocation in recorder.alive().items()
        )

    def settle(self, is_first_enough: bool) -> bool:
        """Note what the round has left behind. Returns whether another is needed."""
        if self._is_extended or self._is_ended:
            self._left, is_first_enough, self._is_extended = [], self._is_ended, False
        is_first = not self._left
        self._recorder.release_dropped()
        if not (is_first and is_first_enough):
            # Garbage in a cycle is no leak, since a real loop's is collected now and then.
            gc.collect(1)
            if not is_first and self._alive_bytes() > self._left[-1]:
                gc.collect()
        self._left.append(self._alive_bytes())
        self._recorder.mark(Mark("settled"))
        if is_first:
            return not is_first_enough
        return self.is_growing and len(self._left) < _MOST_ROUNDS

    def _alive_bytes(self) -> int:
        alive = self._recorder.alive().values()
        return sum(item.nbytes for item in alive if not was_there_before(item))
