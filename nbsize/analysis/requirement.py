"""What a device must have free to run a pass: on a GPU, more than the peak of its tensors."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from nbsize.analysis.classify import Footprint
from nbsize.analysis.liveness import Schedule
from nbsize.analysis.margin import ERROR_BY_FAMILY, Doubts, Error
from nbsize.analysis.verdict import JobPeak, Need, host_doubt, judge
from nbsize.hardware.allocator import Request
from nbsize.hardware.capacity import Replays
from nbsize.hardware.device import Hardware
from nbsize.hardware.metal_heaps import HeapReplays
from nbsize.records.paths import with_short_paths
from nbsize.records.trace import OpRecord, PassName

_CUBLAS_OPS = frozenset(
    f"aten::{name}"
    for name in (
        *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "bmm.out", "_addmm_activation"),
        *("_grouped_mm", "_scaled_mm", "_int_mm", "mm.out", "addmm.out", "baddbmm.out"),
    )
)


def cublas_workspaces(ops: Iterable[OpRecord], hardware: Hardware) -> tuple[int, ...]:
    """Backward runs in a thread of its own, and so has its own workspace."""
    threads = {op.phase == "backward" for op in ops if op.name in _CUBLAS_OPS}
    return (hardware.cublas_workspace_bytes,) * len(threads) if hardware.is_cuda else ()


@dataclass(frozen=True)
class Demand:
    """The allocations and frees of one pass, ready to be replayed in the device's allocator.

    The replay finds the least memory in which the pass can run. ``need()`` adds the CUDA context
    and the safety margin to that. A ``Demand`` holds only arrays and numbers, so the search for a
    batch size can extrapolate one.
    """

    name: PassName
    hardware: Hardware
    #: The round with the highest peak, and all that the allocator has seen up to the last one.
    schedule: Schedule
    history: Schedule
    #: How many of the first requests load the weights, which is done before anything runs.
    weight_count: int
    workspaces: tuple[int, ...]
    #: A lone training step is replayed twice, since the second meets what the first left cached.
    steps: int
    phase: str
    error: Error
    doubts: Doubts
    host_bytes: int
    #: The bytes that leak in each step.
    growth: int
    #: Only for a job. They are explained in ``Need``.
    stage: str | None = None
    peak: JobPeak | None = None
    failure: str = ""

    @classmethod
    def of(
        cls,
        name: PassName,
        footprint: Footprint,
        hardware: Hardware,
        assumptions: Mapping[str, float],
        growth: int,
    ) -> "Demand":
        weights = takewhile(lambda item: item.use == "weight", footprint.lifetimes)
        steps = 2 if name == "train" and footprint.history is None else 1
        return cls(
            name,
            hardware,
            footprint.schedule,
            footprint.history or footprint.schedule,
            len(list(weights)),
            cublas_workspaces(footprint.ops, hardware),
            steps,
            footprint.peak_phase,
            ERROR_BY_FAMILY[hardware.family.name](footprint, hardware),
            Doubts.of(assumptions, footprint),
            sum(item.nbytes for item in footprint.at_host_peak),
            growth,
        )

    def overhead(self) -> dict[str, int]:
        """What a GPU takes beyond tensors and its context, by the word in the column's name."""
        least = self._least_capacity
        return {
            "workspace": sum(self.workspaces),
            "slack": least - self.allocated(),
            "cached": self._replays.unhurried - least if self._replays else 0,
        }

    def need(self, deciding: int | None = None) -> Need:
        """Given a budget as ``deciding``, the replays stop once it is clear whether the pass fits.

        The verdict for that budget is then right, but the figures may be rough.
        """
        allocated = self.allocated()
        if deciding is None or self._replays is None:
            return self._need_in(self._least_capacity)

        def is_enough(capacity: int) -> bool:
            return judge(self._need_in(capacity), deciding).fits

        if not is_enough(allocated):
            return self._need_in(allocated)
        return self._need_in(self._replays.least_capacity(is_enough))

    def without_unbounded_doubts(self) -> "Demand":
        """The same, if nothing leaked and the assumptions without a limit added nothing."""
        if not self.doubts.unbounded and not self.growth:
            return self
        return replace(self, doubts=replace(self.doubts, unbounded=()), growth=0)

    def _need_in(self, capacity: int) -> Need:
        """The context is left out of the margin, since its allowance errs high already."""
        estimated = capacity + self.hardware.nccl_bytes
        margin = self.error.of(estimated) + self.doubts.could_add
        is_bounded, doubts, premises = self._in_words
        return Need(
            estimated + self.hardware.context_bytes,
            margin if is_bounded and not self.failure else None,
            doubts,
            self.growth,
            self.phase,
            self.hardware,
            premises,
            stage=self.stage,
            peak=self.peak,
            failure=self.failure,
        )

    @functools.cached_property
    def _in_words(self) -> tuple[bool, str, tuple[str, ...]]:
        """Whether the margin has a limit, its reasons, and the assumptions about the job."""
        on_host = host_doubt(self.host_bytes, self.hardware)
        unbounded = " ".join([*self.doubts.unbounded, on_host]).strip()
        doubts = unbounded or " ".join([*self.doubts.bounded, self.error.describe()])
        doubts, *premises = (
            " ".join(with_short_paths(text).split()) for text in (doubts, *self.doubts.premises)
        )
        return not unbounded, doubts, tuple(premises)

    @functools.cached_property
    def _least_capacity(self) -> int:
        return self._replays.least_capacity() if self._replays else self.allocated()

    @functools.cached_property
    def _replays(self) -> Replays | HeapReplays | None:
        """None on a device without a caching allocator."""
        if (allocator := self.hardware.family.allocator) is None:
            return None
        streams = {index: s for index, s in enumerate(self.history.streams.tolist()) if s}
        return allocator(self._requests(), self.hardware.allocator, self.allocated(), streams)

    def allocated(self) -> int:
        return self.schedule.peak_bytes() + sum(self.workspaces)

    def _requests(self) -> list[Request]:
        step, later_step = self.history.requests()
        workspaces = [(f"workspace {n}", size) for n, size in enumerate(self.workspaces)]
        first_step = [*step[: self.weight_count], *workspaces, *step[self.weight_count :]]
        return first_step + later_step * (self.steps - 1)
