"""Writes down the torch calls of a traced block, and rehearses another block against them.

In a rehearsal the block's own Python runs, with its hooks and its branches. No op runs: each torch
call is compared with the script, and gets stand-ins for the tensors that it would return.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from nbsize.introspect.rehearsing import context
from nbsize.introspect.torch_internals import next_node_number, without_functions
from nbsize.records.trace import SourceLine
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.phantom import Phantom, records_in
from nbsize.tracer.position import source_line
from nbsize.tracer.stacks.finding import is_library_state
from nbsize.tracer.stacks.stand_ins import Moment, new_stand_in
from nbsize.tracer.stacks.watching import Watch
from nbsize.tracer.storage import Version

#: Which tensor it is, in terms that hold for every block, such as ``("weight", 3)``.
Label = tuple[str, int]

_PLAIN = frozenset(
    {int, str, type(None), type(...), torch.Size, torch.dtype, torch.device, torch.layout}
    | {torch.memory_format}
)
#: These go with their type, since 1, 1.0 and True are equal but promote differently.
_NUMBERS = frozenset({float, bool, complex})
#: Stochastic depth calls these with another rate in each block.
_ONLY_SCALE = frozenset({"bernoulli_", "div", "div_", "mul", "mul_"})
_NEW = object()


class _Unfollowable(Exception):
    """A call that could act differently in another block without looking different."""


class _Given(NamedTuple):
    """A result that is one of the call's own tensors, as from an in-place op."""

    position: int


class _Several(NamedTuple):
    kind: type
    items: list[Any]


class Line(NamedTuple):
    """One torch call."""

    function: Callable[..., Any]
    arguments: list[Any]
    #: Both are None for a call that returns no tensor.
    source: SourceLine | None
    circumstances: list[Any] | None
    result: Any


class Outside:
    """Labels the tensors that all blocks are given, such as a mask, without keeping them alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], Label]] = {}
        self._versions: list[Version] = []
        self._numbers = itertools.count()

    def label(self, tensor: torch.Tensor) -> Label:
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor:
            if not isinstance(tensor, Phantom):
                raise _Unfollowable
            known = self._known[id(tensor)] = weakref.ref(tensor), ("outside", next(self._numbers))
            self.watch_for_writes(tensor)
        return known[1]

    def watch_for_writes(self, tensor: torch.Tensor) -> None:
        with without_functions():
            self._versions += [record.version for record in records_in(tensor)]

    def are_unchanged(self) -> bool:
        """A block that is left out would not repeat the write."""
        return all(item.current or not (item.holder and item.holder()) for item in self._versions)


class _Following(TorchFunctionMode):
    def __init__(self, labels: dict[int, Label], outside: Outside) -> None:
        super().__init__()
        #: By identity. A tensor that takes over a dead one's identity takes over its entry too.
        self.labels = labels
        self._outside = outside
        self._packing_hooks: list[Any] = [None]

    def freeze(self, values: Iterable[Any], given: list[torch.Tensor]) -> list[Any]:
        """Arguments in a form that is equal for every block. Their tensors go into ``given``."""
        frozen: list[Any] = []
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                frozen.append(value)
            elif isinstance(value, torch.Tensor):
                given.append(value)
                frozen.append(self.labels.get(id(value)) or self._outside.label(value))
            elif kind in _NUMBERS:
                frozen.append((kind, value))
            elif kind is tuple or kind is list:
                frozen.append((kind, self.freeze(value, given)))
            elif kind is slice:
                frozen.append((kind, self.freeze((value.start, value.stop, value.step), given)))
            elif is_library_state(value):
                frozen.append((kind, *vars(value), self.freeze(vars(value).values(), given)))
            else:
                raise _Unfollowable
        return frozen

    def _arguments(self, args: Any, kwargs: Any, given: list[torch.Tensor]) -> list[Any]:
        frozen = self.freeze(args, given)
        return [frozen, *kwargs, self.freeze(kwargs.values(), given)] if kwargs else frozen

    def _circumstances(self) -> list[Any]:
        hook = context.packing_hook()
        if hook not in self._packing_hooks:
            if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
                raise _Unfollowable
            self._packing_hooks.append(hook)
        if context.are_ops_rewritten():
            raise _Unfollowable
        return [self._packing_hooks.index(hook), context.switches()]


class Script(_Following):
    """While it is on, it passes each torch call on and writes it down."""

    def __init__(self, labels: dict[int, Label], outside: Outside, tracer: Tracer) -> None:
        super().__init__(labels, outside)
        self.lines: list[Line] = []
        #: False once the block has done something that a rehearsal could not check.
        self.is_usable = True
        self._tracer = tracer
        self._made = 0
        self._reached = _progress(tracer)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given: list[torch.Tensor] = []
        arguments = None
        if self.is_usable and _progress(self._tracer) == self._reached:
            with suppress(_Unfollowable):
                arguments = self._arguments(args, kwargs, given)
        # It stays so if the call raises, and the block catches that.
        self.is_usable = False
        result = func(*args, **(kwargs or {}))
        if arguments is not None:
            with suppress(_Unfollowable):
                self._write(func, arguments, given, result)
                self.is_usable, self._reached = True, _progress(self._tracer)
        return result

    def end(self) -> None:
        self.is_usable &= _progress(self._tracer) == self._reached
        self._packing_hooks.clear()

    def _write(
        self, func: Callable[..., Any], arguments: list[Any], given: list[torch.Tensor], result: Any
    ) -> None:
        outline = self._outline(result, given)
        if _progress(self._tracer) == self._reached and outline is result:
            self.lines.append(Line(func, arguments, None, None, outline))
        else:
            source = source_line(sys._getframe(2))
            self.lines.append(Line(func, arguments, source, self._circumstances(), outline))

    def _outline(self, result: Any, given: list[torch.Tensor]) -> Any:
        kind = type(result)
        if kind in _PLAIN or kind in _NUMBERS:
            return result
        if isinstance(result, torch.Tensor):
            for position, tensor in enumerate(given):
                if tensor is result:
                    return _Given(position)
            if kind is not Phantom:
                raise _Unfollowable
            self.labels[id(result)] = "made", self._made
            self._made += 1
            return _NEW
        if kind in (tuple, list) or hasattr(kind, "n_fields"):
            return _Several(kind, [self._outline(item, given) for item in result])
        raise _Unfollowable


class Rehearsal(_Following):
    def __init__(
        self, labels: dict[int, Label], outside: Outside, lines: list[Line], watch: Watch
    ) -> None:
        super().__init__(labels, outside)
        #: For each stand-in that it has made, when the block let go of it.
        self.ends: list[Moment | None] = []
        self._lines, self._watch = lines, watch
        self._reached = _progress(watch.tracer)
        watch.calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        watch = self._watch
        given: list[torch.Tensor] = []
        try:
            function, arguments, source, circumstances, result = self._lines[watch.calls]
            actual = self._arguments(args, kwargs, given)
            if function != func or (
                actual != arguments and not _differ_in_scale(func, actual, arguments)
            ):
                self._differs()
            if circumstances and (
                source != source_line(sys._getframe(1)) or circumstances != self._circumstances()
            ):
                self._differs()
        except (IndexError, _Unfollowable):
            self._differs()
        watch.calls += 1
        if not given and not circumstances:
            # It only sets or reads torch's state, as `no_grad` does.
            return func(*args, **(kwargs or {}))
        return self._result(result, given)

    def end(self) -> None:
        if self._watch.calls != len(self._lines) or _progress(self._watch.tracer) != self._reached:
            self._differs()

    def _result(self, outline: Any, given: list[torch.Tensor]) -> Any:
        if outline is _NEW:
            made = new_stand_in(self._watch, self.ends)
            self.labels[id(made)] = "made", made.index_in_ends
            return made
        if type(outline) is _Given:
            return given[outline.position]
        if type(outline) is _Several:
            return outline.kind([self._result(item, given) for item in outline.items])
        return outline

    def _differs(self) -> NoReturn:
        self._watch.doubt("A block makes other torch calls than the one that was traced.")


def _differ_in_scale(function: Callable[..., Any], *calls: list[Any]) -> bool:
    """Whether two calls differ only in a float on which no memory depends."""
    first, second = (
        [float if type(item) is tuple and item[0] is float else item for item in call]
        for call in calls
    )
    return getattr(function, "__name__", "") in _ONLY_SCALE and first == second


def _progress(tracer: Tracer) -> tuple[int, int]:
    """It changes with any op, kernel or autograd node, also one that no torch call shows."""
    return tracer.op_count, next_node_number()
