"""The peak that a real allocator reaches.

A meter counts what is allocated inside ``counting()``, and its peak is the highest after ``start``.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from nbsize.introspect import torch_internals

_MARK = "nbsize.measured"


class CpuMeter:
    allocated = 0
    reserved: int | None = None

    @contextmanager
    def counting(self) -> Iterator[None]:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield
        live = 0
        started = False
        for name, nbytes in torch_internals.profiled_events(profiler):
            started = started or name == _MARK
            if name == "[memory]":
                live += nbytes
            if started:
                self.allocated = max(self.allocated, live)

    def start(self) -> None:
        with record_function(_MARK):
            pass


class CudaMeter:
    allocated = 0
    reserved: int | None = None

    @contextmanager
    def counting(self) -> Iterator[None]:
        gc.collect()
        # Otherwise workspaces from earlier work would hide in the baseline.
        torch_internals.free_cublas_workspaces()
        torch.cuda.empty_cache()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        yield
        torch.cuda.synchronize()
        self.allocated = torch.cuda.max_memory_allocated() - allocated
        self.reserved = torch.cuda.max_memory_reserved() - reserved

    def start(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
