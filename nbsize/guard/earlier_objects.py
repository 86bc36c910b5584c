"""Gives modules and optimizers their own state back after code has been traced on them directly."""

import functools
import gc
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class EarlierObjects:
    """Undoes what a block does to the modules, optimizers and schedulers from before it.

    Only those that the block has used or has left a phantom in are restored, since another thread
    may be training the others.
    """

    def __init__(self, phantom: type) -> None:
        self._phantom = phantom
        kinds = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
        #: By identity. It has objects that were made in the block too.
        self.used: set[int] = set()
        earlier = (item for item in gc.get_objects() if issubclass(type(item), kinds))
        self._saved = [(item, list(_undoing(vars(item)))) for item in earlier]

    def put_back(self) -> None:
        for item, steps in self._saved:
            state = vars(item)
            is_used = not self.used.isdisjoint((id(item), id(state.get("optimizer"))))
            if is_used or any(
                issubclass(type(part), self._phantom) for part in _contents(state, set())
            ):
                for undo in steps:
                    undo()
        self._saved.clear()


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """``value``, and everything in its nested dicts and lists."""
    if id(value) not in seen:
        seen.add(id(value))
        yield value
        if issubclass(type(value), dict | list):
            for item in list(dict.values(value) if isinstance(value, dict) else value):
                yield from _contents(item, seen)


def _undoing(state: dict[str, Any]) -> Iterator[Callable[[], None]]:
    for item in _contents(state, set()):
        if type(item) in (dict, OrderedDict, defaultdict, list):
            yield functools.partial(_refill, item, item.copy())
        elif issubclass(type(item), nn.Parameter) and not is_lazy(item):
            yield functools.partial(setattr, item, "requires_grad", item.requires_grad)
            yield functools.partial(setattr, item, "grad", item.grad)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)
