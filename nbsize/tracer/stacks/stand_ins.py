"""What a block that is left out works on: tensors that no op has made, and no op may read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from nbsize.introspect import torch_internals
from nbsize.introspect.distributed_internals import local_part
from nbsize.introspect.rehearsing.context import has_gradient_hooks
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.storage import record_of

#: The blocks entered so far, the torch calls of the current one, and the ops of the whole trace.
Moment = tuple[int, int, int]
#: In place of a count of calls, while no block is being rehearsed.
BETWEEN = -1
_CPU = torch.device("cpu")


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
            is_used = not record.is_unread or (record.has_views and local is tensor)
            if is_used or tensor.requires_grad != required_grad or has_gradient_hooks(tensor):
                self.doubt("A weight of a block that was left out is used elsewhere.")

    def close(self) -> None:
        self._idle.clear()


class StandIn(torch.Tensor):
    """It notes when Python lets go of it, since that is when its tensor would be freed."""

    watch: Watch
    #: Its moment goes into this list, at this index.
    ends: list[Moment | None]
    index_in_ends: int
    #: For a block's output: the phantom that the next traced block gets in its place.
    carried: torch.Tensor | None = None
    #: For an output: the phantom that lives as long as it does, even if no block reads that one.
    kept: torch.Tensor | None = None
    #: As on a phantom, it shows whether anything of the trace is still alive.
    token: object

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Only a call outside a rehearsal gets here."""
        stand_in = next(_stand_ins_in([*args, *(kwargs or {}).values()]))
        if func not in _QUESTIONS or stand_in.carried is None:
            stand_in.watch.doubt("A tensor of a block that was left out is used outside it.")
        return func(stand_in.carried, *args[1:], **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(func, types, args, kwargs)

    def __del__(self) -> None:
        watch = self.watch
        self.ends[self.index_in_ends] = watch.entered, watch.calls, watch.tracer.op_count


#: What a model asks of the hidden state between two blocks.
_QUESTIONS = (torch.Tensor.shape.__get__, torch.Tensor.dtype.__get__, torch.Tensor.size)  # type: ignore[attr-defined]


def new_stand_in(watch: Watch, ends: list[Moment | None]) -> StandIn:
    made: StandIn = torch_internals.hollow_tensor(StandIn, (), device=_CPU)
    made.watch, made.ends, made.index_in_ends = watch, ends, len(ends)
    made.token = watch.tracer.recorder.token
    ends.append(None)
    return made


def _stand_ins_in(values: Sequence[Any]) -> Any:
    for value in values:
        if type(value) is StandIn:
            yield value
        elif isinstance(value, list | tuple):
            yield from _stand_ins_in(value)


def end_alike(ends: Sequence[tuple[int, Moment | None]]) -> bool:
    """Whether the same tensor of each block lives as long. Each end comes with its block's number.

    They must all go at the same point of their own block or the next, or all go together.
    """
    if len({end for _, end in ends}) <= 1:
        return True
    relative = {end and (end[0] - entered, end[1]) for entered, end in ends}
    only = relative.pop()
    return not relative and only is not None and only[0] <= 1
