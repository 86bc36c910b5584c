"""Finds the modules that a step refers to, and the names of the variables that hold them."""

import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import SCALAR_TYPES, container_items
from nbsize.introspect.user_code import is_users, methods_of, reached_by

#: A longer container is data.
_MOST_ITEMS = 1000


def other_models(step: Any, model: nn.Module) -> dict[str, nn.Module]:
    """Those with weights of their own, nearest to the step first."""
    taken = {name for name, _ in torch_internals.own_children(model)}
    covered = set(map(id, nn.Module.modules(model)))
    found: dict[str, nn.Module] = {}
    reached = list(_modules_reached(step))
    inner = {id(part) for _, item in reached for part in list(nn.Module.modules(item))[1:]}
    for name, module in reached:
        new = [part for part in nn.Module.modules(module) if id(part) not in covered]
        # A teacher's head that the step names too stays a part of the teacher.
        if id(module) in inner or not any(map(_has_weights, new)):
            continue
        covered.update(map(id, new))
        # A dot would read as a level of the tree.
        name = name.replace(".", "_")
        while name in taken:
            name += "_"
        taken.add(name)
        found[name] = module
    return found


def _has_weights(module: nn.Module) -> bool:
    return bool(torch_internals.own_parameters(module) or torch_internals.own_buffers(module))


def _modules_reached(step: Any) -> Iterator[tuple[str, nn.Module]]:
    pending = deque([("step", step)])
    seen: dict[int, Any] = {}
    while pending:
        name, value = pending.popleft()
        if type(value) in SCALAR_TYPES or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), nn.Module):
            yield name, value
        else:
            pending += _named_members(name, value)


def _named_members(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        return reached_by(value)
    if kind in (staticmethod, classmethod):
        return [(name, value.__func__)]
    if kind is types.MethodType:
        return [(name, value.__func__), ("self", value.__self__)]
    if kind is functools.partial:
        code = getattr(value.func, "__code__", None)
        positional = zip(code.co_varnames if code else (), value.args, strict=False)
        return [*positional, *value.keywords.items(), (name, value.func), (name, value.args)]
    if issubclass(kind, list | tuple | dict):
        items = container_items(value) if len(value) <= _MOST_ITEMS else ()
        return [(f"{name}[{key}]", item) for key, item in items if type(key) in SCALAR_TYPES]
    if issubclass(kind, types.SimpleNamespace) or (not issubclass(kind, type) and is_users(kind)):
        named = [item for method in methods_of(kind).values() for item in reached_by(method)]
        modules = [(name, item) for name, item in named if issubclass(type(item), nn.Module)]
        return [*getattr(value, "__dict__", {}).items(), *modules]
    return []
