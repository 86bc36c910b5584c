"""Finding the tensors in an object, and the stored data in a tensor."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from nbsize.introspect import distributed_internals, torch_internals

_DEEPEST = 12
_NEVER_HOLD_TENSORS = (nn.Module, type, ModuleType, FunctionType, MethodType)
HALF = (torch.float16, torch.bfloat16)
SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})

Members = Iterable[tuple[Any, Any]]


def named_tensors(
    value: Any, name: str = "", *, inside: Callable[[Any], Members] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested containers and attributes, or in whatever ``inside`` lists."""
    inside = inside or members
    pending = [(name, value, 0)]
    entered: set[int] = set()
    while pending:
        path, item, depth = pending.pop()
        if isinstance(item, torch.Tensor):
            yield path, item
        elif depth < _DEEPEST and id(item) not in entered:
            entered.add(id(item))
            found = [
                (f"{path}.{key}" if path else str(key), member, depth + 1)
                for key, member in inside(item)
                if type(member) not in SCALAR_TYPES
            ]
            pending += reversed(found)


def tensors_in(value: Any, inside: Callable[[Any], Members] | None = None) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    is_sequence = inside is None and type(value) in (list, tuple)
    if is_sequence and all(isinstance(item, torch.Tensor) for item in value):
        return list(value)
    return [tensor for _, tensor in named_tensors(value, inside=inside)]


def container_items(item: Any) -> Members:
    """The keys and items of a list, tuple or mapping. Anything else has none."""
    if isinstance(item, list | tuple):
        return _held(enumerate(item))
    return _held(item.items()) if isinstance(item, Mapping) else ()


def members(item: Any) -> Members:
    """The items of a container, or the attributes of any other object."""
    if isinstance(item, list | tuple | Mapping):
        return container_items(item)
    if isinstance(item, _NEVER_HOLD_TENSORS):
        return ()
    attributes = getattr(item, "__dict__", {})
    slots = [name for name in getattr(item, "__dataclass_fields__", ()) if name not in attributes]
    return _held([*attributes.items(), *((name, getattr(item, name, None)) for name in slots)])


def _held(pairs: Members) -> Members:
    """A weak proxy holds nothing, and a dead one raises even for ``isinstance``."""
    return [pair for pair in pairs if type(pair[1]) not in weakref.ProxyTypes]


def stored_parts(tensor: torch.Tensor, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """The dense tensors that really hold a tensor's data: itself, unless it wraps others."""
    if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided:
        return [(name, tensor.values() if tensor.is_nested else tensor)]
    if distributed_internals.is_dtensor(tensor):
        return stored_parts(distributed_internals.local_part(tensor), name)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    elif torch_internals.overrides_dispatch(type(tensor)):
        inner = dict(named_tensors(vars(tensor), inside=container_items))
    else:
        inner = torch_internals.sparse_parts(tensor)
    parts = [
        part
        for key, value in inner.items()
        if isinstance(value, torch.Tensor)
        for part in stored_parts(value, f"{name}.{key}")
    ]
    return parts or [(name, tensor)]


def main_part(parts: list[tuple[str, torch.Tensor]]) -> tuple[str, torch.Tensor]:
    """Which of a tensor's stored parts holds its values, as against scales, tables or indices."""
    return parts[0] if len(parts) == 1 else max(parts, key=_rank)


def _rank(part: tuple[str, torch.Tensor]) -> tuple[bool, bool, int]:
    name = part[0].rpartition(".")[2]
    return name.endswith("data"), "indices" not in name, part[1].numel()


def logical_bytes(*tensors: torch.Tensor | None) -> int:
    """Elements times their size, whatever the storages behind them hold."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
