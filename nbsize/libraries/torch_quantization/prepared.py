"""torch.ao before conversion: float weights with fake quantizers and observers attached."""

from typing import Any

import torch
from torch import nn

from nbsize.libraries.quantization.reading import Layer, Reading, Weight, computed_weight
from nbsize.records.inventory import named_bits
from nbsize.records.units import packed_bytes

_WEIGHT, _ACTIVATION = "weight_fake_quant", "activation_post_process"
_SCALE_BYTES = torch.float32.itemsize


def is_quantizer(name: str, module: nn.Module) -> bool:
    """By name, because those that stand on a graph's edges serve no one layer."""
    return name in (_WEIGHT, _ACTIVATION) and _is_observer(module)


def read(layer: Layer) -> Reading | None:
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
