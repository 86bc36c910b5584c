"""The timeline and the allocations of a real run on one GPU."""

import functools
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from nbsize.analysis.classify import Category
from nbsize.analysis.liveness import Integers
from nbsize.analysis.pass_frames import live_cells
from nbsize.records import notes, schema
from nbsize.records.gpu_history import GpuHistory, Request, Site
from nbsize.records.paths import source_texts
from nbsize.records.units import format_bytes

Cells = Mapping[str, Any]

_OUT_OF_MEMORY = "out of memory"
_NO_HISTORY = (
    "The snapshot has no history, so it shows the memory at one moment, which may not be the "
    "peak. Call torch.cuda.memory._record_memory_history() before the run."
)
_INFERRED = (
    "Phases and categories are inferred from call stacks. Memory that outlives backward is counted "
    "as gradients, and memory that outlives optimizer.step() as optimizer state."
)
_WHY_UNKNOWN = {
    "layer": "A snapshot does not record layers.",
    "shape": "A snapshot does not record shapes or dtypes.",
    "op": "Op names come from C++ stack frames, which some stacks in the snapshot lack.",
    "source": "Memory that backward allocated, or that was there before the recording began, has "
    "no source line outside torch.",
    "phase": "Some stacks are missing, or are not those of a layer, backward or an optimizer.",
    "category": "The snapshot does not show what some of the memory was used for.",
    "overhead_bytes": "A snapshot does not show the least memory in which the job could have run.",
}


class RealRun:
    """The frames and notes for a memory snapshot that torch took of a real run.

    In its timeline, step 0 is the start, each allocation has a step, and the last is the snapshot.
    """

    def __init__(self, history: GpuHistory) -> None:
        self.history = history
        requests, end = history.requests, history.steps + 1
        self._step_count = end + 1
        self._sizes = np.array([item.nbytes for item in requests], dtype=np.int64)
        self._first = np.array([item.first_step for item in requests], dtype=np.int64)
        last = [end if item.last_step is None else item.last_step for item in requests]
        self._last = np.array(last, dtype=np.int64)

    @functools.cached_property
    def _categories(self) -> list[Category | None]:
        return _categories_of(self.history)

    @functools.cached_property
    def _live(self) -> dict[str, Integers]:
        columns = [f"{name}_bytes" if name else schema.UNCLASSIFIED for name in self._categories]
        return live_cells(self._sizes, columns, self._first, self._last, self._step_count)

    @property
    def peak_bytes(self) -> int:
        return int(self._live["live_bytes"].max())

    def timeline(self) -> pd.DataFrame:
        sites = [Site(op="start", phase="start")] * self._step_count
        for request in self.history.requests:
            if request.first_step:
                sites[request.first_step] = request.site
        for refusal in self.history.refusals:
            sites[refusal.step] = refusal.site._replace(op=_OUT_OF_MEMORY)
        sites[-1] = Site(op="end", phase="end")
        cells = {"step": np.arange(len(sites)), **self._live}
        names = ["step", "phase", "layer", "op", "source", *self._live, "overhead_bytes"]
        return schema.build_frame(self._with_sites(cells, sites, names), schema.TIMELINE_COLUMNS)

    def allocations(self) -> pd.DataFrame:
        """What is alive at the peak, largest first."""
        step = self._live["live_bytes"].argmax()
        alive = np.flatnonzero((self._first <= step) & (step <= self._last))
        order = alive[np.argsort(-self._sizes[alive], kind="stable")].tolist()
        cells = {"bytes": self._sizes[order], "category": [self._categories[i] for i in order]}
        sites, columns = [self.history.requests[i].site for i in order], schema.ALLOCATION_COLUMNS
        return schema.build_frame(self._with_sites(cells, sites, columns), columns)

    def facts(self) -> dict[str, notes.Scalar]:
        facts: dict[str, notes.Scalar] = {}
        if self.history.ran_out:
            last = self.history.refusals[-1]
            facts |= {"oom_step": last.step, "oom_bytes": last.nbytes}
        return facts

    def remarks(self) -> list[str]:
        history = self.history
        found = [self._last_refusal()] if history.refusals else []
        # Less would mean that the snapshot's segments are missing.
        if history.most_reserved_bytes >= self.peak_bytes:
            found.append(
                "These are the bytes that tensors asked for. The allocator reserved "
                f"{format_bytes(history.most_reserved_bytes)} at most, plus the CUDA context."
            )
        if not history.has_events:
            found.append(_NO_HISTORY)
        elif older := int(self._live["live_bytes"][0]):
            found.append(
                f"The history starts with {format_bytes(older)} allocated already. An earlier peak "
                "would not show."
            )
        if history.mismatches:
            found.append(
                f"The history has gaps, so the figures may be wrong: {history.mismatches:,} of its "
                "entries do not follow from those before them."
            )
        return [*found, _INFERRED] if any(self._categories) else found

    def reasons(self, frame: pd.DataFrame) -> dict[str, str]:
        """For the ``<NA>`` in one of its frames."""
        unknown = {name for name in _WHY_UNKNOWN if name in frame and frame[name].isna().any()}
        if schema.UNCLASSIFIED in frame:
            unknown.add("category")
        return {name: text for name, text in _WHY_UNKNOWN.items() if name in unknown}

    def _last_refusal(self) -> str:
        *earlier, refusal = self.history.refusals
        (source,) = self._sources([refusal.site])
        request = format_bytes(refusal.nbytes) + (f" at {source}" if source else "")
        live = int(self._live["live_bytes"][refusal.step])
        amounts = f"{format_bytes(live)} was alive"
        if refusal.reserved_bytes >= live:
            amounts += f", of {format_bytes(refusal.reserved_bytes)} reserved"
        if refusal.free_bytes is not None:
            amounts += f", and the GPU had {format_bytes(refusal.free_bytes)} free"
        times = f" That was the last of {len(earlier) + 1:,} such failures." if earlier else ""
        event = f"The run was out of memory at step {refusal.step}, asking for {request}."
        if refusal.was_survived:
            event = (
                f"A request for {request} failed at step {refusal.step}. Later requests were met, "
                "as when a convolution catches the error and takes a smaller workspace."
            )
        return f"{event} {amounts}.{times} A failed request is not counted in these figures."

    def _sources(self, sites: list[Site]) -> list[str | None]:
        return source_texts([site.source for site in sites], self.history.script_folders)

    def _with_sites(self, cells: Cells, sites: list[Site], names: Iterable[str]) -> Cells:
        """The columns in ``names``. Those that neither argument gives are unknown."""
        of_sites = {"op": [site.op for site in sites], "phase": [site.phase for site in sites]}
        known = {**cells, **of_sites, "source": self._sources(sites)}
        return {name: known.get(name, [None] * len(sites)) for name in names}


def _categories_of(history: GpuHistory) -> list[Category | None]:
    """The category of each allocation, or None where the snapshot does not tell.

    A stack shows an activation or a weight. Under backward or an optimizer, the moment of the free
    decides: gradients outlive their backward, and state outlives its optimizer's step.
    """
    found: dict[int, Category | None] = {}
    in_a_phase = [item for item in history.requests if item.first_step and item.site.phase]
    runs = [list(run) for _, run in groupby(in_a_phase, key=lambda item: item.site.phase)]
    refused = {(item.step, item.site.phase) for item in history.refusals}
    for number, run in enumerate(runs, start=1):
        phase, end = run[0].site.phase, run[-1].first_step
        if phase not in ("backward", "optimizer"):
            continue
        next_start = runs[number][0].first_step if number < len(runs) else history.steps + 1
        # What is alive when a phase runs out of memory would not all have been kept.
        is_cut_short = any((step, phase) in refused for step in range(end, next_start))
        for request in run:
            found[request.first_step] = _by_its_end(request, end, next_start, is_cut_short)
    return [
        None if item.site.category == "untold" else item.site.category or found.get(item.first_step)
        for item in history.requests
    ]


def _by_its_end(request: Request, end: int, next_start: int, is_cut_short: bool) -> Category | None:
    """``end`` is the last step of its phase, and ``next_start`` the first of the next."""
    last = request.last_step
    if last is not None and last < end:
        return "temporary"
    if is_cut_short:
        return None
    is_kept = last is None or last >= next_start
    if request.site.phase == "optimizer":
        return "optimizer" if is_kept else "temporary"
    if is_kept:
        return "grad"
    # An optimizer that allocates nothing leaves no step between backward and `zero_grad`.
    if request.is_freed_by_backward is None:
        return None
    return "temporary" if request.is_freed_by_backward else "grad"
