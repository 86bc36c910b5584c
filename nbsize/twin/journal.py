"""Undoes what a run writes to the things that a twin shares with the original.

A twin has the same classes as the model. So their methods reach the user's real globals, class
attributes and caches, directly or through helpers, and whatever those hold. The journal follows all
such references through the user's own code, notes what it finds, and puts that back afterwards.
"""

import functools
import gc
import random
import sys
import threading
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from nbsize.introspect.patching import diverted
from nbsize.introspect.stack import LRU_CACHE, is_inside
from nbsize.introspect.tensors import SCALAR_TYPES, tensors_in
from nbsize.introspect.user_code import globals_used, is_empty, is_users, names_used, variables_of
from nbsize.output.progress import Progress
from nbsize.tracer.phantom import records_in
from nbsize.twin.resources import describe, progress_of

_ABSENT = object()
_CODE = (types.ModuleType, types.FunctionType, type)
_PLAIN_HOLDERS = (nn.Module, torch.optim.Optimizer, types.SimpleNamespace, UserDict, UserList)
#: The items of a longer container are data, such as a data set's samples, and are not followed.
_MOST_ITEMS_FOLLOWED = 10_000
_LARGEST_SAVED_ARRAY = 16 * 2**20


class Journal:
    def __init__(self, report: Callable[[str], None]) -> None:
        """``report`` is told the name of each thing that has changed and cannot be put back."""
        self._report = report
        #: Caches that entries were taken out of. They still hold those, until they make room.
        self.pruned_caches: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._undoings: list[Callable[[], None]] = []
        self._has_helper_threads = False

    @contextmanager
    def undoing(self) -> Iterator[None]:
        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            # The progress bar has a thread too, which writes to nothing of the user's.
            if not is_inside(Progress.update, sys._getframe()):
                self._has_helper_threads = True
            original(thread)

        try:
            with diverted(threading.Thread, "start", start):
                yield
        finally:
            while self._undoings:
                self._undoings.pop()()
            self._seen.clear()

    def watch(self, root: Any) -> None:
        """Note the state of ``root`` and of all that it leads to."""
        pending = [("", root)]
        while pending:
            name, value = pending.pop()
            if type(value) not in SCALAR_TYPES and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._note(name, value)

    def _note(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what ``value`` leads to, by name."""
        kind = type(value)
        if issubclass(kind, type):
            return self._note_class(value)
        if kind is types.FunctionType:
            return self._note_function(value) if is_users(value) else []
        if kind is LRU_CACHE:
            self._note_cache(name, value)
            return [(name, value.__wrapped__)]
        if issubclass(kind, nn.Parameter):
            self._note_gradient(value)
        if issubclass(kind, dict | list | set | deque):
            self._note_container(name, value)
        elif not self._note_generator(value) and not self._note_array(value):
            self._note_resource(name, value)
        return [(name, member) for member in _members(value)]

    def _note_class(self, cls: type) -> list[tuple[str, Any]]:
        if not is_users(cls):
            return []
        before = dict(vars(cls))

        def undo() -> None:
            for name in {*before, *vars(cls)}:
                if name.startswith("__"):
                    continue
                now, old = vars(cls).get(name, _ABSENT), before.get(name, _ABSENT)
                if self._should_undo(f"{cls.__name__}.{name}", now, old):
                    if old is _ABSENT:
                        delattr(cls, name)
                    else:
                        setattr(cls, name, old)

        self._undoings.append(undo)
        # A constructor names much that a forward never touches, such as the data.
        members = [item for item in before.items() if item[0] != "__init__"]
        return [*members, *(("", base) for base in cls.__bases__)]

    def _note_function(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        code = function.__code__
        for name in globals_used(code):
            self._note_binding(function.__globals__, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._note_cell(name, cell)
        found = [*variables_of(function), (function.__name__, vars(function))]
        for _, module in list(found):
            if isinstance(module, types.ModuleType) and is_users(module):
                for name in names_used(code) & vars(module).keys():
                    self._note_binding(vars(module), name)
                    found.append((name, vars(module)[name]))
        return found

    def _note_binding(self, namespace: dict[str, Any], name: str) -> None:
        old = namespace.get(name, _ABSENT)

        def undo() -> None:
            if self._should_undo(name, namespace.get(name, _ABSENT), old):
                if old is _ABSENT:
                    del namespace[name]
                else:
                    namespace[name] = old

        self._undoings.append(undo)

    def _note_cell(self, name: str, cell: types.CellType) -> None:
        if is_empty(cell):
            return
        old = cell.cell_contents

        def undo() -> None:
            if not is_empty(cell) and self._should_undo(name, cell.cell_contents, old):
                cell.cell_contents = old

        self._undoings.append(undo)

    def _note_container(self, name: str, container: Any) -> None:
        old = _items(container)

        def undo() -> None:
            now = _items(container)
            is_same = len(now) == len(old) and all(a is b for a, b in zip(now, old, strict=True))
            if is_same or not self._should_undo(name, now, old):
                return
            container.clear()
            if isinstance(container, dict):
                for key, item in zip(old[::2], old[1::2], strict=True):
                    container[key] = item
            elif isinstance(container, set):
                container.update(old)
            else:
                container.extend(old)

        self._undoings.append(undo)

    def _note_cache(self, name: str, cache: Any) -> None:
        """What was cached before stays, since a random table could not be made again."""
        before, table = cache.cache_info(), _table_of(cache)
        keys = set(table or ())

        def undo() -> None:
            if cache.cache_info().misses == before.misses:
                return
            if not before.currsize or table is None:
                cache.cache_clear()
            else:
                for key in table.keys() - keys:
                    del table[key]
                self.pruned_caches.append(cache)
            if cache.cache_info().currsize < before.currsize:
                self._report(f"the cache of {name}")

        self._undoings.append(undo)

    def _note_gradient(self, parameter: torch.Tensor) -> None:
        old = parameter.grad

        def undo() -> None:
            if parameter.grad is not old:
                parameter.grad = old

        self._undoings.append(undo)

    def _note_generator(self, value: Any) -> bool:
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undoings.append(functools.partial(setattr, bits, "state", bits.state))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            generator: Any = value
            self._undoings.append(functools.partial(generator.set_state, generator.get_state()))
        elif type(value) is random.Random:
            self._undoings.append(functools.partial(value.setstate, value.getstate()))
        else:
            return False
        return True

    def _note_array(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray):
            return False
        if value.flags.writeable and value.nbytes <= _LARGEST_SAVED_ARRAY:
            self._undoings.append(functools.partial(np.copyto, value, value.copy()))
        return True

    def _note_resource(self, name: str, value: Any) -> None:
        before = progress_of(value)

        def check() -> None:
            if progress_of(value) != before:
                self._report(f"{name} ({describe(value)})" if name else describe(value))

        if before is not None:
            self._undoings.append(check)

    def _should_undo(self, name: str, now: Any, old: Any) -> bool:
        # A name that has been bound to code for the first time is an import that was put off.
        if now is old or (old is _ABSENT and isinstance(now, _CODE)):
            return False
        if not self._has_helper_threads or any(map(records_in, tensors_in(now))):
            return True
        # The write may be that of a thread which is still at work, and would then be lost.
        self._report(name)
        return False


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in list(container.items()) for part in item]
    return list(container)


def _members(value: Any) -> list[Any]:
    kind = type(value)
    found: list[Any] = []
    if issubclass(kind, dict | list | tuple | set | deque):
        found = _items(value) if len(value) <= _MOST_ITEMS_FOLLOWED else []
    elif issubclass(kind, types.MethodType):
        return [value.__func__, value.__self__]
    elif issubclass(kind, types.BuiltinMethodType):
        return [value.__self__]
    elif issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    elif issubclass(kind, property):
        return [value.fget, value.fset]
    elif issubclass(kind, functools.partial):
        return [value.func, value.args, value.keywords]
    elif issubclass(kind, functools.cached_property):
        return [value.func]
    if issubclass(kind, _PLAIN_HOLDERS) or is_users(kind):
        found += [kind, getattr(value, "__dict__", None)]
    return found


def _table_of(cache: Any) -> dict[Any, Any] | None:
    """The dict inside an ``lru_cache``, which has no other way to forget one entry."""
    size = cache.cache_info().currsize
    tables = [
        item
        for item in gc.get_referents(cache)
        if type(item) is dict and item is not vars(cache) and len(item) == size
    ]
    return tables[-1] if tables else None
