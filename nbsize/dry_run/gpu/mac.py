"""Gives ``torch.mps``, ``torch.backends.mps`` and ``torch.accelerator`` the answers of a Mac."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbsize.dry_run.context import DryRun
from nbsize.dry_run.gpu import queries
from nbsize.dry_run.gpu.machine import Machine
from nbsize.dry_run.gpu.memory import Meter
from nbsize.hardware.allocator import EMPTY_CACHE
from nbsize.introspect.patching import do_nothing
from nbsize.records.units import format_bytes
from nbsize.tracer.cuda.queries import WITHOUT_GPU, constant
from nbsize.tracer.cuda.streams import stream_answers
from nbsize.tracer.mps.queries import mac_answers

_NAMESPACES = """
    torch.mps torch.mps.event torch.backends.mps torch.accelerator torch.accelerator.memory
"""
_IGNORED = """
    synchronize manual_seed seed set_rng_state set_device_index reset_peak_memory_stats
    reset_accumulated_memory_stats
"""
#: Lightning also asks Python which processor this is.
_LIGHTNING = ("lightning.fabric", "lightning_fabric")


def install(run: DryRun, machine: Machine, meter: Meter) -> None:
    hardware, recorder = run.request.hardware, run.capture.recorder
    answers = {
        **mac_answers(hardware, meter.in_use),
        **stream_answers(recorder),
        **dict.fromkeys(_IGNORED.split(), do_nothing),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), meter.peak),
        "reset_peak_memory_stats": meter.reset_peak,
        "memory_stats": meter.stats,
        "get_rng_state": constant(torch.Generator().get_state()),
        "empty_cache": lambda: do_nothing(recorder.op(EMPTY_CACHE)),
        "set_per_process_memory_fraction": functools.partial(_set_share, run),
    }
    for name, otherwise in WITHOUT_GPU.items():
        answers[name] = functools.partial(_if_told, answers[name], otherwise)
    for module in _NAMESPACES.split():
        run.imports.when_imported(module, functools.partial(queries.give, answers))
    for name in ("start", "stop"):
        run.patch(f"torch.mps.profiler:{name}", do_nothing)
    for package in _LIGHTNING:
        run.patch(f"{package}.accelerators.mps:MPSAccelerator.is_available", constant(True))
    queries.install_for_any_gpu(run, machine, answers)


def _if_told(answer: Callable[[], Any], otherwise: Any, *args: Any, **kwargs: Any) -> Any:
    return answer() if queries.is_asked_by_the_job() else otherwise


def _set_share(run: DryRun, fraction: float) -> None:
    """It is a share of the working set, and 0 means no limit."""
    if 0 < fraction < 1 and (total := run.request.hardware.memory_bytes):
        withheld = round((1 - fraction) * total)
        run.assume(
            f"The job limits itself to {fraction:.0%} of the working set with "
            f"set_per_process_memory_fraction. The margin includes the {format_bytes(withheld)} "
            "that it gives up.",
            withheld,
        )
