"""The inputs that a Keras model declares, and the forms in which its users pass their own."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nbsize.examples.example import Example, InputSpec
from nbsize.models.keras import internals
from nbsize.models.keras.internals import keras
from nbsize.models.keras.mirror import Mirror
from nbsize.options.declared import Options

_SEQUENCE, _IMAGE_SIDE, _VOLUME_SIDE = 128, 224, 64
_ORIGIN = "from the Keras model's inputs"

_Declared = tuple[tuple[int | None, ...], str]


def examples(mirror: Mirror, batch_size: int | None) -> Iterator[Example]:
    model = mirror.layer
    if internals.graph_of(model) is not None:
        by_argument = {"inputs": _graph_inputs(model)}
    else:
        by_argument = _built_inputs(mirror)
    flat = [item for items in by_argument.values() for item in _flattened(items)]
    if not flat or not all(isinstance(_torch_dtype(dtype), torch.dtype) for _, dtype in flat):
        return
    batch = batch_size or next((shape[0] for shape, _ in flat if shape and shape[0]), 1)
    specs = {name: _specs(item, batch) for name, item in by_argument.items()}
    args, kwargs = (tuple(specs.values()), {}) if len(specs) == 1 else ((), specs)
    origin = _ORIGIN
    if is_open := any(None in shape[1:] for shape, _ in flat):
        origin += ", with typical sizes in place of None"
    yield Example(args, kwargs, {}, origin, batch, size_is_declared=not is_open)


def with_declared_dtypes(mirror: Mirror, options: Options) -> Options:
    """``input_size`` names no dtypes, and Keras would silently convert wrong ones."""
    declared = _graph_inputs(mirror.layer)
    if options.input_size is None or options.dtypes is not None or declared is None:
        return options
    dtypes = [_torch_dtype(dtype) for _, dtype in _flattened(declared)]
    if len(dtypes) != len(options.input_size) or None in dtypes:
        return options
    return dataclasses.replace(options, dtypes=dtypes)


def as_torch(value: Any) -> Any:
    """Arrays become tensors of the dtype that Keras would convert them to."""
    return keras().tree.map_structure(_as_tensor, value)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor) or not hasattr(value, "__array__") or np.isscalar(value):
        return value
    array = np.asarray(value)
    name = keras().config.floatx() if array.dtype == np.float64 else array.dtype.name
    dtype = _torch_dtype(name)
    if dtype is None:
        raise TypeError(f"An input has dtype {array.dtype}, and only numbers can be sized.")
    if array.dtype.kind == "V":
        # bfloat16 and the like, which torch cannot take from numpy.
        array = array.astype(np.float32)
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype).reshape(array.shape)


@dataclasses.dataclass(frozen=True)
class _Input:
    """A leaf to ``keras.tree``, which a tuple is not."""

    shape: tuple[int | None, ...]
    dtype: str


def _graph_inputs(model: Any) -> Any:
    declared = internals.declared_inputs(model)
    if declared is None:
        return None
    return keras().tree.map_structure(lambda item: _Input(tuple(item.shape), item.dtype), declared)


def _built_inputs(mirror: Mirror) -> dict[str, Any]:
    """A subclassed model remembers the shapes that it was built for, but not the dtypes."""
    config = mirror.layer.get_build_config() or {}
    shapes = {name: item for name, item in config.get("shapes_dict", config).items() if item}
    leaves = (item.layer for item in mirror.modules() if isinstance(item, Mirror))
    first = next((layer for layer in leaves if internals.own_variables(layer)), None)
    count = len(keras().tree.flatten(keras().tree.map_shape_structure(len, shapes)))
    takes_ids = count == 1 and isinstance(first, keras().layers.Embedding)
    dtype = "int32" if takes_ids else mirror.layer.input_dtype

    def described(shape: Any) -> _Input:
        # The batch that happened to build it says nothing of the one to size.
        return _Input((None, *shape[1:]) if shape else (), dtype)

    return {
        name.removesuffix("_shape"): keras().tree.map_shape_structure(described, _plain(shape))
        for name, shape in shapes.items()
    }


def _plain(shapes: Any) -> Any:
    """Without Keras's tracking containers, which jax refuses as arguments."""
    if isinstance(shapes, dict):
        return {key: _plain(item) for key, item in shapes.items()}
    return list(map(_plain, shapes)) if isinstance(shapes, list) else shapes


def _flattened(inputs: Any) -> list[_Declared]:
    return [(item.shape, item.dtype) for item in keras().tree.flatten(inputs)]


def _specs(inputs: Any, batch: int) -> Any:
    def spec(item: _Input) -> InputSpec:
        usual = {4: _IMAGE_SIDE, 5: _VOLUME_SIDE}.get(len(item.shape), _SEQUENCE)
        shape = [usual if size is None else size for size in item.shape]
        # With `mask_zero`, ids of 0 would make every sample all padding.
        dtype = _torch_dtype(item.dtype)
        fill = None if dtype.is_floating_point else 1
        return InputSpec((batch, *shape[1:]) if shape else (), dtype, fill)

    return keras().tree.map_structure(spec, inputs)


def _torch_dtype(name: str) -> Any:
    dtype = getattr(torch, name, None)
    return dtype if isinstance(dtype, torch.dtype) else None
