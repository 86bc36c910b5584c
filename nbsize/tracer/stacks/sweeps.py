"""Takes a forward through one stack: traces four of its units, and rehearses the others.

The hidden state passes over the blocks that are left out, so the trace is that of a model whose
stack has only those four. Between blocks the model holds a stand-in that carries it.
"""

import dataclasses
import weakref
from collections import defaultdict
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.rehearsing import context
from nbsize.libraries.quirks import results_in
from nbsize.readers.tree import owned_parameters
from nbsize.tracer.stacks.finding import Block, Stack, units_of
from nbsize.tracer.stacks.patterns import Call, Pattern, as_list, full_layout
from nbsize.tracer.stacks.scripts import Outside
from nbsize.tracer.stacks.stand_ins import Moment, StandIn, end_alike, new_stand_in
from nbsize.tracer.stacks.watching import Watch
from nbsize.tracer.storage import record_of


class Sweeps:
    """A forward goes through the stack once, and each such sweep has patterns of its own."""

    def __init__(self, stack: Stack, blocks: list[Block], watch: Watch) -> None:
        self.stack, self._blocks, self._watch = stack, blocks, watch
        #: Whether the model has been given a stand-in. From then on, any difference is a doubt.
        self.is_shortened = False
        self._has_given_up = False
        self._next = 0
        #: Set while blocks are being left out.
        self._frees_so_far: int | None = None
        #: For blocks that must agree: each one's number, and when its stand-ins were let go of.
        self._ends: dict[Any, list[tuple[int, list[Moment | None]]]] = defaultdict(list)
        self._start_sweep()

    def call(self, index: int, traced: Call, untraced: Call, args: Any, kwargs: Any) -> Any:
        unit, place_in_unit = divmod(index, self.stack.unit_length)
        is_traced = unit in self.stack.traced or index >= len(self._blocks)
        if torch_internals.is_in_backward() and self.is_shortened and not is_traced:
            self._watch.doubt("Backward calls a block that was left out.")
        if self._has_given_up or torch_internals.is_in_backward() or index >= len(self._blocks):
            return traced(args, kwargs)
        self._watch.entered += 1
        if not index:
            self._start_sweep()
        carried = self._carried_in(args, kwargs)
        if flaw := self._flaw_in_the_loop(index) or self._flaw_in(index, [args, kwargs], carried):
            self._give_up(flaw)
            return traced(args, kwargs)
        block, recorder = self._blocks[index], self._watch.tracer.recorder
        if self._frees_so_far not in (None, recorder.unrecorded_frees):
            self._watch.doubt("A tensor is freed while the blocks that were left out would run.")
        self._frees_so_far = None if is_traced else recorder.unrecorded_frees
        if not is_traced:
            output, ends = self._patterns[place_in_unit].rehearse(block, untraced, args, kwargs)
            self._ends[self._sweep, place_in_unit, "inner"].append((self._watch.entered, ends))
        elif unit == 1:
            self._patterns.append(pattern := Pattern(self._watch, self._outside))
            output = pattern.learn(block, traced, *_as_phantoms(args, kwargs))
            if not pattern.can_carry(list(carried)):
                self._give_up("A block does something that a rehearsal cannot follow.")
                return output
        else:
            output = traced(*_as_phantoms(args, kwargs))
        if 0 < unit < len(self.stack.names) - 1:
            output = self._behind_stand_ins(place_in_unit, output, carried)
        self._hand_on(index, output)
        return output

    def inner_weights(self) -> list[list[torch.Tensor]]:
        """For each unit but the first and the last."""
        units = units_of(self._blocks, self.stack.unit_length)[1:-1]
        return [[item for _, item in owned_parameters(unit)] for unit in units]

    def check(self) -> None:
        """Call it after the last step."""
        if self._next:
            self._watch.doubt("A forward did not call every block.")
        for blocks in self._ends.values():
            numbers, ends = zip(*blocks, strict=True)
            for same_tensor in zip(*ends, strict=True):
                if not end_alike(list(zip(numbers, same_tensor, strict=True))):
                    self._watch.doubt("One block's tensor is kept for longer than another's.")

    def close(self) -> None:
        self._blocks = []
        self._start_sweep()

    def _start_sweep(self) -> None:
        self._sweep = object()
        self._patterns: list[Pattern] = []
        self._outside = Outside()
        #: By their place among the last block's outputs, the tensors that the next one may get.
        self._handed_on: dict[int, weakref.ref[torch.Tensor]] = {}
        #: By the same places, the layouts of the hidden state.
        self._layouts: dict[int, Any] = {}
        self._ops_so_far = 0
        self._frees_so_far = None
        #: For each block of the unit, the tensors that it is given.
        self._given: dict[int, list[Any]] = {}

    def _give_up(self, reason: str) -> None:
        """Trace the rest of the blocks. It costs nothing as long as no stand-in is about."""
        if self.is_shortened:
            self._watch.doubt(reason)
        self._has_given_up = True

    def _flaw_in_the_loop(self, index: int) -> str | None:
        if index != self._next or self._watch.listener is not None:
            return "The blocks are not called in order."
        if index and self._watch.tracer.op_count != self._ops_so_far:
            return "The model runs ops between its blocks."
        if self._watch.has_compiled() or context.packing_hook() or context.are_ops_rewritten():
            return "A block is called under a compiler, a transform or hooks on saved tensors."
        return None

    def _flaw_in(self, index: int, arguments: Any, carried: dict[int, torch.Tensor]) -> str | None:
        """After the first unit, every block must get the same tensors but for the hidden state."""
        if index < self.stack.unit_length:
            return None
        places = {id(item): place for place, item in carried.items()}
        with torch_internals.without_functions():
            layouts = {place: full_layout(_as_phantom(item)) for place, item in carried.items()}
            tensors = results_in(arguments)
            others = (item for item in tensors if id(item) not in places)
            if not self.is_shortened and any(item.requires_grad for item in others):
                self._leave_last_unit_outside()
        self._layouts = self._layouts or layouts
        if not layouts or layouts != self._layouts or None in layouts.values():
            return "The blocks do not hand on a hidden state of one shape."
        if not all(record_of(_as_phantom(item)).version.from_weights for item in carried.values()):
            return "The blocks hand on a value that is known, and that each of them may change."
        # A tensor gives the same weak reference each time, and a place is a small int.
        given = [places.get(id(item), weakref.ref(item)) for item in tensors]
        usual = self._given.setdefault(index % self.stack.unit_length, given)
        if list(map(id, given)) != list(map(id, usual)):
            return "The blocks are not given the same tensors."
        return None

    def _leave_last_unit_outside(self) -> None:
        """Blocks that share a tensor sum its gradients, and the first sum is unlike the rest."""
        self.stack = dataclasses.replace(self.stack, names=self.stack.names[:-1])
        self._blocks = self._blocks[: -self.stack.unit_length]

    def _carried_in(self, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        """The arguments that the block before has returned, by their place among its outputs."""
        given = {id(item) for item in (*args, *kwargs.values())}
        outputs = {place: reference() for place, reference in self._handed_on.items()}
        return {at: item for at, item in outputs.items() if item is not None and id(item) in given}

    def _behind_stand_ins(
        self, place_in_unit: int, output: Any, carried: dict[int, torch.Tensor]
    ) -> Any:
        """A traced block gets them too, to show that the model keeps its outputs like the others.

        The model may hold a block's outputs until the next block returns. So each stand-in takes
        over from the one before it, and the last traced outputs live until a traced block is next.
        """
        if not self.is_shortened:
            self._watch.note_middle(*(self.stack.names[unit] for unit in self.stack.traced[2:]))
        self.is_shortened = True
        outputs = as_list(output)
        ends: list[Moment | None] = []
        for place in self._patterns[place_in_unit].new_outputs:
            if type(made := outputs[place]) is StandIn:
                stand_in, before = made, self._handed_on.get(place)
                stand_in.kept = None if before is None else getattr(before(), "kept", None)
                stand_in.ends, stand_in.index_in_ends = ends, len(ends)
                ends.append(None)
            else:
                stand_in = outputs[place] = new_stand_in(self._watch, ends)
                stand_in.kept = made
            stand_in.carried = stand_in.kept if place in carried else None
        self._ends[self._sweep, place_in_unit, "output"].append((self._watch.entered, ends))
        return type(output)(outputs) if type(output) in (tuple, list) else outputs[0]

    def _hand_on(self, index: int, output: Any) -> None:
        self._next = (index + 1) % len(self._blocks)
        self._ops_so_far = self._watch.tracer.op_count
        outputs = enumerate(as_list(output))
        self._handed_on = {
            place: weakref.ref(item) for place, item in outputs if isinstance(item, torch.Tensor)
        }


def _as_phantom(value: Any) -> Any:
    return value.carried if type(value) is StandIn and value.carried is not None else value


def _as_phantoms(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_as_phantom, args)), {key: _as_phantom(item) for key, item in kwargs.items()}
