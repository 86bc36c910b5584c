"""How one traced block ran, and whether another block, which is left out, runs the same way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.distributed_internals import is_fully_sharded, local_part
from nbsize.introspect.rehearsing import context
from nbsize.libraries.quirks import results_in
from nbsize.tracer.op_cache import layout_of
from nbsize.tracer.phantom import Phantom
from nbsize.tracer.stacks.finding import Block, tensors_of
from nbsize.tracer.stacks.scripts import Label, Line, Outside, Rehearsal, Script
from nbsize.tracer.stacks.stand_ins import Moment
from nbsize.tracer.stacks.watching import BETWEEN, Watch
from nbsize.tracer.storage import record_of

#: ``call(args, kwargs)`` runs a block.
Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Pattern:
    """It covers a block's call with its hooks, except that FSDP's hooks are left to the trace."""

    def __init__(self, watch: Watch, outside: Outside) -> None:
        self._watch, self._tracer, self._outside = watch, watch.tracer, outside
        self._lines: list[Line] = []
        self._weights: list[Any] = []
        self._outputs: list[Any] = []
        self._ops = 0
        self._is_usable = False

    @property
    def new_outputs(self) -> list[int]:
        """The places, among the block's outputs, of the tensors that it has made."""
        return [place for place, label in enumerate(self._outputs) if label[0] == "made"]

    def can_carry(self, places: list[int]) -> bool:
        """Whether other blocks can be rehearsed, and return a new tensor in these places."""
        return self._is_usable and set(places) <= set(self.new_outputs)

    def learn(self, block: Block, call: Call, args: Any, kwargs: Any) -> Any:
        """Trace the block, and return its output."""
        values, module = self._tracer.recorder.values, block[0].module
        reads, ops = values.count, self._tracer.op_count
        self._weights = _weight_layouts(tensors_of(block))
        if is_fully_sharded(module):
            with _around_forward(module, lambda *call: self._write_down(block, *call)):
                output = call(args, kwargs)
        else:
            output = self._write_down(block, call, args, kwargs)
        self._ops = self._tracer.op_count - ops
        self._is_usable &= None not in self._weights and values.count == reads
        return output

    def rehearse(
        self, block: Block, call: Call, args: Any, kwargs: Any
    ) -> tuple[Any, list[Moment | None]]:
        """Returns the block's output, and the list that will have the end of each stand-in."""
        watch, events = self._watch, self._tracer.recorder.trace.events
        weights, length, module = tensors_of(block), len(events), block[0].module
        if _weight_layouts(weights) != self._weights:
            watch.doubt("The weights of two blocks differ.")
        watch.note_idle(weights)
        labels = _labels(weights, args, kwargs)
        rehearsal = Rehearsal(labels, self._outside, self._lines, watch)
        try:
            if is_fully_sharded(module):
                with context.without_forward_hooks(module):
                    output = self._heard_by(rehearsal, call, args, kwargs)
            else:
                output = self._heard_by(rehearsal, call, args, kwargs)
        finally:
            watch.calls = BETWEEN
        if _labels_of(output, labels) != self._outputs or len(events) != length:
            watch.doubt("A block returns other tensors than the one that was traced.")
        self._tracer.op_count += self._ops
        self._tracer.check_in()
        return output, rehearsal.ends

    def _write_down(self, block: Block, call: Call, args: Any, kwargs: Any) -> Any:
        labels = _labels(tensors_of(block), args, kwargs)
        script = Script(labels, self._outside, self._tracer)
        for tensor in results_in([args, kwargs]):
            self._outside.watch_for_writes(tensor)
        output = self._heard_by(script, call, args, kwargs)
        self._lines, self._outputs = script.lines, _labels_of(output, labels)
        self._is_usable = script.is_usable and self._outside.are_unchanged()
        return output

    def _heard_by(self, listener: Script | Rehearsal, call: Call, args: Any, kwargs: Any) -> Any:
        watch = self._watch
        watch.listener = listener
        try:
            with listener:
                output = call(args, kwargs)
        except Exception:
            watch.doubt("A block has failed, perhaps because its calls were being followed.")
        finally:
            watch.listener = None
        if watch.has_compiled():
            watch.doubt("Dynamo has read a block together with the mode that follows it.")
        listener.end()
        return output


def as_list(output: Any) -> list[Any]:
    return list(output) if type(output) in (tuple, list) else [output]


def full_layout(tensor: Any) -> tuple[Any, ...] | None:
    """All that an op's memory depends on. None for a tensor that the tracer treats specially."""
    if not isinstance(tensor, Phantom):
        return None
    record = record_of(tensor)
    place = record.residence and (record.residence.current().reason, record.residence.card)
    autograd = tensor.requires_grad, torch_internals.is_view(tensor)
    return type(tensor), layout_of(tensor), record.version.nbytes, place, autograd


def _weight_layouts(weights: list[torch.Tensor]) -> list[Any]:
    with torch_internals.without_functions():
        layouts = ((item, full_layout(local_part(item))) for item in weights)
        return [layout and (layout, item.shape, item.requires_grad) for item, layout in layouts]


def _labels(weights: list[torch.Tensor], args: Any, kwargs: Any) -> dict[int, Label]:
    """Those that a block starts with."""
    given = {"weight": weights, "argument": results_in([args, kwargs])}
    return {id(item): (kind, at) for kind, items in given.items() for at, item in enumerate(items)}


def _labels_of(output: Any, labels: dict[int, Label]) -> list[Any]:
    return [
        labels.get(id(item), ("outside", id(item)))
        if isinstance(item, torch.Tensor)
        else ("other", type(item))
        for item in as_list(output)
    ]


@contextmanager
def _around_forward(module: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside the module's hooks, call ``replacement(call, args, kwargs)``."""
    state = vars(module)
    forward = state["forward"]

    def call(args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    state["forward"] = lambda *args, **kwargs: replacement(call, args, kwargs)
    try:
        yield
    finally:
        state["forward"] = forward
