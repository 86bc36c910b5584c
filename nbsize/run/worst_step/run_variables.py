"""The variables of a running twin and its step: attributes, items, closures and globals."""

import functools
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.stack import OUR_FOLDER
from nbsize.introspect.user_code import is_empty
from nbsize.steps.workload import Backend, Run
from nbsize.twin.copy_policy import is_shared, is_standard
from nbsize.twin.resources import Counting

#: The items of a longer container are data, and are not looked at.
_MOST_ITEMS = 10_000
_CONTAINERS = frozenset({list, deque, dict, OrderedDict})
_WITHOUT_STATE = frozenset({type(None), bool, float, complex, str, bytes, torch.dtype})
#: These optimizers allocate alike in every step, so their thousands of variables are left out.
_STEADY_OPTIMIZERS = ("torch.optim.", "bitsandbytes.", "torchao.")
#: Where the objects of nbsize's are defined that hold the user's step and optimizers.
_OUR_STATE = ("nbsize.steps.", "nbsize.run.", "nbsize.libraries.lightning.")


class Variable(NamedTuple):
    #: The keys that lead to it, which are the same in every run of a workload.
    path: Hashable
    #: A dict, a list or a cell.
    holder: Any
    key: Any

    def get(self) -> Any:
        """The variable's value, or None if the variable no longer exists."""
        if type(self.holder) is types.CellType:
            return None if is_empty(self.holder) else self.holder.cell_contents
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key)
        return self.holder[self.key] if self.key < len(self.holder) else None

    def set(self, value: Any) -> None:
        if type(self.holder) is types.CellType:
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            # A subclass may be frozen, or track what is put in it.
            dict.__setitem__(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


def variables_in(run: Run, leaving_out: Iterable[Any] = ()) -> Iterator[tuple[Variable, Any]]:
    """Each variable with its value. It enters only the twin's own copies of objects."""
    roots = [run.state, *(node.module for node in run.nodes), *run.backend.copy.late_copies()]
    pending: deque[tuple[Hashable, Any]] = deque([((), roots)])
    # By identity, with the object, so that its identity stays its own.
    entered = {id(item): item for item in leaving_out}
    while pending:
        path, value = pending.popleft()
        for name, holder, key, item in _parts(value):
            kind: Any = type(item)
            if kind in _WITHOUT_STATE or id(item) in entered or _is_proxy(kind):
                continue
            if holder is not None:
                yield Variable((path, name), holder, key), item
            if not issubclass(kind, int | torch.Tensor):
                entered[id(item)] = item
                pending.append(((path, name), item))


def plain_settings(module: nn.Module) -> dict[str, int] | None:
    """The integers of a layer such as ``Linear``. None if it has any other kind of variable."""
    if torch_internals.has_buffers_or_hooks(module):
        return None
    state, integers = vars(module), {}
    for name in state.keys() - torch_internals.MODULE_MACHINERY:
        kind = type(item := state[name])
        if kind is int:
            integers[name] = item
        elif kind is tuple:
            if any(type(member) is not int for member in item):
                return None
        elif not (kind in _WITHOUT_STATE or _is_our_function(item) or _is_special(name)):
            return None
    return integers


def _is_our_function(value: Any) -> bool:
    """Our wrappers lead to the tracer."""
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(OUR_FOLDER)


def _is_special(key: Any) -> bool:
    return type(key) is str and key.startswith("__")


@functools.lru_cache(maxsize=1024)
def _is_proxy(kind: Any) -> bool:
    """Even ``isinstance`` runs the code of such an object, which may fail or load something."""
    if kind in weakref.ProxyTypes:
        return True
    hooks = (
        vars(cls).get(name) for cls in kind.__mro__ for name in ("__class__", "__getattribute__")
    )
    is_hooked = any(isinstance(hook, property | types.FunctionType) for hook in hooks)
    return is_hooked and not issubclass(kind, nn.Module | torch.Tensor | dict)


def _parts(value: Any) -> Iterable[tuple[Hashable, Any, Any, Any]]:
    """What is inside ``value``: each part's name, holder, key and value.

    The holder is None for a part that cannot be assigned to.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return _entries(value) if len(value) <= _MOST_ITEMS else ()
    if issubclass(kind, list | tuple):
        is_list = issubclass(kind, list)
        return [
            # An item of a tuple can be changed only if it is a container.
            (index, value if is_list or type(item) in _CONTAINERS else None, index, item)
            for index, item in enumerate(value if len(value) <= _MOST_ITEMS else ())
        ]
    if kind is types.FunctionType:
        return () if _is_our_function(value) else _parts_of_function(value)
    if kind is types.MethodType:
        return [(name, None, None, getattr(value, name)) for name in ("__self__", "__func__")]
    if kind is functools.partial:
        return [(name, None, None, getattr(value, name)) for name in ("func", "args", "keywords")]
    if issubclass(kind, nn.Module):
        # The layers in it are roots already.
        machinery, tables = torch_internals.MODULE_MACHINERY, torch_internals.MEMBER_TABLES
        return [
            (name, vars(value), name, item)
            for name, item in vars(value).items()
            if (name not in machinery or (item and name not in tables))
            and not (type(item) in _WITHOUT_STATE or _is_special(name))
        ]
    return _entries(vars(value)) if _is_worth_entering(value) else ()


def _entries(table: dict[Any, Any]) -> list[tuple[Hashable, Any, Any, Any]]:
    return [
        (key if type(key) is str else position, table, key, item)
        for position, (key, item) in enumerate(dict.items(table))
        if type(item) not in _WITHOUT_STATE and not _is_special(key)
    ]


def _parts_of_function(function: types.FunctionType) -> list[tuple[Hashable, Any, Any, Any]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [
        *((name, cell, name, cell.cell_contents) for name, cell in cells if not is_empty(cell)),
        ("__defaults__", None, None, function.__defaults__),
        *_entries(vars(function)),
    ]


def _is_worth_entering(value: Any) -> bool:
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, types.ModuleType) or is_shared(value):
        return False
    if str(kind.__module__).startswith("nbsize."):
        holds_state = kind is Counting or kind.__module__.startswith(_OUR_STATE)
        return holds_state and not isinstance(value, Backend)
    if issubclass(kind, torch.optim.Optimizer):
        # RAdam takes another branch from its sixth step on.
        return kind is torch.optim.RAdam or not kind.__module__.startswith(_STEADY_OPTIMIZERS)
    # Under FSDP with tensor parallelism each weight has a mesh of its own, which lists every rank.
    return not is_standard(value) and not descends_from(value, "torch", "DeviceMesh")
