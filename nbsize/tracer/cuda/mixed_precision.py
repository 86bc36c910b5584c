"""Turns back on the autocast objects and gradient scalers that torch disabled for want of a GPU.

They were made before the call, and are the user's. So a stand-in does the work of each.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.amp import GradScaler

from nbsize.introspect.constructor_calls import enabled_as_decorator, enabled_as_variable
from nbsize.introspect.patching import diverted
from nbsize.records.trace import Allocation, Free, Trace
from nbsize.tracer.position import is_machinery

MAY_BE_ON = (
    'The code uses a torch.autocast("cuda") object that was created on this machine, where torch '
    "disables it because there is no GPU. nbsize cannot tell whether you meant it to be enabled, "
    "so it sized that code without autocast. The margin allows for the copies that autocast "
    "would make."
)
#: The function with which torch wraps one that autocast decorates.
_DECORATES = "decorate_autocast"
_SCALER_METHODS = ("scale", "unscale_", "step", "update", "get_scale", "is_enabled")


@contextmanager
def as_on_a_gpu(trace: Trace) -> Iterator[None]:
    contexts, scalers = _Contexts(trace), _Scalers()
    with ExitStack() as stack:
        stack.callback(scalers.stand_ins.clear)
        stack.enter_context(diverted(torch.autocast, "__enter__", contexts.enter))
        stack.enter_context(diverted(torch.autocast, "__exit__", contexts.exit))
        for name in _SCALER_METHODS:
            stack.enter_context(diverted(GradScaler, name, scalers.call))
        yield
    if contexts.in_doubt:
        trace.assume(MAY_BE_ON, _room_for_casts(trace, contexts.in_doubt))


class _Contexts:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        #: The events inside the blocks of those that may or may not be meant to be on.
        self.in_doubt: list[range] = []
        self._is_meant_on: dict[Any, bool | None] = {}
        #: By each that is entered: its stand-ins, and where in the trace each block began.
        self._entered: dict[Any, list[tuple[Any, int]]] = {}

    def enter(self, enter: Callable[[Any], Any], context: Any) -> Any:
        # One that was made during the trace names the CPU by now.
        if context.device != "cuda":
            return enter(context)
        stand_in = copy.copy(context)
        enter(stand_in)
        self._entered.setdefault(context, []).append((stand_in, len(self._trace.events)))
        if not torch.is_autocast_enabled("cuda"):
            if context not in self._is_meant_on:
                self._is_meant_on[context] = _was_made_enabled(context, sys._getframe())
            torch.set_autocast_enabled("cuda", bool(self._is_meant_on[context]))
        return context

    def exit(self, leave: Callable[..., Any], context: Any, *error: Any) -> Any:
        if not self._entered.get(context):
            return leave(context, *error)
        stand_in, start = self._entered[context].pop()
        if self._is_meant_on.get(context, True) is None:
            self.in_doubt.append(range(start, len(self._trace.events)))
        return leave(stand_in, *error)


class _Scalers:
    def __init__(self) -> None:
        self.stand_ins: dict[GradScaler, GradScaler] = {}

    def call(
        self, method: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any
    ) -> Any:
        if scaler not in self.stand_ins:
            self.stand_ins[scaler] = scaler
            if not scaler.is_enabled() and _was_made_enabled(scaler, sys._getframe()):
                self.stand_ins[scaler] = GradScaler("cpu")
        return method(self.stand_ins[scaler], *args, **kwargs)


def _was_made_enabled(made: object, frame: FrameType) -> bool | None:
    while frame.f_back is not None and is_machinery(frame):
        if frame.f_code.co_name == _DECORATES and frame.f_locals["autocast_instance"] is made:
            return enabled_as_decorator(made, frame.f_locals["func"])
        frame = frame.f_back
    return enabled_as_variable(made, frame)


def _room_for_casts(trace: Trace, blocks: list[range]) -> int:
    """What autocast could add to these blocks.

    It may copy the weights and the inputs at half their size, and it may widen to twice its size
    whatever the blocks make.
    """
    inside = {position for block in blocks for position in block}
    made: dict[int, int] = {}
    given = live = highest = 0
    for position, event in enumerate(trace.events):
        if type(event) is Allocation:
            if event.use in ("weight", "unregistered") or event.op.phase == "start":
                given += event.nbytes
            elif position in inside:
                made[position] = event.nbytes
                live += event.nbytes
                highest = max(highest, live)
        elif type(event) is Free:
            live -= made.pop(event.allocation, 0)
    return given // 2 + highest
