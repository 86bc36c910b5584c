"""A deep copy that swaps tensors out and copes with what ``copy.deepcopy`` refuses.

It also follows closures, bound methods, globals and classes, because hooks and patched forwards
reach the original model, and the user's lists, that way.
"""

import array
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import Dataset

from nbsize.guard.guarded import DIVERSIONS
from nbsize.guard.random_streams import GENERATORS, copy_generator
from nbsize.introspect import torch_internals
from nbsize.introspect.stack import LRU_CACHE
from nbsize.introspect.tensors import SCALAR_TYPES, container_items
from nbsize.introspect.user_code import is_empty
from nbsize.twin import resources
from nbsize.twin.copy_policy import (
    copy_array,
    is_shared,
    is_standard,
    without_finaliser,
)
from nbsize.twin.own_classes import OwnClasses
from nbsize.twin.own_globals import OwnGlobals, Survivors

_WEAK_TYPES = (weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes)
_TABLES = frozenset({OrderedDict, dict, set})
_NOT_PLAIN_MODULES = (torch.jit.ScriptModule, dict, list, set, tuple)

_BOUND_NATIVELY = (types.BuiltinMethodType, types.MethodWrapperType)
_STATEFUL = (list, dict, set, deque, Iterator, *GENERATORS)
#: Outside the model, the items of a longer container are samples, and are not copied.
_MOST_ITEMS = 10_000

#: What is being copied: the model or its step, something that the running code has named, or a
#: data set, whose tensors are only read and may be huge.
_Kind = Literal["model", "variable", "data"]
_Copy = TypeVar("_Copy")


class Copier:
    """Copies made by one copier share what their originals share."""

    def __init__(self, device: torch.device) -> None:
        #: Stands in for every device that an object remembers.
        self._device = device
        self._makers: dict[type, Callable[[Any], Any]] = {}
        #: By id, with the original, which must stay alive for its id to stay its own.
        self._copies: dict[int, tuple[Any, Any]] = {}
        #: Attributes are filled in from a queue, so that long chains of objects do not recurse.
        self._unfilled: deque[tuple[Any, Any, _Kind]] = deque()
        #: Copies that may be reachable only weakly, which would otherwise vanish.
        self._weak_targets: list[Any] = []
        self._aliases: dict[int, Any] = {}
        self._depth = 0
        self._classes: set[type] = set()
        self._kind: _Kind = "model"
        self._survivors = Survivors()
        self._is_closed = False
        self._files = ExitStack()
        self._globals = OwnGlobals(self)
        self.classes = OwnClasses(self)
        #: Whether the twin's code is running, and has asked for what is being copied.
        self.is_late = False

    def __call__(self, value: Any) -> Any:
        self._depth += 1
        try:
            result = self._copy(value)
            while self._unfilled and self._depth == 1:
                original, copy, self._kind = self._unfilled.popleft()
                self._fill(original, copy)
            return result
        finally:
            self._depth -= 1
            self._kind = self._kind if self._depth else "model"

    @contextmanager
    def for_running(self) -> Iterator[None]:
        """The copies that are made in this block may be run in it, and reach nothing real."""
        try:
            with self._files, self.classes.in_force():
                yield
        finally:
            self.close()

    def late(self, value: Any) -> Any:
        """Copy something that the twin's code names, at the moment when it first does."""
        if self._depth or self._is_closed:
            return value if self._is_closed else self(value)
        self.is_late, self._kind = True, "variable"
        try:
            return self(value)
        finally:
            self.is_late = False
            if self._survivors.are_in_use:
                self.forget()

    def replace(self, cls: type, make: Callable[[Any], Any]) -> None:
        """From now on ``make`` copies instances of ``cls``. Tensors must be given one."""
        self._makers[cls] = make

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def treat_as(self, value: Any, same: Any) -> None:
        """From now on, copying ``value`` gives the copy of ``same``."""
        self._aliases[id(value)] = same

    def exchange(self, successors: Mapping[int, Any]) -> None:
        """Put each of these in the place of the copy whose identity it is filed under."""
        for key, (copy, original) in self._copies.items():
            if id(copy) in successors:
                self._copies[key] = successors[id(copy)], original

    def copies_of(self, cls: type[_Copy]) -> list[_Copy]:
        found = (copy for copy, _ in self._copies.values() if issubclass(type(copy), cls))
        return list({id(copy): copy for copy in found}.values())

    @property
    def builtins(self) -> dict[str, Any]:
        """The builtins that the twin's copies of the user's functions see."""
        return self._globals.builtins

    def late_copies(self) -> list[Any]:
        """The twin's namespaces, and its copies of the members of classes."""
        return [*self._globals.namespaces(), *self.classes.copies()]

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each original that is not shared, with its copy."""
        return [(value, copy) for copy, value in self._copies.values() if copy is not value]

    def copy_anew(self, value: Any) -> Any:
        """Copy even those of its tensors and containers that have been copied before."""
        pending, seen = [value], set()
        while pending:
            if id(item := pending.pop()) not in seen:
                seen.add(id(item))
                if isinstance(item, torch.Tensor | list | tuple | Mapping):
                    self._copies.pop(id(item), None)
                pending += [member for _, member in container_items(item)]
        return self(value)

    def forget(self) -> None:
        """Leave the twin as the only holder of its copies, so that it can free them."""
        self._survivors.add(self._copies.values())
        self._copies.clear()

    def close(self) -> None:
        self._is_closed = True
        self._survivors = Survivors()
        self._globals.close()
        for table in (self._copies, self._makers, self._aliases, self._weak_targets):
            table.clear()
        self._unfilled.clear()

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALAR_TYPES:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][0]
        if self._survivors.are_in_use and (known := self._survivors.get(value)) is not None:
            return known
        if kind not in self._classes:
            self._classes.add(kind)
            self.classes.meet(kind)
            copy = self._copy(value)
            if not self.is_late:
                self.classes.fetch_training_parts(kind)
            return copy
        return self.remember(value, self._makers.get(kind, self._create)(value))

    def remember(self, value: Any, copy: Any) -> Any:
        """Before its parts are copied, for those that lead back to it."""
        return self._copies.setdefault(id(value), (copy, value))[0]

    def _create(self, value: Any) -> Any:
        if id(value) in self._aliases:
            return self._copy(self._aliases[id(value)])
        kind = type(value)
        if issubclass(kind, nn.Module) and not issubclass(kind, _NOT_PLAIN_MODULES):
            # By far the commonest object, so it is spared the questions below.
            return self.later(value, object.__new__(without_finaliser(kind)), "model")
        if kind is dict:
            return self._container(value)
        if kind in _WEAK_TYPES:
            return self._weak(value)
        if isinstance(value, torch.Tensor):
            if self._kind == "data" and not value.requires_grad:
                return value
            copy = self._makers[torch.Tensor](value)
            return value if copy is value else self.later(value, copy)
        if isinstance(value, torch.jit.ScriptModule):
            return torch_internals.copy_script_module(value, self)
        if isinstance(value, dict | list | set | deque):
            return self._container(value)
        if isinstance(value, tuple):
            return self._tuple(value)
        if (diverted := DIVERSIONS.stand_in_for(value)) is not value:
            return diverted
        if isinstance(value, types.FunctionType):
            return self._globals.function(value)
        if kind is LRU_CACHE:
            return self._globals.cache(value)
        if issubclass(kind, types.ModuleType):
            return self._globals.module(value)
        if issubclass(kind, type):
            self.classes.meet(value)
            return value
        if isinstance(value, types.MethodType):
            if issubclass(type(value.__self__), GENERATORS):
                # The copy's class has its own version of the method.
                return self._native_method(value)
            return types.MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if isinstance(value, _BOUND_NATIVELY):
            return self._native_method(value)
        if type(value) is functools.partial:
            func, args, keywords = map(self._copy, (value.func, value.args, value.keywords))
            return self.later(value, functools.partial(func, *args, **keywords))
        return self._object(value)

    def _native_method(self, method: Any) -> Any:
        """Such as ``log.write`` or ``batches.__next__``."""
        owner = method.__self__
        has_state = issubclass(type(owner), _STATEFUL) or hasattr(type(owner), "write")
        if not has_state:
            return method
        return getattr(self._copy(owner), method.__name__)

    def _weak(self, reference: Any) -> Any:
        is_proxy = type(reference) in weakref.ProxyTypes
        try:
            target = reference.__dir__.__self__ if is_proxy else reference()
        except ReferenceError:
            return reference
        copy = self._copy(target)
        if copy is target:
            return reference
        self._weak_targets.append(copy)
        return weakref.proxy(copy) if is_proxy else type(reference)(copy)

    def _object(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return self._device
        if isinstance(value, GENERATORS):
            return copy_generator(value)
        if self._kind == "data" and isinstance(value, np.ndarray | pd.DataFrame | pd.Series):
            return value
        if isinstance(value, bytearray | array.array):
            return value[:]
        if isinstance(value, np.ndarray):
            return copy_array(value)
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.copy()
        is_run = self.classes.is_in_force
        if not isinstance(value, nn.Module):
            if (
                is_run
                and (stand_in := resources.stand_in(value, self._variable, self._files)) is not None
            ):
                return stand_in
            if is_shared(value) or (isinstance(value, Dataset) and not is_run):
                return value
        if isinstance(value, nn.Module) or not is_standard(value):
            # It raises for an extension type, whose state is out of reach.
            with suppress(TypeError):
                base = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
                copy = base.__new__(without_finaliser(type(value)))
                return self.later(value, copy, "data" if isinstance(value, Dataset) else None)
        return resources.native_stand_in(value, self._variable) if is_run else value

    def _variable(self, value: Any) -> Any:
        before, self._kind = self._kind, "data" if self._kind == "data" else "variable"
        try:
            return self._copy(value)
        finally:
            self._kind = before

    def _container(self, value: Any) -> Any:
        if type(value) in (dict, list, set) and self._kind != "model" and len(value) > _MOST_ITEMS:
            return value.copy()
        if type(value) is dict:
            plain = self.remember(value, {})
            plain.update([(self._key(key), self._copy(item)) for key, item in list(value.items())])
            return plain
        # Through the base class, since subclasses constrain or track what is put in them.
        base: Any = next(
            cls for cls in (OrderedDict, defaultdict, dict, list, set, deque)
            if isinstance(value, cls)
        )  # fmt: skip
        copy = self.remember(value, base.__new__(type(value)))
        if isinstance(value, dict):
            if isinstance(value, defaultdict):
                copy.default_factory = value.default_factory
            for key, item in list(base.items(value)):
                base.__setitem__(copy, self._key(key), self._copy(item))
        elif base is deque:
            deque.__init__(copy, map(self._copy, value), value.maxlen)
        elif base is set:
            set.update(copy, map(self._key, value))
        else:
            list.extend(copy, map(self._copy, list.__iter__(value)))
        return copy if type(value) is base else self.later(value, copy)

    def _key(self, key: Any) -> Any:
        if type(key) is str:
            return key
        # Other keys may hash by attributes that a copy does not have yet.
        return self._copy(key) if isinstance(key, torch.Tensor | nn.Module) else key

    def _tuple(self, value: tuple[Any, ...]) -> Any:
        items = [self._copy(item) for item in value]
        if isinstance(value, nn.utils.rnn.PackedSequence):
            # Kernels read the batch sizes directly, and they stay on the host.
            items[1] = value.batch_sizes
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if hasattr(type(value), "n_fields"):
            return type(value)(items)
        return self.later(value, tuple.__new__(type(value), items))

    def cell(self, cell: types.CellType) -> Any:
        if (known := self._survivors.get(cell)) is not None:
            return known
        if id(cell) not in self._copies:
            self.later(cell, self.remember(cell, types.CellType()))
        return self._copies[id(cell)][0]

    def later(self, original: Any, copy: Any, kind: _Kind | None = None) -> Any:
        """Returns ``copy``, which will be given copies of the attributes of ``original``."""
        self._unfilled.append((original, copy, kind or self._kind))
        return copy

    def _fill(self, original: Any, copy: Any) -> None:
        if isinstance(original, types.CellType):
            if not is_empty(original):
                copy.cell_contents = self._copy(original.cell_contents)
            return
        if isinstance(original, torch.Tensor):
            torch_internals.copy_hooks(original, copy, self._copy)
        state = _attribute(original, "__dict__")
        if state:
            own = object.__getattribute__(copy, "__dict__")
            for key, item in list(state.items()):
                if key in own:
                    continue
                kind = type(item)
                if kind in SCALAR_TYPES:
                    own[key] = item
                elif kind in _TABLES and not item and key in torch_internals.MODULE_MACHINERY:
                    # A module is mostly empty hook tables.
                    own[key] = kind()
                else:
                    own[key] = self._copy(item)
        for slot in _slots(original.__class__):
            if (item := _attribute(original, slot, self)) is not self:
                object.__setattr__(copy, slot, self._copy(item))


def sharing_tensors() -> Copier:
    """A copier that makes new containers and objects around the same tensors."""
    copier = Copier(torch.device("cpu"))
    for cls in (torch.Tensor, torch.device):
        copier.replace(cls, lambda same: same)
    return copier


def copy_sharing_tensors(value: Any) -> Any:
    with closing(sharing_tensors()) as copier:
        return copier(value)


def _attribute(value: Any, name: str, default: Any = None) -> Any:
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return default


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
