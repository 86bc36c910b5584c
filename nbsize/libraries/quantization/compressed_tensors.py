"""compressed-tensors: ordinary layers with a scheme attached, before or after compression."""

import re
from typing import Any

import torch

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes
from nbsize.libraries.quantization.reading import (
    Layer,
    Reading,
    Weight,
    computed_weight,
    declared_shape,
)
from nbsize.records.inventory import Shape
from nbsize.records.units import packed_bytes

SCHEME = "quantization_scheme"
DECOMPRESSES = (
    "compressed-tensors expands compressed weights to floats in the first forward, and keeps them. "
    "They count as activations of the model."
)

_SCALE = re.compile(r"(?P<of>[a-z]+)_(global_scale|scale|codebook|zero_point)")


def read(layer: Layer) -> Reading | None:
    scheme: Any = vars(layer.module).get(SCHEME)
    if scheme is None or not descends_from(scheme, "compressed_tensors"):
        return None
    reading = Reading(state={"weight_shape"})
    sizes = {"weight": 0}
    for name in layer.tensors:
        if match := _SCALE.fullmatch(name):
            of = match["of"]
            # The keys and values of attention follow its input's settings.
            arguments = getattr(
                scheme,
                {"weight": "weights", "output": "output_activations"}.get(of, "input_activations"),
            )
            reading.state.add(name)
            sizes[of] = sizes.get(of, 0) + _packed_size(layer, name, of, arguments)
    weight_scale_bytes = sizes.pop("weight")
    reading.scales[id(layer.module)] = sum(sizes.values())
    if scheme.weights is None:
        return reading
    holder = "weight_packed" if "weight_packed" in layer.tensors else "weight"
    if holder not in layer.tensors:
        return computed_weight()
    if holder != "weight" or layer.tensors[holder].element_size() == 1:
        reading.assumptions.append(DECOMPRESSES)
    shape = _logical_shape(layer, holder)
    if shape is None:
        reading.uncounted.add(holder)
        reading.problem = "the shape of its packed weight is not declared"
    else:
        reading.weights[holder] = Weight(shape, scheme.weights.num_bits, weight_scale_bytes)
    return reading


def _packed_size(layer: Layer, name: str, of: str, arguments: Any) -> int:
    tensor = layer.tensors[name]
    if arguments is None:
        return logical_bytes(tensor)
    if name == f"{of}_zero_point":
        # Counted from the scales, since it may be packed already.
        count = layer.tensors.get(f"{of}_scale", tensor).numel()
        return 0 if arguments.symmetric else packed_bytes(count, arguments.num_bits)
    final_dtype = getattr(arguments, "scale_dtype", None)
    if name == f"{of}_scale" and isinstance(final_dtype, torch.dtype):
        return tensor.numel() * final_dtype.itemsize
    return logical_bytes(tensor)


def _logical_shape(layer: Layer, holder: str) -> Shape | None:
    if holder == "weight":
        return tuple(layer.tensors[holder].shape)
    shape, stored = declared_shape(layer.module), layer.tensors.get("weight_shape")
    if shape is None and stored is not None and not stored.is_meta:
        return tuple(stored.tolist())
    return shape
