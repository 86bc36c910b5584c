"""Weights stored as plain integer or float8 tensors: GPTQ, AWQ and layers written by hand.

These are known by their layout, since each format has many implementations. A layout is
accepted only if the stored bytes are exactly what the layer's declared shape and width need.
"""

import math

import torch
from torch import nn

from nbsize.introspect.tensors import logical_bytes
from nbsize.libraries.quantization import torchao
from nbsize.libraries.quantization.reading import Layer, Reading, Weight, declared_shape
from nbsize.records import tensor_names

_WIDTH_ATTRIBUTES = ("bits", "w_bit", "nbits", "num_bits", "bit_width")
_NEVER_WEIGHTS = (torch.bool, torch.int64)


def read(layer: Layer) -> Reading | None:
    tensors = layer.tensors
    narrow = [name for name, tensor in tensors.items() if _is_narrow(tensor)]
    if not narrow:
        return None
    scales = {name: tensor for name, tensor in tensors.items() if tensor_names.is_scale(name)}
    holders = [name for name in narrow if _holds_weights(name, tensors[name], bool(scales))]
    found = {name: _logical(layer, name, has_scales=bool(scales)) for name in holders}
    unknown = {name for name, weight in found.items() if weight is None}
    if not holders or not (unknown or scales or _declared_bits(layer.module)):
        return None
    reading = Reading({name: item for name, item in found.items() if item}, set(scales))
    reading.scales[id(layer.module)] = logical_bytes(*scales.values())
    if unknown:
        reading.uncounted = unknown
        reading.problem = f"the layout of the packed tensor {min(unknown)} is not recognised"
    if (bias := tensors.get("bias")) is not None:
        # GPTQ and AWQ register it as a buffer.
        reading.weights["bias"] = Weight(tuple(bias.shape), 8 * bias.element_size(), is_bias=True)
    return reading


def _holds_weights(name: str, tensor: torch.Tensor, has_scales: bool) -> bool:
    if tensor.dim() == 0 or tensor_names.rules_out_weights(name):
        return False
    return tensor_names.suggests_weights(name) or (has_scales and isinstance(tensor, nn.Parameter))


def _is_narrow(tensor: torch.Tensor) -> bool:
    """Whether its dtype is one that quantized weights are stored in."""
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return not dtype.is_complex and dtype not in _NEVER_WEIGHTS


def _logical(layer: Layer, name: str, *, has_scales: bool) -> Weight | None:
    """The weights that a tensor stands for, or None if its layout is not recognised."""
    tensor, shape = layer.tensors[name], declared_shape(layer.module)
    stored_bits, bits = 8 * tensor.element_size(), _declared_bits(layer.module)
    if tensor.is_floating_point() and "float8" in str(tensor.dtype):
        return Weight(tuple(tensor.shape), 8)
    if shape is not None:
        if tensor.numel() == math.prod(shape):
            return Weight(shape, min(bits or stored_bits, stored_bits))
        is_exact = bits is not None and tensor.numel() * stored_bits == math.prod(shape) * bits
        return Weight(shape, bits) if is_exact else None
    looks_quantized = has_scales or bits is not None or tensor_names.suggests_packing(name)
    if _is_convolution(layer, tensor) or not looks_quantized:
        return Weight(tuple(tensor.shape), min(bits or stored_bits, stored_bits))
    return None


def _is_convolution(layer: Layer, tensor: torch.Tensor) -> bool:
    """Whether a tensor has just the shape of the layer's float kernel."""
    names = vars(layer.module)
    try:
        inputs = names["in_channels"] // names.get("groups", 1)
        return tuple(tensor.shape) == (names["out_channels"], inputs, *names["kernel_size"])
    except (KeyError, TypeError):
        return False


def _declared_bits(module: object) -> int | None:
    if bits := torchao.declared_bits(module):
        return bits
    widths = (vars(module).get(name) for name in _WIDTH_ATTRIBUTES)
    return next((width for width in widths if type(width) is int and width > 0), None)
