"""Finds phantoms that have outlived their trace, wherever they are, and takes them out.

A twin has its own copies of the user's variables. A library's caches are too many to follow, so
they are searched only when a phantom is known to be left, and then through the garbage collector.
"""

import gc
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from nbsize.introspect.stack import LRU_CACHE
from nbsize.introspect.torch_internals import has_storage
from nbsize.tracer.phantom import Phantom
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.storage import record_of

_DEEPEST_TUPLE = 3


def remove_escaped(recorder: Recorder, report: Callable[[str], None]) -> None:
    """Take leftover phantoms out of caches. Call it once the twin has been collected."""
    if not recorder.has_phantoms():
        return
    # A tuple, which `get_referrers` is handed as it is and so does not report.
    escaped: tuple[Any, ...] = tuple(
        item
        for item in gc.get_objects()
        if issubclass(type(item), Phantom)
        and has_storage(item)
        and record_of(item).owner is recorder
    )
    for _ in range(_DEEPEST_TUPLE):
        if not escaped:
            return
        identities = set(map(id, escaped))
        holders = [item for item in gc.get_referrers(*escaped) if item is not escaped]
        _remove_from(holders, identities, report)
        escaped = tuple(item for item in holders if isinstance(item, tuple))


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
