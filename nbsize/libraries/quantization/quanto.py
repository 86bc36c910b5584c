"""optimum-quanto: a float weight quantized on each call, until ``freeze`` makes it a subclass."""

from typing import Any

import torch

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes, stored_parts
from nbsize.libraries.quantization.reading import Layer, Reading, Weight, computed_weight


def read(layer: Layer) -> Reading | None:
    module = layer.module
    if not descends_from(module, "optimum", "QModuleMixin"):
        return None
    activations = {
        name: layer.tensors[name]
        for name in ("input_scale", "output_scale")
        if name in layer.tensors
    }
    reading = Reading(
        state=set(activations), scales={id(module): logical_bytes(*activations.values())}
    )
    if module.weight_qtype is None:
        return reading
    if (weight := layer.tensors.get("weight")) is None:
        return computed_weight()
    bits = module.weight_qtype.bits
    if descends_from(weight, "optimum", "QTensor"):
        scales = [part for name, part in stored_parts(weight) if not name.startswith("._data")]
        scale_bytes = logical_bytes(*scales)
    else:
        group_size = module.weight_group_size
        groups = weight.numel() // group_size if group_size else len(weight)
        # Below a byte quanto is asymmetric, with a float shift beside each scale.
        scale_bytes = groups * weight.element_size() * (2 if bits < 8 else 1)
    reading.weights["weight"] = Weight(tuple(weight.shape), bits, scale_bytes)
    return reading


def _expanded_8bit_weight(result: torch.Tensor, args: dict[str, Any]) -> int:
    values, weight = args["A"], args["B"]
    if values.dtype == weight.dtype == torch.int8:
        # The int32 product, its float32 copy and that copy scaled, which may be the result.
        return 3 * torch.int32.itemsize * result.numel() - logical_bytes(result)
    # The weights are cast and then scaled, and the first copy is gone before the result is made.
    expanded = weight.numel() * result.element_size()
    return int(max(expanded, 2 * expanded - logical_bytes(result)))


def _rounding_steps(result: torch.Tensor, args: dict[str, Any]) -> int:
    """Divided, rounded and clamped, each into a new float tensor that replaces the last."""
    return 2 * logical_bytes(args["base"])


def _cpu_8bit_matmul(result: torch.Tensor, args: dict[str, Any]) -> int:
    is_fused = args["A"].dtype == torch.bfloat16 and args["B"].dtype == torch.int8
    return 0 if is_fused else _expanded_8bit_weight(result, args)


SCRATCH = {
    "quanto::qbytes_mm": _expanded_8bit_weight,
    "quanto::quantize_symmetric": _rounding_steps,
    "quanto::quantize_affine": _rounding_steps,
}
CPU_SCRATCH = {"quanto::qbytes_mm": _cpu_8bit_matmul}
