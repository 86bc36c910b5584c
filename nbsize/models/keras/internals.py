"""Every use of Keras's private API. The public API cannot list just one layer's own weights."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nbsize.introspect.ancestry import descends_from
from nbsize.records.errors import TraceError

_ROUTE = "_nbsize_route"


def keras() -> Any:
    """Whoever has a Keras model has imported Keras, with the backend of their choice."""
    return sys.modules["keras"]


def is_layer(value: object) -> bool:
    return descends_from(value, "keras", "Layer")


def sublayers(layer: Any) -> list[Any]:
    """A layer's children in the order of ``summary()``, without the input layers."""
    listed = layer.layers if isinstance(layer, keras().Model) else layer._layers
    return [item for item in listed if not isinstance(item, keras().layers.InputLayer)]


def own_variables(layer: Any) -> list[Any]:
    variables = layer._trainable_variables + layer._non_trainable_variables
    return list({id(variable): variable for variable in variables}.values())


def stored_value(variable: Any) -> Any:
    """The backend's tensor, or None. ``variable.value`` would allocate one that is missing."""
    return variable._value


def graph_of(model: Any) -> Any:
    """The functional model that a model is or wraps, or None for a subclassed one."""
    graph = getattr(model, "_functional", None) or model
    return graph if isinstance(graph, keras().Function) else None


def declared_inputs(model: Any) -> Any:
    """A functional model's symbolic inputs, nested as it takes them, or None."""
    graph = graph_of(model)
    return None if graph is None else graph._inputs_struct


def bare_operations(model: Any) -> list[Any]:
    """What ``x + y`` and ``keras.ops`` leave in a functional model's graph."""
    graph = graph_of(model)
    return [] if graph is None else [item for item in graph.operations if not is_layer(item)]


def route(copy: Any, original_id: int, handler: Callable[..., Any]) -> None:
    """Send the calls of a copied layer or operation to ``handler``, which may ``call`` it.

    Keras has no hooks, and a torch hook would miss the casts and masks around ``Layer.call``.
    """
    if id(copy) == original_id:
        raise TraceError(f"Could not copy the layer {copy.name}.")
    if _ROUTE not in vars(copy):
        cls: type = type(copy)
        object.__setattr__(copy, "__class__", _routed(cls))
    vars(copy)[_ROUTE] = handler


def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
    cls: Any = type(operation).__base__ if _ROUTE in vars(operation) else type(operation)
    return cls.__call__(operation, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _routed(cls: type) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[_ROUTE](*args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": __call__, "__module__": cls.__module__})


def is_inside_call() -> bool:
    return _global_state().get("current_call_ctx") is not None


@contextmanager
def own_global_state() -> Iterator[None]:
    """Keeps a copy from advancing Keras's global seed or using up automatic layer names."""
    state = _global_state()
    saved = dict(state)
    state.update({key: item.copy() for key, item in saved.items() if isinstance(item, dict | list)})
    state.pop("global_seed_generator", None)
    try:
        yield
    finally:
        state.clear()
        state.update(saved)


def _global_state() -> dict[str, Any]:
    return vars(sys.modules["keras.src.backend.common.global_state"].GLOBAL_STATE_TRACKER)  # type: ignore[no-any-return]
