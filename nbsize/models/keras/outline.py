"""Calls and output shapes of a Keras model on a backend other than torch, whose memory is its own.

A copy of the model runs under Keras's shape inference, which computes nothing on jax.
"""

import functools
import math
from typing import Any

import torch

from nbsize.examples.example import Example, InputSpec, resized
from nbsize.guard.isolation import isolated
from nbsize.introspect.tensors import dtype_name
from nbsize.models.keras import internals
from nbsize.models.keras.internals import keras
from nbsize.models.keras.mirror import Mirror
from nbsize.readers.tree import layer_tree
from nbsize.records.calls import Output, describe_call
from nbsize.records.inventory import named_bits
from nbsize.records.schema import INPUT
from nbsize.records.trace import LayerCall, Trace
from nbsize.twin.copying import Copier


def outline_model(mirror: Mirror, example: Example, *, training: bool) -> Trace:
    copy = Copier(torch.device("cpu"))
    copy.replace(torch.Tensor, lambda tensor: tensor)
    with isolated(), internals.own_global_state(), copy.for_running():
        return _Outliner(mirror, copy).run(example, training=training)


class _Outliner:
    def __init__(self, mirror: Mirror, copy: Copier) -> None:
        self._root: Mirror = copy(mirror)
        self._calls: list[LayerCall] = []
        self._hidden: set[str] = set()
        #: By id, each tensor and the layers it came from. Holding it stops the id being reused.
        self._sources: dict[int, tuple[Any, tuple[str, ...]]] = {}
        #: Layers with an input of unknown origin, made by an op outside any layer or graph.
        self._unconnected: set[str] = set()
        self._calls_made = 0
        nodes = zip(layer_tree(self._root), layer_tree(mirror), strict=True)
        in_loops: set[str | None] = set()
        for node, original in nodes:
            layer, before = node.module.layer, original.module.layer
            if node.parent in in_loops or isinstance(layer, keras().layers.RNN):
                in_loops.add(node.name)
            # A backend traces a cell once for all its steps, so the RNN is the leaf instead.
            if node.parent in in_loops:
                self._hidden.add(node.name)
                continue
            internals.route(layer, id(before), functools.partial(self._layer, node.name, layer))
            pairs = zip(*map(internals.bare_operations, (layer, before)), strict=True)
            for operation, source in pairs:
                handler = functools.partial(self._operation, operation)
                internals.route(operation, id(source), handler)

    def run(self, example: Example, *, training: bool) -> Trace:
        outliner = self
        failures: list[Exception] = []

        class Probe(keras().Operation):  # type: ignore[misc]
            def call(self, *args: Any, **kwargs: Any) -> Any:
                outliner._describe(INPUT, (), [args, kwargs], is_leaf=True)
                root = outliner._root
                try:
                    return root.layer(*root.packed(args), **{"training": training} | kwargs)
                except Exception as error:
                    failures.append(error)
                    raise

        symbolic = functools.partial(_symbolic, example)
        args, kwargs = keras().tree.map_structure(symbolic, (example.args, example.kwargs))
        try:
            Probe(name="probe").compute_output_spec(*args, **kwargs)
        except Exception as error:
            # Keras buries the model's own error under advice about the probe.
            raise (failures[0] if failures else error) from None
        calls = [
            call._replace(inputs=()) if call.layer in self._unconnected else call
            for call in self._calls
        ]
        return Trace([*calls], hidden_layers=self._hidden)

    def _layer(self, name: str, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (sources := self._sources_of([args, kwargs])) is None:
            self._unconnected.add(name)
        self._calls_made += 1
        calls_before = self._calls_made
        output = internals.call(layer, *args, **kwargs)
        self._describe(name, sources or (), output, is_leaf=self._calls_made == calls_before)
        return output

    def _operation(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = internals.call(operation, *args, **kwargs)
        if (sources := self._sources_of([args, kwargs])) is not None:
            self._sources.update({id(item): (item, sources) for item in _tensors(output)})
        return output

    def _sources_of(self, value: Any) -> tuple[str, ...] | None:
        known = [self._sources.get(id(tensor)) for tensor in _tensors(value)]
        names = (name for entry in known if entry for name in entry[1])
        return tuple(dict.fromkeys(names)) if all(known) else None

    def _describe(self, name: str, inputs: tuple[str, ...], output: Any, *, is_leaf: bool) -> None:
        tensors = _tensors(output)
        self._calls.append(
            describe_call(name, inputs, list(map(_output, tensors)), is_leaf=is_leaf)
        )
        for tensor in tensors:
            if is_leaf or id(tensor) not in self._sources:
                self._sources[id(tensor)] = tensor, (name,)


def _output(tensor: Any) -> Output:
    shape = tuple(map(int, tensor.shape))
    bits = named_bits(keras().backend.standardize_dtype(tensor.dtype))
    return Output(id(tensor), shape, math.prod(shape), math.prod(shape) * bits // 8)


def _tensors(value: Any) -> list[Any]:
    return [item for item in keras().tree.flatten(value) if keras().ops.is_tensor(item)]


def _symbolic(example: Example, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = resized(value.to("meta"), example.resize)
    elif not isinstance(value, InputSpec):
        return value
    return keras().KerasTensor(tuple(value.shape), dtype_name(value.dtype))
