"""What a block that is left out works on: tensors that no op has made, and no op may read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.tracer.stacks.watching import Watch

#: The blocks entered so far, the torch calls of the current one, and the ops of the whole trace.
Moment = tuple[int, int, int]
_CPU = torch.device("cpu")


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
