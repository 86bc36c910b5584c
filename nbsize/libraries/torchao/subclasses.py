"""Tensor subclasses that look like float weights and hold narrower data, as torchao's do."""

import re

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes, main_part, stored_parts
from nbsize.libraries.quantization.reading import Layer, Reading, Weight
from nbsize.records.inventory import named_bits
from nbsize.records.units import packed_bytes

_WIDTH_ATTRIBUTES = ("target_dtype", "elem_dtype", "bit_width")
_WIDTH_IN_CLASS_NAME = re.compile(r"(?:Int|Float|NF|NVFP|Packed)(\d)")
_DATA_NAMES = (".qdata", ".int_data", ".quantized_data")


def read(layer: Layer) -> Reading | None:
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
