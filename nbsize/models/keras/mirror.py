"""A tree of plain torch modules that stands for a Keras model.

On the torch backend Keras layers are modules already, but ``named_modules()`` misses most of them
and ``parameters()`` has stale and duplicate entries. A mirror has Keras's own names and weights,
so everything that works on torch modules works on it. Building one leaves the model untouched,
and only copies of it are called.
"""

import functools
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.modules import ForeignLayer
from nbsize.models.keras import internals
from nbsize.models.keras.internals import keras
from nbsize.records.limits import MAX_NESTING, LimitError


class Mirror(ForeignLayer):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.original_id = id(layer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if internals.is_inside_call():
            return internals.call(self.layer, *args, **kwargs)
        # This is the root, or a block that checkpointing runs again during backward.
        for mirror in self.modules():
            if mirror is not self and isinstance(mirror, Mirror):
                internals.route(mirror.layer, mirror.original_id, mirror)
        tensors = [item for item in keras().tree.flatten(args) if isinstance(item, torch.Tensor)]
        device = tensors[0].device.type if tensors else "cpu"
        with internals.own_global_state(), keras().device(device):
            keywords = {"training": self.training} | kwargs
            return internals.call(self.layer, *self.packed(args), **keywords)

    def packed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A functional model takes its several inputs as one argument."""
        declared = internals.declared_inputs(self.layer)
        if declared is None or len(args) != len(keras().tree.flatten(declared)):
            return args
        if any(map(keras().tree.is_nested, args)):
            return args
        return (keras().tree.pack_sequence_as(declared, args),)

    def variables(self) -> dict[str, Any]:
        return _by_unique_name(internals.own_variables(self.layer))


def mirror_of(model: Any) -> Mirror:
    if not hasattr(keras(), "ops"):
        raise TypeError(f"nbsize reads Keras 3 models, and this is Keras {keras().__version__}.")
    if not model.built:
        raise ValueError(
            f"The Keras model {model.name!r} is not built, so it has no weights yet. Call it once "
            "on a batch, call its build(input_shape), or start it with keras.Input."
        )
    return _mirror(model, set(), 0)


def _mirror(layer: Any, seen: set[int], depth: int) -> Mirror:
    if depth > MAX_NESTING:
        raise LimitError(f"The model's layers are nested more than {MAX_NESTING} deep.")
    seen.add(id(layer))
    mirror = _mirror_class(type(layer).__name__)(layer)
    children = {
        name: _mirror(child, seen, depth + 1)
        for name, child in _by_unique_name(internals.sublayers(layer)).items()
        if id(child) not in seen
    }
    values = {name: internals.stored_value(item) for name, item in mirror.variables().items()}
    parameters = {name: item for name, item in values.items() if isinstance(item, torch.Tensor)}
    torch_internals.set_members(mirror, children, parameters)
    return mirror


@functools.lru_cache(maxsize=1024)
def _mirror_class(name: str) -> type[Mirror]:
    """One per Keras class, since repeated blocks are found by their type."""
    return type(name, (Mirror,), {})


def _by_unique_name(items: list[Any]) -> dict[str, Any]:
    """Keras lets the layers of a subclassed model, and any weights, have the same name."""
    named: dict[str, Any] = {}
    for item in items:
        # A dot would read as a level of the tree.
        name = stem = str(item.name).replace(".", "_")
        repeats = 1
        while name in named:
            name = f"{stem}#{(repeats := repeats + 1)}"
        named[name] = item
    return named
