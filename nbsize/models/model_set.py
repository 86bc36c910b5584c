"""The modules that one call sizes: finding those that a step uses, and copying them to ``meta``."""

import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import SCALAR_TYPES, container_items
from nbsize.introspect.user_code import is_users, methods_of, reached_by
from nbsize.readers.tree import layer_tree, owned_parameters
from nbsize.records.errors import CopyError, one_line
from nbsize.records.inventory import Shape
from nbsize.tracer.op_cache import storage_key
from nbsize.tracer.phantom import is_dense
from nbsize.twin.adjusting import rebuilt_wrapper, retie
from nbsize.twin.copying import Copier

#: A longer list or dict is assumed to hold data, and is not searched for modules.
_MOST_ITEMS = 1000


@dataclass(frozen=True)
class ModelSet:
    """A model, and by name the other modules that its step uses, such as a teacher."""

    model: nn.Module
    others: Mapping[str, nn.Module] = field(default_factory=dict)
    #: After ``lora`` or ``quantize``: pairs of a user's object and the copy that replaces it.
    replacements: Sequence[tuple[Any, Any]] = ()
    #: The shape of the device mesh, if the user has distributed the model already.
    mesh_shape: Shape = ()


def other_models(step: Any, model: nn.Module) -> dict[str, nn.Module]:
    """The other modules with weights that a step refers to, by variable name, nearest first."""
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


class MetaCopy:
    """A copy whose parameters are on the meta device, for libraries such as PEFT to change.

    It shares the user's buffers, whose values a trace may need. Nothing may write to those.
    """

    def __init__(self, original: ModelSet) -> None:
        self.assumptions: list[str] = []
        self._nodes = layer_tree(original.model, original.others)
        parameters = [parameter for _, parameter in owned_parameters(self._nodes)]
        self._parameters = set(map(id, parameters))
        self._storages = {
            storage_key(item): torch.UntypedStorage(item.untyped_storage().nbytes(), device="meta")
            for item in parameters
            if _has_storage(item)
        }
        self._copy = Copier(torch.device("cpu"))
        self._copy.replace(torch.device, lambda same: same)
        self._copy.replace(torch.Tensor, self._copy_tensor)
        try:
            retie(original.model, self._copy, self.assumptions.append)
            self.model, self._others = self._copy((original.model, dict(original.others)))
        except Exception as error:
            raise CopyError(f"Could not copy the model: {one_line(error)}") from error

    def as_model_set(self) -> ModelSet:
        """The copy as it is now. A step that refers to the original model gets the copy instead."""
        pairs = {id(original): (original, copy) for original, copy in self._copy.pairs()}
        # In reverse, so that a weight which is no longer tied goes to its first owner.
        for node in reversed(self._nodes):
            now = dict(torch_internals.own_parameters(self._copy(node.module)))
            for name, parameter in torch_internals.own_parameters(node.module):
                if name in now:
                    pairs[id(parameter)] = parameter, now[name]
        return ModelSet(self.model, self._others, list(pairs.values()))

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if _has_storage(tensor) and storage_key(tensor) in self._storages:
            layout: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
            copy = torch.empty(0, dtype=tensor.dtype, device="meta")
            copy.set_(self._storages[storage_key(tensor)], *layout)
            copy = copy.as_subclass(type(tensor))
        elif id(tensor) not in self._parameters:
            return tensor
        elif torch_internals.overrides_dispatch(type(tensor)):
            copy = rebuilt_wrapper(tensor, self._copy)
        else:
            copy = nn.Parameter(tensor.detach(), requires_grad=False)
        copy.requires_grad = tensor.requires_grad
        return copy


def _has_storage(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not torch_internals.overrides_dispatch(type(tensor))
