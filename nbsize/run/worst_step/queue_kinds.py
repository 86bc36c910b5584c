"""The kinds of container that a step may add to, each of which can be padded to any length."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from nbsize.introspect.tensors import SCALAR_TYPES, members
from nbsize.run.worst_step.run_variables import Variable, variables_in
from nbsize.run.worst_step.watched_ints import period_of
from nbsize.steps.workload import Run

_DEEPEST = 5


class _Blank:
    """A tensor's dtype and layout, from which to make more like it.

    A view keeps its whole base alive, so each new tensor gets a base of that size.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.base, self.nbytes, self.like = id(storage), storage.nbytes(), tensor.new_empty(0)
        self._layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    def make(self, bases: dict[int, torch.Tensor]) -> torch.Tensor:
        if self.base not in bases:
            bases[self.base] = self.like.new_zeros(self.nbytes // self.like.element_size())
        return bases[self.base].view(self.like.dtype).as_strided(*self._layout)


class Queue(ABC):
    """``added`` is what the latest round put in it, and ``rate`` by how much that lengthened it."""

    def __init__(self, variable: Variable, rate: int, added: Sequence[Any] = ()) -> None:
        self.variable, self.rate = variable, rate
        self._blanks = _replaced(list(added), torch.Tensor, _Blank)

    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def resize(self, length: int, items: Iterator[Any]) -> None:
        """Bring the queue to ``length``, taking any new items from ``items``."""

    def declared_capacity(self) -> int | None:
        return None

    def new_items(self, bases: dict[int, torch.Tensor]) -> list[Any]:
        """Like those of one round. Their storages are put in ``bases``."""
        items: list[Any] = _replaced(self._blanks, _Blank, lambda blank: blank.make(bases))
        return items


class _Items(Queue):
    """A list or a deque."""

    def length(self) -> int:
        return len(self.variable.get())

    def resize(self, length: int, items: Iterator[Any]) -> None:
        own = self.variable.get()
        while len(own) > length:
            own.pop()
        own.extend(itertools.islice(items, length - len(own)))

    def declared_capacity(self) -> int | None:
        return getattr(self.variable.get(), "maxlen", None)


class _Slots(Queue):
    """A list that starts as ``[None] * n``. It can only be filled up."""

    def length(self) -> int:
        return len(_filled(self.variable.get()))

    def resize(self, length: int, items: Iterator[Any]) -> None:
        slots = self.variable.get()
        slots[:] = [next(items) if type(item) in SCALAR_TYPES else item for item in slots]

    def declared_capacity(self) -> int | None:
        return len(self.variable.get())


class _Entries(Queue):
    """A dict that drops its oldest entry, or whose keys are ``step % n``."""

    def __init__(self, variable: Variable, rate: int, added: Sequence[Any]) -> None:
        super().__init__(variable, rate, added)
        self._period = period_of(next(reversed(variable.get())))

    def length(self) -> int:
        return len(self.variable.get())

    def resize(self, length: int, items: Iterator[Any]) -> None:
        table = self.variable.get()
        while len(table) > length:
            table.popitem()
        # Otherwise keys that no step uses, or a leak would overwrite them and seem to have ended.
        keys = range(self._period) if self._period else itertools.count(-1, -1)
        unused = itertools.islice((key for key in keys if key not in table), length - len(table))
        table.update(zip(list(unused), items, strict=False))

    def declared_capacity(self) -> int | None:
        return self._period or None


class Rows(Queue):
    """A tensor that is extended by ``torch.cat``."""

    def __init__(self, variable: Variable, rate: int, dim: int) -> None:
        super().__init__(variable, rate)
        self._dim, self._like = dim, variable.get().new_empty(0)
        self._shape = list(variable.get().shape)

    def length(self) -> int:
        rows = self.variable.get()
        return 0 if rows is None or not rows.numel() else int(rows.size(self._dim))

    def resize(self, length: int, items: Iterator[Any]) -> None:
        self._shape[self._dim] = length
        self.variable.set(None)
        self.variable.set(self._like.new_zeros(self._shape))


def extents(run: Run) -> dict[Hashable, tuple[int, ...]]:
    """By path, the shape of each tensor and how full each container is."""
    return {item.path: found for item, value in variables_in(run) if (found := _extent(value))}


def growing(run: Run, before: Mapping[Hashable, tuple[int, ...]]) -> list[Queue]:
    """``before`` has the extents of one round earlier."""
    queues: list[Queue] = []
    for variable, value in variables_in(run):
        now, then = _extent(value), before.get(variable.path, ())
        gains = [new - old for new, old in zip(now, then, strict=False)]
        if len(now) != len(then) or (rate := max(gains, default=0)) <= 0:
            continue
        if isinstance(value, torch.Tensor):
            queues.append(Rows(variable, rate, gains.index(rate)))
        elif isinstance(value, dict):
            queues.append(_Entries(variable, rate, list(value.values())[-rate:]))
        elif gains[0] > 0:
            queues.append(_Items(variable, rate, list(value)[-rate:]))
        else:
            queues.append(_Slots(variable, rate, _filled(value)[-rate:]))
    return queues


def _extent(value: Any) -> tuple[int, ...]:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape) if _is_plain(value) else ()
    if isinstance(value, list):
        return len(value), len(_filled(value))
    return (len(value),) if isinstance(value, deque | dict) else ()


def _filled(slots: list[Any]) -> list[Any]:
    return [item for item in slots if type(item) not in SCALAR_TYPES]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not is_lazy(tensor)


def _replaced(item: Any, kind: type, replace: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of containers and objects, with another value for each ``kind`` in them."""
    if isinstance(item, kind):
        return replace(item) if kind is _Blank or _is_plain(item) else item  # type: ignore[arg-type]
    if isinstance(item, int | float | torch.Tensor) or depth > _DEEPEST:
        return item
    parts = {key: _replaced(part, kind, replace, depth + 1) for key, part in members(item)}
    if all(parts[key] is part for key, part in members(item)):
        return item
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(parts.values())
    twin = copy.copy(item)
    for key, part in parts.items():
        (twin if isinstance(item, Mapping) else vars(twin))[key] = part
    return twin
