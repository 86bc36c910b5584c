"""torch.ao after conversion: weights inside C++ objects, which give up copies on request."""

from collections.abc import Iterator
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import dtype_name, logical_bytes
from nbsize.libraries.quantization.reading import Layer, Opaque, Reading, Weight
from nbsize.records.inventory import Role
from nbsize.records.units import packed_bytes

#: Children that exist only to hold such objects.
HOLDERS = frozenset({"_packed_params", "_all_weight_values"})
#: The attributes under which a module keeps one.
OBJECT_NAMES = ("_packed_params", "_packed_weight", "param")
_SUB_BYTE = {torch.quint4x2: 4, torch.quint2x4: 2}
#: The scale of a tensor that has just one is a C++ double.
_LONE_SCALE_BYTES = 8
#: A float32 scale and a one-byte zero point.
_OUTPUT_SCALE_BYTES = 5


def read(layer: Layer) -> Reading | None:
    module = layer.module
    is_converted = type(module).__module__.startswith("torch.ao.nn")
    if not (is_converted or layer.internals or _may_hold_objects(module)):
        return None
    reading = Reading()
    for prefix, holder in {"": module, **layer.internals}.items():
        if not _may_hold_objects(holder):
            continue
        for name in OBJECT_NAMES:
            if isinstance(packed := getattr(holder, name, None), torch.ScriptObject):
                _read_object(reading, f"{prefix}.{name}".lstrip("."), packed)
    if (is_converted or reading.hidden) and _has_output_scale(layer):
        reading.state |= {"scale", "zero_point"}
        reading.scales[id(module)] = _OUTPUT_SCALE_BYTES
    return reading if reading.hidden or reading.scales or reading.problem else None


def _may_hold_objects(module: Any) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_scripted or not vars(module).keys().isdisjoint(OBJECT_NAMES)


def _has_output_scale(layer: Layer) -> bool:
    """Dynamic layers inherit the attributes of static ones, and never use them."""
    if ".dynamic." in torch_internals.source_class_name(layer.module):
        return False
    return hasattr(layer.module, "scale") and hasattr(layer.module, "zero_point")


def _read_object(reading: Reading, path: str, packed: Any) -> None:
    with torch_internals.plain_torch():
        tensors = {tensor.data_ptr(): tensor for tensor in _unpacked(packed)}.values()
        weights = [tensor for tensor in tensors if tensor.is_quantized or tensor.dim() > 1]
        biases = [tensor for tensor in tensors if not tensor.is_quantized and tensor.dim() == 1]
        if not weights:
            reading.problem = "its weights are in a C++ object that cannot be read"
            reading.uncounted.add(path)
            reading.hidden[path] = "parameter", Opaque((), "opaque", None, "cpu", id(packed))
        for word, found in (("weight", weights), ("bias", biases)):
            for index, tensor in enumerate(found):
                name = f"{path}.{word}{index if len(found) > 1 else ''}"
                _read_tensor(reading, name, tensor, (id(packed), word, index))


def _unpacked(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.ScriptObject):
        yield from _unpacked(torch_internals.script_object_state(value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _unpacked(item)
    # The integer tensors are a convolution's strides and padding.
    elif isinstance(value, torch.Tensor) and (value.is_quantized or value.is_floating_point()):
        yield value


def _read_tensor(reading: Reading, name: str, tensor: torch.Tensor, identity: Any) -> None:
    def hold(name: str, role: Role, tensor: torch.Tensor, dtype: torch.dtype, bits: int) -> None:
        nbytes = packed_bytes(tensor.numel(), bits)
        key = identity, name.rpartition(".")[2]
        reading.hidden[name] = (
            role,
            Opaque(tuple(tensor.shape), dtype_name(dtype), nbytes, "cpu", key),
        )

    is_bias = not tensor.is_quantized and tensor.dim() == 1
    # The only float weights that are packed are float16 ones, which unpack as float32.
    dtype = tensor.dtype if tensor.is_quantized or is_bias else torch.float16
    bits = _SUB_BYTE.get(dtype, 8 * dtype.itemsize)
    hold(name, "parameter", tensor, dtype, bits)
    scale_bytes = 0
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        scale_bytes = _LONE_SCALE_BYTES + bool(tensor.q_zero_point())
    elif tensor.is_quantized:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        for key, part in ((f"{name}.scales", scales), (f"{name}.zero_points", zeros)):
            hold(key, "buffer", part, part.dtype, 8 * part.element_size())
            reading.state.add(key)
        scale_bytes = logical_bytes(scales)
        if zeros.is_floating_point():
            scale_bytes += logical_bytes(zeros)
        elif zeros.any():
            scale_bytes += packed_bytes(zeros.numel(), bits)
    reading.weights[name] = Weight(tuple(tensor.shape), bits, scale_bytes, is_bias)
