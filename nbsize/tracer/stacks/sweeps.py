"""Takes a forward through one stack: traces four of its units, and rehearses the others.

The hidden state passes over the blocks that are left out, so the trace is that of a model whose
stack has only those four. Between blocks the model holds a stand-in that carries it.
"""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.rehearsing import context
from nbsize.libraries.quirks import results_in
from nbsize.tracer.compiled.compiler import Compiler
from nbsize.tracer.op_cache import layout_of
from nbsize.tracer.phantom import Phantom
from nbsize.tracer.stacks.finding import Block, Stack, tensors_of
from nbsize.tracer.stacks.scripts import Label, Outside, Rehearsal, Script
from nbsize.tracer.stacks.stand_ins import (
    BETWEEN,
    Moment,
    StandIn,
    Watch,
    end_alike,
    new_stand_in,
)
from nbsize.tracer.storage import record_of

#: ``call(args, kwargs)`` runs a block.
Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclasses.dataclass
class _Pattern:
    """How one block of the unit ran when it was traced."""

    lines: Any
    weights: list[Any]
    #: The labels of its outputs.
    outputs: list[Any]
    ops: int


class Sweeps:
    """A forward goes through the stack once, and each such sweep has scripts of its own."""

    def __init__(self, stack: Stack, blocks: list[Block], watch: Watch, compiler: Compiler) -> None:
        self.stack, self._blocks = stack, blocks
        #: Whether the model has been given a stand-in. From then on, any difference is a doubt.
        self.is_shortened = False
        #: The mode that hears the calls of the block that is running, if one does.
        self.listener: Script | Rehearsal | None = None
        self._watch, self._tracer, self._compiler = watch, watch.tracer, compiler
        self._has_given_up = False
        self._next = 0
        #: Each tensor of a block that was left out, and whether it required grad then.
        self._idle: dict[int, tuple[torch.Tensor, bool]] = {}
        #: For blocks that must agree: each one's number, and when its stand-ins were let go of.
        self._ends: dict[Any, list[tuple[int, list[Moment | None]]]] = defaultdict(list)
        self._start_sweep()

    def _start_sweep(self) -> None:
        self._patterns: list[_Pattern] = []
        self._outside = Outside()
        #: By their place among the last block's outputs, the tensors that the next one must get.
        self._handed_on: dict[int, weakref.ref[torch.Tensor]] = {}
        self._layouts: dict[int, Any] = {}
        #: The identities of the other tensors that each block of the unit is given.
        self._given: dict[int, list[int]] = {}
        self._ops_so_far = 0
        self._sweep = object()

    def call(self, index: int, traced: Call, untraced: Call, args: Any, kwargs: Any) -> Any:
        unit = index // self.stack.unit_length
        if unit >= len(self.stack.names):
            return traced(args, kwargs)
        is_traced = unit in self.stack.traced
        if torch_internals.is_in_backward():
            if not is_traced and self.is_shortened:
                self._watch.doubt("Backward calls a block that was left out.")
            return traced(args, kwargs)
        self._watch.entered += 1
        if not self._has_given_up and (flaw := self._flaw_in_the_loop(index)):
            self._give_up(flaw)
        carried = self._carried_in(args, kwargs)
        if unit and not self._has_given_up and not self._is_usual(index, [args, kwargs], carried):
            self._give_up("The blocks are not given the same tensors.")
        if self._has_given_up:
            return traced(*_as_phantoms(args, kwargs))
        if not is_traced:
            output = self._rehearse(index, untraced, args, kwargs, carried)
        elif unit == 1:
            output = self._write_script(index, traced, *_as_phantoms(args, kwargs), carried)
        else:
            output = traced(*_as_phantoms(args, kwargs))
        if self._has_given_up:
            return output
        if is_traced and unit in self.stack.traced[1:3]:
            output = self._behind_stand_ins(index, output)
        self._hand_on(index, output)
        return output

    def check(self) -> None:
        """Call it while the twin is still alive, after its last step."""
        if self._next:
            self._watch.doubt("A forward did not call every block.")
        for blocks in self._ends.values():
            numbers, ends = zip(*blocks, strict=True)
            for same_tensor in zip(*ends, strict=True):
                if not end_alike(list(zip(numbers, same_tensor, strict=True))):
                    self._watch.doubt("One block's tensor is kept for longer than another's.")
        for tensor, required_grad in self._idle.values():
            record = record_of(tensor)
            is_idle = (
                record.is_unread and not record.has_views and tensor.requires_grad == required_grad
            )
            if not is_idle or context.has_gradient_hooks(tensor):
                self._watch.doubt("A weight of a block that was left out is used elsewhere.")

    def close(self) -> None:
        self._blocks, self._idle = [], {}
        self._start_sweep()

    def _give_up(self, reason: str) -> None:
        if self.is_shortened:
            self._watch.doubt(reason)
        self._has_given_up = True

    def _flaw_in_the_loop(self, index: int) -> str | None:
        if index != self._next or self.listener is not None:
            return "The blocks are not called in order."
        if not index:
            self._start_sweep()
        elif self._tracer.op_count != self._ops_so_far:
            return "The model runs ops between its blocks."
        if self._compiler.was_called or context.packing_hook() or context.are_ops_rewritten():
            return "A block is called under a compiler, a transform or hooks on saved tensors."
        return None

    def _carried_in(self, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        """The arguments that the block before has returned, by their place among its outputs."""
        given = {id(item) for item in (*args, *kwargs.values())}
        outputs = {place: reference() for place, reference in self._handed_on.items()}
        return {
            place: item for place, item in outputs.items() if item is not None and id(item) in given
        }

    def _is_usual(self, index: int, arguments: Any, carried: dict[int, torch.Tensor]) -> bool:
        """Whether it gets a hidden state of the usual layout, and otherwise the usual tensors."""
        with torch_internals.without_functions():
            layouts = {place: _layout(_as_phantom(item)) for place, item in carried.items()}
            own = set(map(id, carried.values()))
            others = [item for item in results_in(arguments) if id(item) not in own]
            if not self.is_shortened and any(item.requires_grad for item in others):
                self._leave_last_unit_outside()
        self._layouts = self._layouts or layouts
        identities = list(map(id, others))
        if self._given.setdefault(index % self.stack.unit_length, identities) != identities:
            return False
        return bool(layouts) and layouts == self._layouts and None not in layouts.values()

    def _leave_last_unit_outside(self) -> None:
        """Blocks that share a tensor sum its gradients, and the first sum is unlike the rest."""
        self.stack = dataclasses.replace(self.stack, names=self.stack.names[:-1])
        self._blocks = self._blocks[: -self.stack.unit_length]

    def _labels(
        self, index: int, carried: dict[int, torch.Tensor]
    ) -> tuple[dict[int, Label], list[torch.Tensor], list[Any]]:
        """The labels that a block starts with, and its own tensors with their layouts."""
        weights = tensors_of(self._blocks[index])
        labels = {id(item): ("weight", number) for number, item in enumerate(weights)}
        labels |= {id(item): ("carried", place) for place, item in carried.items()}
        with torch_internals.without_functions():
            return labels, weights, [_layout(item) for item in weights]

    def _write_script(
        self, index: int, call: Call, args: Any, kwargs: Any, carried: dict[int, torch.Tensor]
    ) -> Any:
        carried = {place: _as_phantom(item) for place, item in carried.items()}
        labels, _, layouts = self._labels(index, carried)
        values = self._tracer.recorder.values
        reads, ops = values.count, self._tracer.op_count
        script = Script(labels, self._outside, self._tracer)
        output = self._heard_by(script, call, args, kwargs)
        outputs = _labels_of(output, labels)
        is_plain = None not in layouts and values.count == reads and self._outside.are_unchanged()
        are_new = all(
            outputs[place : place + 1] and outputs[place][0] == "made" for place in carried
        )
        if not (script.is_usable and is_plain and are_new):
            self._give_up("A block does something that a rehearsal cannot follow.")
        self._patterns.append(_Pattern(script.lines, layouts, outputs, self._tracer.op_count - ops))
        return output

    def _rehearse(
        self, index: int, call: Call, args: Any, kwargs: Any, carried: dict[int, torch.Tensor]
    ) -> Any:
        watch, events = self._watch, self._tracer.recorder.trace.events
        place_in_unit = index % self.stack.unit_length
        pattern = self._patterns[place_in_unit]
        labels, weights, layouts = self._labels(index, carried)
        if layouts != pattern.weights:
            watch.doubt("The weights of two blocks differ.")
        self._idle |= {
            id(item): (item, layout[-1]) for item, layout in zip(weights, layouts, strict=True)
        }
        length = len(events)
        rehearsal = Rehearsal(labels, self._outside, pattern.lines, watch)
        try:
            output = self._heard_by(rehearsal, call, args, kwargs)
        finally:
            watch.calls = BETWEEN
        if _labels_of(output, labels) != pattern.outputs or len(events) != length:
            watch.doubt("A block returns other tensors than the one that was traced.")
        self._tracer.op_count += pattern.ops
        self._tracer.check_in()
        ends, outputs = rehearsal.ends, _as_list(output)
        handed_on: list[Moment | None] = []
        for place, item in carried.items():
            # Its end is compared with those of the traced blocks' outputs too.
            stand_in = outputs[place]
            stand_in.carried, stand_in.ends = _as_phantom(item), handed_on
            stand_in.index_in_ends = len(handed_on)
            handed_on.append(None)
        self._ends[self._sweep, place_in_unit, "inner"].append((watch.entered, ends))
        self._ends[self._sweep, place_in_unit, "output"].append((watch.entered, handed_on))
        return output

    def _heard_by(self, listener: Script | Rehearsal, call: Call, args: Any, kwargs: Any) -> Any:
        self.listener = listener
        try:
            with listener:
                output = call(args, kwargs)
        except Exception:
            self._watch.doubt("A block has failed, perhaps because its calls were being followed.")
        finally:
            self.listener = None
        if self._compiler.was_called:
            self._watch.doubt("Dynamo has read a block together with the mode that follows it.")
        listener.end()
        return output

    def _behind_stand_ins(self, index: int, output: Any) -> Any:
        """Stand-ins show whether the model keeps this block's output as it keeps the others'."""
        self.is_shortened = True
        outputs = _as_list(output)
        ends: list[Moment | None] = []
        for place in self._layouts:
            stand_in = new_stand_in(self._watch, ends)
            stand_in.carried, outputs[place] = outputs[place], stand_in
        key = self._sweep, index % self.stack.unit_length, "output"
        self._ends[key].append((self._watch.entered, ends))
        return type(output)(outputs) if type(output) in (tuple, list) else outputs[0]

    def _hand_on(self, index: int, output: Any) -> None:
        self._next = (index + 1) % len(self._blocks)
        self._ops_so_far = self._tracer.op_count
        outputs = enumerate(_as_list(output))
        self._handed_on = {
            place: weakref.ref(item) for place, item in outputs if isinstance(item, torch.Tensor)
        }


def _as_list(output: Any) -> list[Any]:
    return list(output) if type(output) in (tuple, list) else [output]


def _labels_of(output: Any, labels: dict[int, Label]) -> list[Any]:
    return [
        labels.get(id(item), ("outside", id(item)))
        if isinstance(item, torch.Tensor)
        else ("other", type(item))
        for item in _as_list(output)
    ]


def _layout(tensor: Any) -> tuple[Any, ...] | None:
    """All that an op's memory depends on. None for a tensor that the tracer treats specially."""
    if not isinstance(tensor, Phantom) or context.has_gradient_hooks(tensor):
        return None
    record = record_of(tensor)
    place = record.residence and (record.residence.current().reason, record.residence.card)
    is_view = torch_internals.is_view(tensor)
    return (
        layout_of(tensor),
        record.version.nbytes,
        place,
        type(tensor),
        is_view,
        tensor.requires_grad,
    )


def _as_phantom(value: Any) -> Any:
    return value.carried if type(value) is StandIn and value.carried is not None else value


def _as_phantoms(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_as_phantom, args)), {key: _as_phantom(item) for key, item in kwargs.items()}
