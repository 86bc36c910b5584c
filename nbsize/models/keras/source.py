"""A Keras model as a ``Source``, with the inputs that it declares and those that users pass."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.models.keras import internals
from nbsize.models.keras.internals import keras
from nbsize.models.keras.mirror import Mirror, mirror_of
from nbsize.models.keras.outline import outline_model
from nbsize.models.keras.variables import read_keras
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.inventory import Inventory
from nbsize.records.trace import Trace

_SEQUENCE, _IMAGE_SIDE, _VOLUME_SIDE = 128, 224, 64


class KerasSource(Source):
    module: Mirror

    def __init__(self, model: Any) -> None:
        super().__init__(mirror_of(model))
        if (backend := keras().backend.backend()) != "torch":
            self.why_untraceable = (
                f"Memory is traced only on Keras's torch backend, not {backend}. "
                "Set KERAS_BACKEND=torch."
            )

    def read(self, others: Mapping[str, nn.Module]) -> Inventory:
        return read_keras(self.module)

    def declared_examples(self, options: Options, dtype: torch.dtype) -> Iterator[Example]:
        graph = internals.declared_inputs(self.module.layer)
        by_argument = _built_inputs(self.module) if graph is None else {"inputs": graph}
        flat = keras().tree.flatten(list(by_argument.values()))
        if not flat or not all(_torch_dtype(item.dtype) for item in flat):
            return
        declared_batch = next((item.shape[0] for item in flat if item.shape and item.shape[0]), 1)
        batch = options.batch_size or declared_batch
        specs = {name: _specs(item, batch) for name, item in by_argument.items()}
        args, kwargs = (tuple(specs.values()), {}) if len(specs) == 1 else ((), specs)
        origin = "from the Keras model's inputs"
        if is_open := any(None in item.shape[1:] for item in flat):
            origin += ", with typical sizes in place of None"
        yield Example(args, kwargs, {}, origin, batch, size_is_declared=not is_open)

    def adapt_options(self, options: Options) -> Options:
        if options.precision is not None:
            raise ValueError(
                "precision does not apply to a Keras model, which follows its dtype policy. Call "
                'keras.config.set_dtype_policy("mixed_bfloat16") or the like before building it.'
            )
        if options.step is not None:
            raise ValueError("step takes a torch model, and this is a Keras model.")
        declared = internals.declared_inputs(self.module.layer)
        if options.input_size is None or options.dtypes is not None or declared is None:
            return options
        # `input_size` names no dtypes, and Keras would silently convert wrong ones.
        dtypes = [_torch_dtype(item.dtype) for item in keras().tree.flatten(declared)]
        if len(dtypes) != len(options.input_size) or None in dtypes:
            return options
        return dataclasses.replace(options, dtypes=dtypes)

    def adapt_inputs(self, inputs: Any) -> Any:
        return keras().tree.map_structure(_as_tensor, inputs)

    def outline(self, example: Example, *, training: bool) -> Trace:
        return outline_model(self.module, example, training=training)


def _as_tensor(value: Any) -> Any:
    """An array becomes a tensor of the dtype that Keras would convert it to."""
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


def _built_inputs(mirror: Mirror) -> dict[str, Any]:
    """A subclassed model remembers the shapes that it was built for, but not the dtypes."""
    config = mirror.layer.get_build_config() or {}
    shapes = {name: item for name, item in config.get("shapes_dict", config).items() if item}
    leaves = (item.layer for item in mirror.modules() if isinstance(item, Mirror))
    first = next((layer for layer in leaves if internals.own_variables(layer)), None)
    count = len(keras().tree.flatten(keras().tree.map_shape_structure(len, shapes)))
    takes_ids = count == 1 and isinstance(first, keras().layers.Embedding)
    dtype = "int32" if takes_ids else mirror.layer.input_dtype

    def described(shape: Any) -> Any:
        # The batch size that the model happened to be built with is not the one to size.
        # Without a name, the tensor would use up one of Keras's automatic names.
        return keras().KerasTensor((None, *shape[1:]) if shape else (), dtype, name="input")

    return {
        name.removesuffix("_shape"): keras().tree.map_shape_structure(described, _plain(shape))
        for name, shape in shapes.items()
    }


def _plain(shapes: Any) -> Any:
    """Without Keras's tracking containers, which jax refuses as arguments."""
    if isinstance(shapes, dict):
        return {key: _plain(item) for key, item in shapes.items()}
    return list(map(_plain, shapes)) if isinstance(shapes, list) else shapes


def _specs(inputs: Any, batch: int) -> Any:
    def spec(item: Any) -> InputSpec:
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
