"""Follows the calls of the layers: which is running, what it reads and what it returns."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.parametrize import ParametrizationList

from nbsize.introspect import torch_internals
from nbsize.introspect.modules import overridden, override
from nbsize.introspect.tensors import logical_bytes, stored_parts
from nbsize.libraries.quirks import results_in
from nbsize.readers.tree import Node
from nbsize.records.calls import Output, describe_call
from nbsize.records.inventory import Shape
from nbsize.records.trace import LayerCall
from nbsize.tracer.phantom import Phantom
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.storage import record_of

#: Dynamo still meets a wrapper that other code has wrapped in turn, or has kept.
_is_read_by_dynamo = torch.compiler.is_dynamo_compiling


@dataclass(slots=True)
class _OpenCall:
    layer: str
    #: Entered by ``module(...)``, whose own ``forward`` is then not a second call.
    awaits_forward: bool
    is_leaf: bool = True


@dataclass(frozen=True)
class Failure:
    """The innermost layer that an exception passed through, and the inputs it had."""

    error: Exception
    layer: str
    inputs: list[tuple[Shape, torch.dtype]]


class CallTracker:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        #: Whether to fill in the trace's ``calls``. One pass of each model is enough.
        self.describing = False
        self.called: set[str] = set()
        #: The outermost layers that backward has run again.
        self.recomputed: dict[str, None] = {}
        self.failure: Failure | None = None
        #: By the identity of each module, its layer.
        self.names: dict[int, str] = {}
        #: For each module that reports its calls: its variables, ours, and what ours replaced.
        self._attached: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        #: By layer, what makes its calls, as ``detour(traced, untraced, args, kwargs)``. Each of
        #: the first two takes ``(args, kwargs)``. The second reports no call, not even of a child.
        self.detours: dict[str, Callable[..., Any]] = {}
        self._is_muted = False
        self._calls: list[_OpenCall] = []
        #: Parametrizations, which compute a layer's weight and leave that layer a leaf.
        self._weight_makers: set[str] = set()

    def introduce(self, nodes: list[Node]) -> None:
        """Learn which layers are special. Their calls must then be made through ``call``."""
        scripted = {node.name for node in nodes if isinstance(node.module, torch.jit.ScriptModule)}
        for node in nodes:
            self.names[id(node.module)] = node.name
            if node.parent in scripted:
                self.recorder.trace.hidden_layers.add(node.name)
            if isinstance(node.module, ParametrizationList):
                self._weight_makers.add(node.name)

    def attach(self, nodes: list[Node]) -> None:
        """Change the layers for good, so that they report their own calls. It is for a twin."""
        self.introduce(nodes)
        for node in nodes:
            state = vars(node.module)
            before = dict(state)
            torch_internals.wrap_call(node.module, functools.partial(self._wrap_call, node.name))
            if not isinstance(node.module, torch.jit.ScriptModule):
                # Some models call `layer.forward(x)`, which goes round `__call__`.
                forward = self._wrap_forward(node.name, node.module.forward)
                override(node.module, forward=forward)
            names = overridden(node.module)
            ours = {name: state[name] for name in names if state.get(name) is not before.get(name)}
            self._attached.append((state, ours, {n: before[n] for n in ours if n in before}))

    @contextmanager
    def detached(self) -> Iterator[None]:
        """The layers do not report their calls in this block, so that Dynamo can read them."""
        taken = self._take_wrappers_out()
        try:
            yield
        finally:
            for state, name, wrapper in taken:
                state[name] = wrapper

    def close(self) -> None:
        """A phantom that outlives the trace must not keep the twin alive."""
        self.failure = None
        # Without these cycles most twins are freed at once, which is far faster than collecting.
        self._take_wrappers_out()
        self._attached.clear()
        self.detours.clear()

    def _take_wrappers_out(self) -> list[tuple[dict[str, Any], str, Any]]:
        taken = []
        for state, ours, before in self._attached:
            for name, wrapper in ours.items():
                if state.get(name) is wrapper:
                    taken.append((state, name, state.pop(name)))
                    if name in before:
                        state[name] = before[name]
        return taken

    def call(
        self, layer: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        return self._run(_OpenCall(layer, False), function, args, kwargs)

    def note_inlined(self, layers: list[str]) -> None:
        """A compiled graph has done the work of these layers."""
        self.called.update(layers)
        if self._calls and not self._weight_makers.issuperset(layers):
            self._calls[-1].is_leaf = False

    def as_layer(self, weight: torch.Tensor, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function`` as the layer that owns ``weight``, for a part of a fused kernel."""
        running = self.recorder.position.layer
        layer = record_of(weight).layer if isinstance(weight, Phantom) else running
        if layer == running:
            return function(*args)
        return self.call(layer, function, args, {})

    def _wrap_call(self, layer: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def tracked(*args: Any, **kwargs: Any) -> Any:
            if _is_read_by_dynamo() or self._is_muted:
                return call(*args, **kwargs)
            return self._run(_OpenCall(layer, True), call, args, kwargs)

        return tracked

    def _wrap_forward(self, layer: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def tracked(*args: Any, **kwargs: Any) -> Any:
            if _is_read_by_dynamo() or self._is_muted:
                return forward(*args, **kwargs)
            if self._calls and self._calls[-1].layer == layer and self._calls[-1].awaits_forward:
                self._calls[-1].awaits_forward = False
                return forward(*args, **kwargs)
            return self.call(layer, forward, args, kwargs)

        # Libraries inspect the signature of `forward`, and patch it through its function.
        vars(tracked).update(__wrapped__=forward)
        if hasattr(forward, "__func__"):
            vars(tracked).update(__func__=forward.__func__)
        return tracked

    def _run(
        self, call: _OpenCall, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if (detour := self.detours.get(call.layer)) is None:
            return self._follow(call, function, args, kwargs)
        traced = functools.partial(self._follow, call, function)
        return detour(traced, functools.partial(self._muted, function), args, kwargs)

    def _muted(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        self._is_muted = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_muted = False

    def _follow(
        self, call: _OpenCall, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        position = self.recorder.position
        position.enter(call.layer)
        self.called.add(call.layer)
        if position.phase == "backward" and len(position.layers) == 1:
            self.recomputed[call.layer] = None
        is_described = self.describing and position.phase == "forward"
        inputs = _sources(args, kwargs) if is_described else []
        output = None
        if self._calls and call.layer not in self._weight_makers:
            self._calls[-1].is_leaf = False
        self._calls.append(call)
        try:
            output = function(*args, **kwargs)
        except Exception as error:
            # Checkpointing ends each recomputation by raising, which is no failure.
            known = self.failure is not None and self.failure.error is error
            if not known and position.phase != "backward":
                got = [(shape_of(tensor), tensor.dtype) for tensor in _tensors(args, kwargs)]
                self.failure = Failure(error, call.layer, got)
            raise
        finally:
            self._calls.pop()
            position.leave()
            if is_described:
                returned = _tensors((output,), {})
                with _unheard(returned):
                    described = describe(call.layer, inputs, returned, is_leaf=call.is_leaf)
                self.recorder.trace.append(described)
        return output


def describe(
    layer: str, inputs: list[str], returned: list[torch.Tensor], *, is_leaf: bool
) -> LayerCall:
    """The record of one call of a layer. It also marks the outputs as coming from that layer."""
    for tensor in returned:
        # A container that passes on a layer's output leaves that layer as its source.
        if isinstance(tensor, Phantom) and (is_leaf or not tensor.returned):
            tensor.sources, tensor.returned = (layer,), True
    outputs = [
        Output(
            id(tensor), shape_of(tensor), tensor.numel(), _output_bytes(tensor) if is_leaf else 0
        )
        for tensor in returned
    ]
    return describe_call(layer, inputs, outputs, is_leaf=is_leaf)


def _unheard(tensors: list[torch.Tensor]) -> AbstractContextManager[Any]:
    """Function modes would be asked about each shape that is read, and phantoms need none."""
    are_phantoms = all(type(tensor) is Phantom for tensor in tensors)
    return torch_internals.without_functions() if are_phantoms else nullcontext()


def shape_of(tensor: torch.Tensor) -> Shape:
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    lone = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
    if lone and type(args[0]) is Phantom:
        return [args[0]]
    found = args if lone else results_in([args, kwargs])
    return [torch_internals.without_transforms(tensor) for tensor in found]


def _sources(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    phantoms = [tensor for tensor in _tensors(args, kwargs) if isinstance(tensor, Phantom)]
    return [layer for phantom in phantoms for layer in phantom.sources]


def _output_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout in (torch.strided, torch.jagged):
        return logical_bytes(tensor)
    with torch_internals.plain_torch():
        return logical_bytes(*(part for _, part in stored_parts(tensor)))
