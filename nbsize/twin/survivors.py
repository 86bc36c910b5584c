"""Remembers which copy stands for which original, without keeping the copies alive.

A method may name the model, or one of its weights, as a global only once the twin is running. It
must get the twin's, though by then the copier has let go of them.
"""

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals


class Survivors:
    def __init__(self) -> None:
        self.are_in_use = False
        #: By id, with the original, which must stay alive for its id to stay its own.
        self._copies: dict[int, tuple[Callable[[], Any], Any]] = {}

    def add(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Each pair is a copy and its original."""
        self.are_in_use = True
        for copy, original in pairs:
            kind = type(copy)
            if kind is types.CellType:
                # It is a variable, which functions share for as long as they live.
                self._copies[id(original)] = functools.partial(_same, copy), original
            # torch refuses to swap a tensor that has a weak reference.
            elif kind.__weakrefoffset__ and not issubclass(kind, torch.Tensor):
                with suppress(TypeError):
                    self._copies[id(original)] = weakref.ref(copy), original

    def get(self, original: Any) -> Any:
        """The copy of ``original``. None if it has no copy, or if the copy has been freed."""
        if id(original) in self._copies:
            return self._copies[id(original)][0]()
        return self._weight(original) if issubclass(type(original), torch.Tensor) else None

    def _weight(self, tensor: torch.Tensor) -> torch.Tensor | None:
        for reference, module in self._copies.values():
            if issubclass(type(module), nn.Module) and (copy := reference()) is not None:
                for weights in (torch_internals.own_parameters, torch_internals.own_buffers):
                    for name, item in weights(module):
                        if item is tensor:
                            return dict(weights(copy)).get(name)
        return None


def _same(value: Any) -> Any:
    return value
