"""Sends the calls that guarded threads make of certain functions to the guard instead.

A function is replaced where it is defined, and under every other name that a module has for it:
IPython, for one, takes ``open`` from ``io`` as it starts. Other threads pass straight through. The
real functions are back once the last guarded thread has ended.
"""

import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from nbsize.introspect.patching import Replacement, StandIn
from nbsize.introspect.user_code import is_users_module

#: A module or a class, the name of a function or a property in it, and what to call in its place.
Target = tuple[Any, str, Replacement]

#: The import system calls these directly, and must get the real files. pyarrow's compiled modules
#: take each other's classes from the last two, and accept nothing but a class.
_LEFT_ALONE = frozenset({"posix", "nt", "_io", "_socket", "pyarrow._fs", "pyarrow._csv"})
_ABSENT = object()


def loaded(table: dict[str, Replacement]) -> Iterator[Target]:
    """The targets among names such as ``"queue:Queue.put"``. It imports nothing."""
    for name, replacement in table.items():
        module, _, path = name.partition(":")
        *classes, function = path.split(".")
        owner: Any = sys.modules.get(module)
        for cls in classes:
            owner = getattr(owner, "__dict__", {}).get(cls)
        if isinstance(owner, type) or function in getattr(owner, "__dict__", {}):
            yield owner, function, replacement


class Diversions:
    """``targets`` is asked again at each ``refresh``. ``applies`` picks the threads."""

    _all: ClassVar[list["Diversions"]] = []

    def __init__(
        self, targets: Callable[[], Iterable[Target]], applies: Callable[[], bool]
    ) -> None:
        self._targets, self._applies = targets, applies
        self._all.append(self)
        self._lock = threading.RLock()
        self._holders = 0
        #: By the identity of the original.
        self._stand_ins: dict[int, StandIn] = {}
        #: Each as its owner, its name, what the owner held and the stand-in.
        self._placed: list[tuple[Any, str, Any, Any]] = []
        #: By module, its names for diverted functions. None for the user's, which may gain more.
        self._aliases: dict[str, list[str] | None] = {}
        self._modules_of_interest: list[str] = []

    def _acquire(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self.refresh()

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
            self._take_out()
            self._stand_ins.clear()

    def _take_out(self) -> None:
        with self._lock:
            while self._placed:
                owner, name, held, stand_in = self._placed.pop()
                # Whatever has taken the stand-in's place meanwhile stays.
                if vars(owner).get(name) is stand_in:
                    delattr(owner, name) if held is _ABSENT else setattr(owner, name, held)

    @classmethod
    @contextmanager
    def all_lifted(cls) -> Iterator[None]:
        """Put the real functions back during an import, which may record them, as Dynamo's does."""
        try:
            for diversions in cls._all:
                diversions._take_out()
            yield
        finally:
            for diversions in cls._all:
                diversions.refresh()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        self._acquire()
        try:
            yield
        finally:
            self._release()

    def stand_in_for(self, function: Any) -> Any:
        """The replacement of a diverted function that a variable holds, or else the value."""
        return self._stand_ins.get(id(function), function)

    def refresh(self) -> None:
        with self._lock:
            if not self._holders:
                return
            for owner, name, replacement in self._targets():
                original = getattr(owner, name, None)
                if callable(original) and not self._is_ours(original):
                    self._place(owner, name, self._stand_in(original, replacement))
                elif isinstance(original, property) and not self._is_ours(original.fget):
                    getter: Any = StandIn(original.fget, replacement, self._applies)
                    self._place(owner, name, original.getter(getter))
            self._divert_aliases()

    def _is_ours(self, value: Any) -> bool:
        return type(value) is StandIn and value.applies is self._applies

    def _stand_in(self, original: Any, replacement: Replacement) -> StandIn:
        if id(original) not in self._stand_ins:
            self._stand_ins[id(original)] = StandIn(original, replacement, self._applies)
        return self._stand_ins[id(original)]

    def _place(self, owner: Any, name: str, stand_in: Any) -> None:
        held = vars(owner).get(name, _ABSENT)
        # A module that another thread has imported meanwhile has taken the stand-in itself.
        self._placed.append(
            (owner, name, stand_in.original if held is stand_in else held, stand_in)
        )
        setattr(owner, name, stand_in)

    def _divert_aliases(self) -> None:
        for name in sys.modules.copy().keys() - self._aliases.keys():
            module = sys.modules.get(name)
            self._aliases[name] = []
            if issubclass(type(module), types.ModuleType) and name not in _LEFT_ALONE:
                assert module is not None
                self._aliases[name] = None if is_users_module(module) else self._names_in(module)
            if self._aliases[name] != []:
                self._modules_of_interest.append(name)
        placed = {(id(owner), name) for owner, name, _, _ in self._placed}
        for module_name in self._modules_of_interest:
            if issubclass(type(module := sys.modules.get(module_name)), types.ModuleType):
                for name in self._aliases[module_name] or self._names_in(module):
                    value = _namespace(module).get(name)
                    stand_in = value if self._is_ours(value) else self._stand_ins.get(id(value))
                    if stand_in is not None and (id(module), name) not in placed:
                        self._place(module, name, stand_in)

    def _names_in(self, module: Any) -> list[str]:
        known = self._stand_ins
        return [
            name
            for name, value in list(_namespace(module).items())
            if id(value) in known or self._is_ours(value)
        ]


def _namespace(module: Any) -> dict[str, Any]:
    """A module's variables, read directly, since a lazy module imports whatever it is asked for."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
