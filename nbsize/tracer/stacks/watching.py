"""Watches the rest of the step for anything that the missing blocks would change."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from nbsize.introspect import torch_internals
from nbsize.introspect.distributed_internals import local_part
from nbsize.introspect.rehearsing.context import has_gradient_hooks
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.stacks import optimizers
from nbsize.tracer.storage import StorageRecord, record_of

#: In place of a count of calls, while no block is being rehearsed.
BETWEEN = -1
#: These do the same with every gradient, so the expansion makes up for those that are missing.
_MAY_READ_GRADIENTS = (
    *optimizers.KNOWN_MODULES,
    *("nbsize.", "torch.amp.", "torch.distributed.fsdp."),
)
_GRAD: Any = torch.Tensor.grad


class Doubt(BaseException):
    """The blocks that were left out may differ from the traced ones, so all must be traced.

    It is no ``Exception``, so that a model's own handlers let it pass.
    """


class Watch:
    """What the stacks of one trace share: a clock for their stand-ins, and the first doubt."""

    def __init__(self, tracer: Tracer, has_compiled: Callable[[], bool]) -> None:
        self.tracer, self.has_compiled = tracer, has_compiled
        #: The mode that hears the calls of the block that is running, if one does.
        self.listener: TorchFunctionMode | None = None
        #: Each tensor of a block that was left out, and whether it required grad then.
        self._idle: dict[int, tuple[torch.Tensor, bool]] = {}
        #: For each layer of a middle unit, the layers that may use its tensors.
        self._users: dict[str, frozenset[str]] = {}
        self.entered, self.calls = 0, BETWEEN
        #: Kept here as well as raised, since a bare ``except`` would hide it.
        self.reason: str | None = None

    def doubt(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Doubt(self.reason)

    def note_idle(self, weights: list[torch.Tensor]) -> None:
        with torch_internals.without_functions():
            self._idle |= {id(item): (item, item.requires_grad) for item in weights}

    def check_idle(self) -> None:
        """A view counts as a use, since it leads to the node that accumulates the gradient."""
        for tensor, required_grad in self._idle.values():
            record = record_of(local := local_part(tensor))
            # FSDP views its shards, but they are in no graph.
            is_used = not record.is_unread or (record.is_looked_at and local is tensor)
            if is_used or tensor.requires_grad != required_grad or has_gradient_hooks(tensor):
                self.doubt("A weight of a block that was left out is used elsewhere.")

    @contextmanager
    def over_gradients(self, classes: Iterable[type]) -> Iterator[None]:
        """An idle weight has no gradient. Reading ``grad`` is no op, so no other check sees it."""

        def check(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in self._idle:
                caller = str(sys._getframe(2).f_globals.get("__name__"))
                if not caller.startswith(_MAY_READ_GRADIENTS):
                    self.doubt("The gradient of a block that was left out is asked for.")
            return tensor

        watched = property(
            lambda tensor: _GRAD.__get__(check(tensor)),
            lambda tensor, value: _GRAD.__set__(check(tensor), value),
            lambda tensor: _GRAD.__delete__(check(tensor)),
        )
        plain: list[Any] = [cls for cls in classes if "grad" not in vars(cls)]
        try:
            for cls in plain:
                cls.grad = watched
            yield
        finally:
            for cls in plain:
                if "grad" in vars(cls):
                    del cls.grad

    def note_middle(self, layers: list[str], of_last_unit: list[str]) -> None:
        """The middle unit stands for the last but one, so nothing else may single it out."""
        self._users |= dict.fromkeys(layers, frozenset([*layers, *of_last_unit]))
        self.tracer.on_operands = self._check_operands

    def _check_operands(self, records: list[StorageRecord]) -> None:
        recorder = self.tracer.recorder
        # Backward only follows the forward, and the optimizer has checks of its own.
        if recorder.position.phase in ("backward", "optimizer"):
            return
        events: list[Any] = recorder.trace.events
        for record in records:
            owner = None if record.allocation is None else events[record.allocation].layer
            if owner in self._users and recorder.position.layer not in self._users[owner]:
                self.doubt("A tensor of the middle block is used outside it.")

    def close(self) -> None:
        self._idle.clear()
        self.tracer.on_operands = None
