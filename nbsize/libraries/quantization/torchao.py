"""The torchao package's quantized layers. Most hold tensor subclasses that look like floats."""

import math
import re
from typing import Any

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes, main_part, stored_parts
from nbsize.libraries.quantization.reading import Layer, Reading, Weight, computed_weight
from nbsize.records.inventory import named_bits
from nbsize.records.units import packed_bytes

_WIDTH_ATTRIBUTES = ("target_dtype", "elem_dtype", "bit_width")
_WIDTH_IN_CLASS_NAME = re.compile(r"(?:Int|Float|NF|NVFP|Packed)(\d)")
_DATA_NAMES = (".qdata", ".int_data", ".quantized_data")

_WEIGHT = "weight_fake_quantizer"


def read_subclass(layer: Layer) -> Reading | None:
    reading = Reading()
    for name, tensor in layer.tensors.items():
        if type(tensor) in (nn.Parameter, torch.Tensor) or not tensor.is_floating_point():
            continue
        parts = stored_parts(tensor)
        data_name, data = main_part(parts)
        if data.is_floating_point() and data.element_size() >= min(tensor.element_size(), 2):
            continue
        bits = _torchao_bits(tensor) if data_name in _DATA_NAMES else None
        # Data too small for `bits` per weight is sparse as well as quantized, and then its other
        # parts are not just scales.
        if bits is None or logical_bytes(data) < packed_bytes(tensor.numel(), bits):
            reading.weights[name] = Weight(tuple(tensor.shape), None, None)
            reading.problem = f"how {type(tensor).__name__} packs its weights is not recognised"
            continue
        scales = sum(_packed_size(key, part, bits) for key, part in parts if part is not data)
        reading.weights[name] = Weight(tuple(tensor.shape), bits, scales)
    return reading if reading.weights else None


def _torchao_bits(tensor: torch.Tensor) -> int | None:
    if not descends_from(tensor, "torchao"):
        return None
    for name in _WIDTH_ATTRIBUTES:
        if (declared := vars(tensor).get(name)) is not None:
            return named_bits(declared)
    match = _WIDTH_IN_CLASS_NAME.search(type(tensor).__name__)
    return int(match[1]) if match else None


def _packed_size(name: str, part: torch.Tensor, bits: int) -> int:
    if "zero" not in name or part.is_floating_point():
        return logical_bytes(part)
    # The tensor does not record that it is symmetric; its zero points are then all zero.
    return packed_bytes(part.numel(), bits) if part.is_meta or part.any() else 0


# Quantization-aware training keeps float weights, and a config of what they will become.


def is_quantizer(name: str, module: nn.Module) -> bool:
    return name in (_WEIGHT, "activation_fake_quantizer") and descends_from(module, "torchao")


def read_fake_quantized(layer: Layer) -> Reading | None:
    """Activations are scaled per token, so only the weight has scales to keep."""
    quantizer = layer.internals.get(_WEIGHT)
    if quantizer is None or not getattr(quantizer, "enabled", True):
        return None
    if (weight := layer.tensors.get("weight")) is None:
        return computed_weight()
    config = getattr(quantizer, "config", None)
    sizes = _sizes(config, weight)
    if sizes is None:
        return Reading(problem=f"torchao's {type(config or quantizer).__name__} is not recognised")
    return Reading({"weight": Weight(tuple(weight.shape), *sizes)})


def _sizes(config: Any, weight: torch.Tensor) -> tuple[int, int] | None:
    """Bits per weight, and bytes of scales and zero points."""
    if descends_from(config, "torchao", "Int4WeightFakeQuantizeConfig"):
        group_scales = weight.numel() // int(config.group_size) * weight.element_size()
        if config.activation_dtype == torch.bfloat16:
            return 4, 2 * group_scales
        # For float8 activations it is symmetric, within rows that are scaled to float8 first.
        return 4, group_scales + len(weight) * torch.float32.itemsize
    groups = _groups(getattr(config, "granularity", None), weight)
    if groups is not None and descends_from(config, "torchao", "Float8FakeQuantizeConfig"):
        return 8, groups * torch.float32.itemsize
    if groups is not None and descends_from(config, "torchao", "IntxFakeQuantizeConfig"):
        bits = named_bits(config.dtype)
        zero_dtype = config.zero_point_precision
        zero_bits = 8 * zero_dtype.itemsize if zero_dtype.is_floating_point else bits
        zeros = 0 if config.is_symmetric else packed_bytes(groups, zero_bits)
        return bits, groups * config.scale_precision.itemsize + zeros
    return None


def _groups(granularity: Any, weight: torch.Tensor) -> int | None:
    kind = type(granularity).__name__
    if kind == "PerGroup":
        return math.ceil(weight.numel() / int(granularity.group_size))
    return {"PerTensor": 1, "PerAxis": len(weight), "PerRow": len(weight)}.get(kind)


def declared_bits(module: object) -> int | None:
    """Older layers hold plain integer tensors, and give their width only in their class name."""
    if descends_from(module, "torchao") and "Int4" in type(module).__name__:
        return 4
    return None
