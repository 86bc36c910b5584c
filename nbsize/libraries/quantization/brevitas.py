"""Brevitas: float weights, and quantizers that tell their widths and scales only when run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes
from nbsize.libraries.quantization.reading import Evaluate, Layer, Reading, Weight, computed_weight
from nbsize.records.errors import one_line
from nbsize.records.units import packed_bytes

#: What an accumulator-aware quantizer is told of its input. It changes values, never sizes.
_PLACEHOLDER_INPUT_BITS = 8.0


def is_quantizer(module: nn.Module) -> bool:
    # A recurrent layer builds its fast cell out of the insides of its quantizers.
    return _is(module, "QuantProxyFromInjector") or _is(module, "FusedActivationQuantProxy")


def is_quant_tensor(value: object) -> bool:
    """A tuple of a value, which comes first, and the scale and width that travel with it."""
    return _is(value, "QuantTensor")


def read(layer: Layer) -> Reading | None:
    proxies = [
        module for module in layer.internals.values() if _is(module, "QuantProxyFromInjector")
    ]
    if not proxies:
        return None
    reading = Reading()
    enabled = [proxy for proxy in proxies if proxy.is_quant_enabled]
    if layer.evaluate is None:
        reading.needs_copy = bool(enabled)
        return reading
    try:
        with torch.no_grad():
            for proxy in enabled:
                # In training mode a quantizer may be collecting statistics in place of scaling.
                proxy.eval()
                if _is(proxy, "ActQuantProxyFromInjectorBase"):
                    reading.scales[id(proxy)] = _activation_scale_bytes(proxy, layer.evaluate)
                for name in _quantized_tensors(layer, proxy):
                    if name not in layer.tensors:
                        return computed_weight()
                    _read_tensor(reading, proxy, name, layer.tensors[name], layer.evaluate)
    except Exception as error:
        return Reading(problem=f"its Brevitas quantizer failed on a copy ({one_line(error)})")
    return reading


def _quantized_tensors(layer: Layer, proxy: Any) -> Iterator[str]:
    for name in ("weight", "bias"):
        if (
            layer.internals.get(f"{name}_quant") is proxy
            and getattr(layer.module, name) is not None
        ):
            yield name


def _read_tensor(
    reading: Reading, proxy: Any, name: str, tensor: torch.Tensor, evaluate: Evaluate
) -> None:
    # The quantizer inside the proxy, whose scales are not yet expanded to the weight's shape.
    scale_is_derived = getattr(proxy, "requires_input_scale", False)
    if scale_is_derived:
        result = proxy.tensor_quant(tensor, tensor.new_ones(1))
    elif getattr(proxy, "requires_quant_input", False):
        result = proxy.tensor_quant(tensor, tensor.new_full((), _PLACEHOLDER_INPUT_BITS), True)
    else:
        result = proxy.tensor_quant(tensor)
    bits = _bits(proxy, result, evaluate)
    reading.weights[name] = Weight(tuple(tensor.shape), bits, is_bias=name == "bias")
    if not scale_is_derived:
        reading.scales[id(proxy)] = _scale_bytes(proxy, result, bits)


def _activation_scale_bytes(proxy: Any, evaluate: Evaluate) -> int:
    """Scales that are computed from each input are stored nowhere."""
    if proxy.is_groupwise or any("Dynamic" in type(item).__name__ for item in proxy.modules()):
        return 0
    sample = next(proxy.buffers()).new_ones(())
    result = proxy.fused_activation_quant_proxy.tensor_quant(sample)
    return _scale_bytes(proxy, result, _bits(proxy, result, evaluate))


def _bits(proxy: Any, result: tuple[torch.Tensor, ...], evaluate: Evaluate) -> int:
    is_float = hasattr(type(proxy), "exponent_bit_width")
    width = evaluate(result[3] + result[4] + int(proxy.is_signed) if is_float else result[3])
    # On the meta device even a constant width has no value, and only its declaration is left.
    return round(proxy.quant_injector.bit_width if width is None else width)


def _scale_bytes(proxy: Any, result: tuple[torch.Tensor, ...], bits: int) -> int:
    _, scale, zero_point, *_ = result
    modules = list(proxy.modules())
    is_mx = proxy.is_groupwise and any(_is(item, "PowerOfTwoRestrictValue") for item in modules)
    nbytes = scale.numel() if is_mx else logical_bytes(scale)
    # By type and not by value: an asymmetric quantizer's zero points may start at zero.
    makers = [item for name, item in proxy.named_modules() if name.endswith(".zero_point_impl")]
    if all(_is(maker, "ZeroZeroPoint") or _is(maker, "StatelessBuffer") for maker in makers):
        return nbytes
    if all(getattr(item, "quantize_zero_point", True) for item in modules):
        return nbytes + packed_bytes(zero_point.numel(), bits)
    return nbytes + logical_bytes(zero_point)


def _is(module: object, class_name: str) -> bool:
    return descends_from(module, "brevitas", class_name)
