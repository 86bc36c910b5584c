"""Keeps a run and the rest of the process from affecting each other.

Wherever it can, a setting is changed for the run's thread alone. Grad mode and the like belong to
a thread anyway, and ``guard/apart.py`` gives the run one of its own.
"""

import gc
import importlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch

from nbsize.guard.apart import forcible
from nbsize.guard.diversions import Diversions, loaded
from nbsize.guard.guarded import guarded, run_guarded, unguarded
from nbsize.guard.random_streams import own_random_streams
from nbsize.guard.settings import restoring_settings
from nbsize.guard.state import current
from nbsize.introspect import function_modes, private_api, torch_internals, uncompiled
from nbsize.introspect.patching import diverted, do_nothing, undiverted
from nbsize.records.trace import Assume

#: Overlapping runs would take each other's diversions for the real functions.
_ONE_AT_A_TIME = threading.RLock()
_RARELY = 10_000
#: Between runs, the youngest generation is collected only after this many new objects.
_MANY_OBJECTS = 500_000
_EAGER = Diversions(lambda: loaded(uncompiled.CALLS), lambda: current.guard is not None)

_Result = TypeVar("_Result")


class _RareCollections(ContextDecorator):
    """Holds the garbage collector back, until the last thread has left.

    A trace and its analysis keep many small objects until they end. Each collection would revisit
    them, and ageing them would bring on a collection of the whole heap.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside = self._runs = 0
        self._usual = gc.get_threshold()

    def __enter__(self) -> None:
        self._count(inside=1)

    def __exit__(self, *error: object) -> None:
        self._count(inside=-1)

    @contextmanager
    def for_a_run(self) -> Iterator[None]:
        """Young garbage is collected as often as usual, so that its tensors are freed on time."""
        self._count(inside=1, runs=1)
        try:
            yield
        finally:
            self._count(inside=-1, runs=-1)

    def _count(self, inside: int, runs: int = 0) -> None:
        with self._lock:
            if not self._inside:
                self._usual = gc.get_threshold()
            self._inside += inside
            self._runs += runs
            young = self._usual[0]
            # A threshold of 0 turns the collector off.
            if young and not self._runs:
                young = max(young, _MANY_OBJECTS)
            gc.set_threshold(*((young, _RARELY, _RARELY) if self._inside else self._usual))


collecting_rarely = _RareCollections()


def run_isolated(
    work: Callable[[], _Result], *, assume: Assume, writable: Sequence[str]
) -> _Result:
    """Run the user's code in a guarded thread, with random streams and settings of its own.

    The arguments are those of ``run_guarded``.
    """

    def in_its_thread() -> _Result:
        with forcible(False), _settings_of_this_thread():
            return work()

    with forcible(False), _settings_of_the_process(), _EAGER.in_force():
        return run_guarded(in_its_thread, assume=assume, writable=writable)


@contextmanager
def isolated_and_guarded(assume: Assume) -> Iterator[None]:
    """What ``run_isolated`` does, as far as a block in the caller's own thread allows.

    Two things need a thread of their own: stopping native code from writing files, and cleaning up
    safely whenever an interrupt lands. To get those too, run the block inside ``run_isolated``.
    """
    with ExitStack() as stack:
        if current.guard is None:
            stack.enter_context(_settings_of_the_process())
            stack.enter_context(_EAGER.in_force())
            stack.enter_context(guarded(assume))
            stack.enter_context(_settings_of_this_thread())
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            stack.enter_context(function_modes.keeping_default_device())
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Isolate a block that may use files and the network, such as building a model by its name."""
    with forcible(False), _settings_of_the_process(), _settings_of_this_thread(), forcible(True):
        yield


@contextmanager
def _settings_of_the_process() -> Iterator[None]:
    """Restore afterwards the settings of torch and Python that all threads share."""
    with ExitStack() as stack:
        stack.enter_context(private_api.reporting_missing_names())
        # A step may call nbsize itself, and its run has the lock already.
        if current.guard is None:
            stack.enter_context(_ONE_AT_A_TIME)
        stack.enter_context(collecting_rarely)
        stack.enter_context(restoring_settings())
        torch.set_anomaly_enabled(False)
        yield


@contextmanager
def _settings_of_this_thread() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(collecting_rarely.for_a_run())
        stack.enter_context(_quiet())
        stack.enter_context(own_random_streams())
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        # Every import of a new module goes through this function, and through no public one.
        stack.enter_context(diverted(vars(importlib)["_bootstrap"], "_find_and_load", _import))
        if hasattr(*torch_internals.FAKES_CUDA):
            stack.enter_context(diverted(*torch_internals.FAKES_CUDA, lambda original: None))
        yield


class _InThread:
    """Takes the place of a warning filter's pattern, and matches any message in one thread."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread


@contextmanager
def _quiet() -> Iterator[None]:
    """Drop this thread's warnings and log records, which are about made-up values."""
    pattern, filters = _InThread(), vars(warnings)["filters"]
    entry = ("ignore", pattern, Warning, None, 0)
    filters.insert(0, entry)
    try:
        with diverted(logging.Logger, "callHandlers", do_nothing):
            yield
    finally:
        # Another thread's `catch_warnings` may have made a copy of the list.
        pattern.thread = None
        with suppress(ValueError):
            filters.remove(entry)


def _import(original: Callable[..., Any], name: str, *args: Any) -> Any:
    """Import for real, since the tensors, files and threads that a module makes must last."""
    if name in sys.modules:
        return original(name, *args)

    def for_real() -> Any:
        with _quiet(), torch_internals.plain_torch():
            return original(name, *args)

    # Half an import would break that module for the rest of the process.
    with forcible(False), undiverted():
        return unguarded(for_real)
