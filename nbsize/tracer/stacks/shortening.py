"""Shortens the deep stacks of one twin, and expands its trace once the run is over."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nbsize.introspect import function_modes, torch_internals
from nbsize.introspect.distributed_internals import is_fully_sharded
from nbsize.introspect.patching import diverted
from nbsize.introspect.private_api import STACKS
from nbsize.introspect.rehearsing import context
from nbsize.readers.tree import Node, owned_parameters
from nbsize.records.trace import UNBOUNDED, Multiple, Trace
from nbsize.tracer.compiled.compiler import Compiler
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.kernels.allowances import Allowance
from nbsize.tracer.layer_calls import CallTracker
from nbsize.tracer.stacks import optimizers
from nbsize.tracer.stacks.expansion import Expansion
from nbsize.tracer.stacks.finding import Block, Stack, stacks_in, tensors_of
from nbsize.tracer.stacks.periods import ShortTrace
from nbsize.tracer.stacks.sweeps import Sweeps
from nbsize.tracer.stacks.watching import Doubt, Watch

#: What their autograd functions do depends on nothing but the arguments.
_PURE_FUNCTIONS = ("liger_kernel.", "bitsandbytes.")
_HOOKS_OF_FSDP = 2


class Shortening:
    def __init__(self, tracer: Tracer, calls: CallTracker, compiler: Compiler) -> None:
        self._tracer, self._calls, self._trace = tracer, calls, tracer.recorder.trace
        self._watch = Watch(tracer, lambda: compiler.was_called)
        self._stacks: list[Sweeps] = []
        self._classes_of_weights: set[type] = set()

    @property
    def has_left_out(self) -> bool:
        """Whether the run has left a block out, or has gone wrong in trying to."""
        return bool(self._shortened() or self._watch.reason)

    def start(self, nodes: list[Node]) -> None:
        """Call it when the twin is ready for its first step."""
        if STACKS.missing:
            return
        with torch_internals.without_functions():
            stacks = stacks_in(nodes)
            # A hook on any weight may read the gradients of them all.
            if not stacks or any(context.has_gradient_hooks(p) for _, p in owned_parameters(nodes)):
                return
        for stack, blocks in stacks:
            if self._tracer.recorder.has_ranks and not all(map(_is_plain_fsdp_unit, blocks)):
                continue
            self._stacks.append(sweeps := Sweeps(stack, blocks, self._watch))
            unit = blocks[: stack.unit_length]
            self._classes_of_weights |= {type(item) for block in unit for item in tensors_of(block)}
            for index, block in enumerate(blocks):
                self._calls.detours[block[0].name] = functools.partial(sweeps.call, index)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Listens for what torch shows to no mode, such as the call of an autograd function."""

        def apply(cls: type, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_pure = cls.__module__.startswith(_PURE_FUNCTIONS)
            return (
                self._as_one_call(original, *args, **kwargs)
                if is_pure
                else original(*args, **kwargs)
            )

        with ExitStack() as stack:
            if self._stacks:
                stack.enter_context(self._watch.over_gradients(self._classes_of_weights))
                stack.enter_context(context.applying_functions(apply))
                # It decides on the fast paths of torch's transformer layers.
                stack.enter_context(
                    diverted(torch.overrides, "has_torch_function", self._as_one_call)
                )
            try:
                yield
            except Doubt as doubt:
                # Its frames refer to the twin, which would outlive the run.
                doubt.__traceback__ = doubt.__context__ = None
                raise Doubt(*doubt.args) from None

    def _as_one_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        listener = self._watch.listener
        if listener is None or not function_modes.is_on_top(listener):
            return function(*args, **kwargs)
        with function_modes.without(listener):
            return listener.__torch_function__(function, (), args, kwargs)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for sweeps in self._shortened():
            if not optimizers.steps_each_apart(optimizer):
                self._watch.doubt("The optimizer may keep one tensor for several parameters.")
            if not optimizers.steps_alike(optimizer, sweeps.inner_weights()):
                self._watch.doubt("The optimizer does not treat all blocks alike.")

    def with_the_rest(self, layers: Iterable[str]) -> list[str]:
        """These layers, with each block that was left out taking after the traced ones."""
        found = list(layers)
        for stack in (sweeps.stack for sweeps in self._shortened()):
            names, given = stack.names, set(found)
            others = [own for unit, own in enumerate(names) if unit not in stack.traced]
            places = [place for place, name in enumerate(names[1]) if name in given]
            given.difference_update(*others)
            found = [name for name in found if name in given]
            found += [own[place] for own in others for place in places]
        return found

    def finish(self, *, has_hub_kernels: bool) -> None:
        """Call it after the last step, while the twin is still alive."""
        if not self._shortened():
            return
        if has_hub_kernels or self._trace.on_other_cards or self._trace.skipped:
            self._watch.doubt("A note was worked out from the short trace.")
        recorder = self._tracer.recorder
        if recorder.values.has_read_results or recorder.was_asked_for_bytes:
            self._watch.doubt("The step reads values that the missing blocks would change.")
        for sweeps in self._shortened():
            sweeps.check()
        self._watch.check_idle()

    def close(self) -> None:
        """Let go of the twin."""
        self._watch.close()
        for sweeps in self._stacks:
            sweeps.close()

    def whole_trace(self) -> tuple[Trace, dict[int, Allowance]]:
        """The trace with every block in it, and its allowances."""
        trace, allowances = self._trace, self._tracer.allowances
        if self._watch.reason:
            raise Doubt(self._watch.reason)
        for sweeps in self._shortened():
            if any(map(_is_in_bytes, trace.assumptions.values())):
                raise Doubt("A margin was worked out from the short trace.")
            trace, allowances = _expanded(trace, allowances, sweeps.stack)
        return trace, allowances

    def _shortened(self) -> list[Sweeps]:
        return [sweeps for sweeps in self._stacks if sweeps.is_shortened]


def _is_plain_fsdp_unit(block: Block) -> bool:
    """A block that is left out skips its hooks, so it must have only FSDP's."""
    module = block[0].module
    return is_fully_sharded(module) and context.count_hooks(module) == _HOOKS_OF_FSDP


def _is_in_bytes(could_add: float) -> bool:
    return 0 < could_add < UNBOUNDED and not isinstance(could_add, Multiple)


def _expanded(
    trace: Trace, allowances: dict[int, Allowance], stack: Stack
) -> tuple[Trace, dict[int, Allowance]]:
    on_host, streams = trace.on_host, trace.streams
    tags = {
        at: (at in on_host, streams.get(at), allowances.get(at))
        for at in (*on_host, *streams, *allowances)
    }
    short = ShortTrace(trace.events, stack.names, stack.traced)
    short.check_units(tags)
    expansion = Expansion(short)
    tagged = [(new, old) for new, old in enumerate(expansion.origins) if old in tags]
    whole = dataclasses.replace(
        trace,
        events=expansion.events,
        on_host={new for new, old in tagged if old in on_host},
        streams={new: streams[old] for new, old in tagged if old in streams},
    )
    return whole, {new: allowances[old] for new, old in tagged if old in allowances}
