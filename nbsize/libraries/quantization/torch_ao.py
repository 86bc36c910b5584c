"""The quantization that is built into torch, under ``torch.ao``. This is not the torchao package.

Before conversion, a layer has float weights with fake quantizers and observers attached.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import logical_bytes
from nbsize.introspect.torch_internals import Op
from nbsize.libraries.quantization.reading import Layer, Opaque, Reading, Weight, computed_weight
from nbsize.records.inventory import Role, named_bits
from nbsize.records.units import packed_bytes

_WEIGHT, _ACTIVATION = "weight_fake_quant", "activation_post_process"
_SCALE_BYTES = torch.float32.itemsize

#: Children that exist only to hold such objects.
HOLDERS = frozenset({"_packed_params", "_all_weight_values"})
#: The attributes under which a module keeps one.
OBJECT_NAMES = ("_packed_params", "_packed_weight", "param")
_SUB_BYTE = {torch.quint4x2: 4, torch.quint2x4: 2}
#: The scale of a tensor that has just one is a C++ double.
_LONE_SCALE_BYTES = 8
#: A float32 scale and a one-byte zero point.
_OUTPUT_SCALE_BYTES = 5
_ACCUMULATOR_BYTES = 4
_GATES = {"quantized_lstm": 4, "quantized_gru": 3}


def is_quantizer(name: str, module: nn.Module) -> bool:
    """By name, because those that stand on a graph's edges serve no one layer."""
    return name in (_WEIGHT, _ACTIVATION) and _is_observer(module)


def read_prepared(layer: Layer) -> Reading | None:
    module = layer.module
    if isinstance(module, torch.fx.GraphModule) and _quantizes_attributes(module):
        return Reading(problem="weights that are fake-quantized by graph nodes are not read")
    is_reference = "weight_scale" in layer.tensors and "weight_qscheme" in vars(module)
    if not (layer.internals or is_reference or _is_observer(module)):
        return None
    reading = Reading()
    activation = layer.internals.get(_ACTIVATION)
    if _is_observer(module):
        activation, reading.state = module, set(layer.tensors)
    if activation is not None and _has_scales(activation):
        # A per-channel observer has as many as it has seen.
        count = max(
            [1, *(item.numel() for item in activation.buffers() if _is_per_channel(activation))]
        )
        reading.scales[id(activation)] = _scale_bytes(activation, count)
    quantizer, weight = layer.internals.get(_WEIGHT), layer.tensors.get("weight")
    if quantizer is None and not is_reference:
        return reading if activation is not None else None
    if weight is None:
        return computed_weight()
    if quantizer is None:
        return _read_reference(layer, weight)
    channels = weight.shape[quantizer.ch_axis] if _is_per_channel(quantizer) else 1
    scale_bytes = _scale_bytes(quantizer, channels) if _has_scales(quantizer) else 0
    reading.weights["weight"] = Weight(tuple(weight.shape), _bits(quantizer), scale_bytes)
    return reading


def _read_reference(layer: Layer, weight: torch.Tensor) -> Reading:
    """A reference module keeps its float weight, with the final scales beside it."""
    module, count = layer.module, layer.tensors["weight_scale"].numel()
    lowest, highest = module.weight_quant_min, module.weight_quant_max
    known = lowest is not None and highest is not None
    bits = (highest - lowest).bit_length() if known else named_bits(module.weight_dtype)
    zeros = layer.tensors["weight_zero_point"]
    scale_bytes = count * _SCALE_BYTES
    if zeros.is_meta or zeros.any():
        scale_bytes += packed_bytes(count, 32 if zeros.is_floating_point() else bits)
    return Reading(
        {"weight": Weight(tuple(weight.shape), bits, scale_bytes * (bits < 16))},
        state={"weight_scale", "weight_zero_point", "weight_axis"},
    )


def _quantizes_attributes(module: torch.fx.GraphModule) -> bool:
    """Whether it is an exported graph, where no quantizer is attached to the layer it serves."""
    return any(
        hasattr(module.get_submodule(user.target), "fake_quant_enabled")
        for node in module.graph.find_nodes(op="get_attr")
        for user in node.users
        if user.op == "call_module"
    )


def _is_observer(module: object) -> bool:
    return hasattr(type(module), "calculate_qparams")


def _has_scales(quantizer: Any) -> bool:
    is_float = getattr(quantizer, "dtype", torch.float32) in (torch.float16, torch.float32)
    return not is_float and not getattr(quantizer, "is_dynamic", False)


def _is_per_channel(quantizer: Any) -> bool:
    return "per_channel" in str(getattr(quantizer, "qscheme", ""))


def _bits(quantizer: Any) -> int:
    lowest, highest = (getattr(quantizer, name, None) for name in ("quant_min", "quant_max"))
    if lowest is None or highest is None or not _has_scales(quantizer):
        return named_bits(quantizer.dtype)
    return int(highest - lowest).bit_length()


def _scale_bytes(quantizer: Any, count: int) -> int:
    scheme = str(getattr(quantizer, "qscheme", ""))
    zero_bits = 0 if "symmetric" in scheme else 32 if "float" in scheme else _bits(quantizer)
    return count * _SCALE_BYTES + packed_bytes(count, zero_bits)


# After conversion, the weights are inside C++ objects, which return copies on request.


def read_converted(layer: Layer) -> Reading | None:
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
        reading.hidden[name] = role, Opaque(tuple(tensor.shape), dtype, nbytes, "cpu", key)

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


# The temporary memory of the quantized kernels.


def _recurrent_scratch(gates: int, result: torch.Tensor, args: dict[str, Any]) -> int:
    """The peak is the last product of a whole sequence with input weights, before any result."""
    directions = 2 if args["bidirectional"] else 1
    # In units of one direction's output: the gates with their accumulators, and the layer below.
    units = 2 * gates + (directions if args["num_layers"] > 1 else 0)
    if args["bidirectional"]:
        # The forward direction's gates, and its outputs both by step and stacked.
        units += gates + 2
    return (units - directions) * logical_bytes(result) // directions


def packed_kernel_scratch(op: Op, result: torch.Tensor, args: dict[str, Any]) -> int:
    """For torch.ao, whose integer products are first gathered in int32."""
    name = op.overloadpacket.__name__
    if name in _GATES:
        return _recurrent_scratch(_GATES[name], result, args)
    accumulates = name.startswith(("linear", "conv")) and "fp16" not in name
    return _ACCUMULATOR_BYTES * result.numel() if accumulates else 0
