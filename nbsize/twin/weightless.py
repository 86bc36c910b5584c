"""Makes the phantoms that are a weightless twin's tensors, and removes those that outlive it."""

import gc
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from nbsize.introspect import torch_internals
from nbsize.introspect.stack import LRU_CACHE
from nbsize.introspect.torch_internals import has_storage
from nbsize.libraries import quirks
from nbsize.readers.tree import Node
from nbsize.tracer.phantom import Phantom, is_dense, phantom_class
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.stacks.stand_ins import StandIn
from nbsize.tracer.storage import record_of
from nbsize.twin.adjusting import rebuilt_wrapper
from nbsize.twin.copying import Copier


def weightless_copy(
    recorder: Recorder,
    copy: Copier,
    tensor: torch.Tensor,
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """A leaf like ``tensor``. ``convert`` may replace each dense or sparse tensor inside it."""
    cls = type(tensor)
    if torch_internals.overrides_dispatch(cls) and not isinstance(tensor, Phantom):
        twin = rebuilt_wrapper(tensor, copy)
    elif is_lazy(tensor):
        empty = torch.empty(0, dtype=tensor.dtype)
        twin = recorder.adopt(empty, cls=phantom_class(cls))
    elif convert is not None:
        twin = convert(tensor)
    elif is_dense(tensor):
        from_weights = isinstance(tensor, nn.Parameter)
        twin = recorder.adopt(tensor, from_weights=from_weights, cls=phantom_class(cls))
    else:
        with torch_internals.plain_torch():
            twin = tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=True)
        if isinstance(tensor, nn.Parameter):
            torch_internals.mark_as_parameter(twin)
    if tensor.requires_grad:
        twin.requires_grad = True
    return twin


def make_traceable(nodes: list[Node], assume: Callable[[str], None]) -> None:
    """Steer a weightless twin's layers off the paths that need real values."""
    for module in (node.module for node in nodes):
        quirks.prepare_weightless(module)


_DEEPEST_TUPLE = 3
_FAKE_TENSORS = Phantom, StandIn


def remove_escaped(recorder: Recorder, report: Callable[[str], None]) -> None:
    """Take phantoms that have outlived their trace out of caches, once the twin is collected.

    A twin has its own copies of the user's variables, but a library's caches are too many to
    follow. So they are searched through the garbage collector, and only if a phantom is known to be
    left.
    """
    if not recorder.has_phantoms():
        return
    # A tuple, which `get_referrers` is handed as it is and so does not report.
    escaped: tuple[Any, ...] = tuple(
        item
        for item in gc.get_objects()
        if issubclass(type(item), _FAKE_TENSORS) and _is_of(recorder, item)
    )
    for _ in range(_DEEPEST_TUPLE):
        if not escaped:
            return
        identities = set(map(id, escaped))
        holders = [item for item in gc.get_referrers(*escaped) if item is not escaped]
        _remove_from(holders, identities, report)
        escaped = tuple(item for item in holders if isinstance(item, tuple))


def _is_of(recorder: Recorder, tensor: Phantom | StandIn) -> bool:
    if isinstance(tensor, StandIn):
        return tensor.watch.tracer.recorder is recorder
    return has_storage(tensor) and record_of(tensor).owner is recorder


def _remove_from(holders: list[Any], identities: set[int], report: Callable[[str], None]) -> None:
    tables = [item for item in holders if isinstance(item, dict)]
    owners = gc.get_referrers(*tables) if tables else []
    attributes = {id(vars(item)) for item in owners if _has_attributes(item)}
    for holder in holders:
        if type(holder) is LRU_CACHE:
            holder.cache_clear()
        elif type(holder) is list:
            holder[:] = [item for item in holder if id(item) not in identities]
    for table in tables:
        keys = [key for key, item in table.items() if id(item) in identities]
        module = sys.modules.get(str(table.get("__name__")))
        if table is getattr(module, "__dict__", None) or "__module__" in table:
            # What such a variable held before is unknown, so there is nothing to put back.
            for key in keys:
                report(f"{table.get('__name__', table.get('__module__'))}.{key}")
        elif id(table) not in attributes:
            # A subclass may forbid deleting, as the outputs of transformers' models do.
            base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
            for key in keys:
                base.__delitem__(table, key)


def _has_attributes(item: Any) -> bool:
    kind = type(item)
    return bool(kind.__dictoffset__) and not issubclass(kind, type | types.ModuleType)
