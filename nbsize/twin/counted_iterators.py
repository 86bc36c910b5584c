"""A twin's ``enumerate`` and ``itertools.count``."""

from collections.abc import Iterator
from typing import Any, Self


class Counting:
    """An iterator whose count is an attribute, which the search for the worst step can set."""

    def __init__(self, start: Any, step: Any = 1, items: Iterator[Any] | None = None) -> None:
        self.count, self._stride, self._items = start, step, items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        result = self.count if self._items is None else (self.count, next(self._items))
        self.count += self._stride
        return result
