"""torchao's quantization-aware training: float weights, and a config of what they become."""

import math
from typing import Any

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.libraries.quantization.reading import Layer, Reading, Weight, computed_weight
from nbsize.records.inventory import named_bits
from nbsize.records.units import packed_bytes

_WEIGHT = "weight_fake_quantizer"


def is_quantizer(name: str, module: nn.Module) -> bool:
    return name in (_WEIGHT, "activation_fake_quantizer") and descends_from(module, "torchao")


def read(layer: Layer) -> Reading | None:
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
