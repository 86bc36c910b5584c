"""What a job is told when it asks how much of its GPU is in use."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nbsize.dry_run.gpu.spaces import JobSpaces
from nbsize.hardware.allocator import BLOCK_MULTIPLE, EMPTY_CACHE
from nbsize.hardware.device import Hardware
from nbsize.records.trace import Allocation, Free
from nbsize.records.units import format_bytes, round_up
from nbsize.tracer.recorder import Recorder


class Meter:
    """It reads each of the trace's events once, since a job may ask in every step."""

    def __init__(self, recorder: Recorder, spaces: JobSpaces) -> None:
        self._recorder, self._spaces = recorder, spaces
        self._read = self._in_use = self._peak = 0
        self._alive: dict[int, int] = {}

    def in_use(self) -> int:
        self._recorder.record_frees()
        events = self._recorder.trace.events
        for position in range(self._read, len(events)):
            event = events[position]
            if type(event) is Allocation and self._spaces.counts_on_gpu(position):
                self._alive[position] = round_up(event.nbytes, BLOCK_MULTIPLE)
                self._in_use += self._alive[position]
                self._peak = max(self._peak, self._in_use)
            elif type(event) is Free:
                self._in_use -= self._alive.pop(event.allocation, 0)
        self._read = len(events)
        return self._in_use

    def peak(self, device: object = None) -> int:
        self.in_use()
        return self._peak

    def reset_peak(self, device: object = None) -> None:
        self._peak = self.in_use()

    def stats(self, device: object = None) -> dict[str, int]:
        """Any count that is not kept is 0."""
        moments = {"current": self.in_use(), "peak": self.peak()}
        kinds = ("allocated", "active", "requested", "reserved")
        known = {f"{kind}_bytes.all.{key}": n for kind in kinds for key, n in moments.items()}
        return defaultdict(int, known)


def memory_answers(
    hardware: Hardware, recorder: Recorder, meter: Meter
) -> dict[str, Callable[..., Any]]:
    """By their names in ``torch.cuda``. The allocator's cache is taken to be empty."""
    allowed_share = 1.0

    def set_share(fraction: float, device: object = None) -> None:
        nonlocal allowed_share
        allowed_share = fraction
        total = hardware.memory_bytes or 0
        # The limit is the allocator's, and the context comes out of the rest.
        if (withheld := round((1 - fraction) * total) - hardware.context_bytes) > 0:
            recorder.trace.assume(
                f"The job limits itself to {fraction:.0%} of the GPU with "
                "set_per_process_memory_fraction. The margin includes the "
                f"{format_bytes(withheld)} that it gives up.",
                withheld,
            )

    def empty_cache() -> None:
        recorder.op(EMPTY_CACHE)

    peaks = ("max_memory_allocated", "max_memory_reserved", "max_memory_cached")
    resets = ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")
    return {
        **dict.fromkeys(peaks, meter.peak),
        **dict.fromkeys(resets, meter.reset_peak),
        "memory_cached": lambda device=None: meter.in_use(),
        "device_memory_used": lambda device=None: hardware.context_bytes + meter.in_use(),
        "memory_stats": meter.stats,
        "empty_cache": empty_cache,
        "set_per_process_memory_fraction": set_share,
        "get_per_process_memory_fraction": lambda device=None: allowed_share,
    }
