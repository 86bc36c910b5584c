"""bitsandbytes: packed parameters whose scales hang off them as plain attributes."""

import math
import sys
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes, named_tensors
from nbsize.libraries.quantization.reading import Layer, Opaque, Reading, Weight
from nbsize.records.errors import LayoutError
from nbsize.records.inventory import Shape

NOT_MOVED = (
    "bitsandbytes quantizes a layer when it is moved to a device. Layers that have not been "
    "moved yet are sized as if they had."
)

NO_OUTLIERS = "bitsandbytes' 8-bit layers are run as if no activation were an outlier."

_SCALES_PER_NESTED_SCALE = 256

_Tensors = dict[str, tuple[Shape, torch.dtype]]


def is_dequantizer(module: nn.Module) -> bool:
    return _is(module, "Bnb4bitParametrization")


def read(layer: Layer) -> Reading | None:
    reading = Reading()
    for name, tensor in layer.tensors.items():
        if is_pending(tensor):
            _read_pending(reading, name, tensor)
        elif _is(tensor, "Int8Params"):
            _read_8bit(reading, name, tensor, vars(layer.module).get("state"))
        elif (state := _quant_state(layer, name)) is not None:
            scales = dict(named_tensors(state, f"{name}.quant_state"))
            weight = Weight(tuple(state.shape), 4, logical_bytes(*scales.values()))
            _add(reading, name, weight, scales)
    if not reading.weights:
        return None
    if getattr(vars(layer.module).get("state"), "threshold", 0):
        reading.assumptions.append(NO_OUTLIERS)
    return reading


def prepare_copy(module: nn.Module) -> None:
    give_packed_tensors(module)
    if vars(module).get("support_avx512bf16_for_cpu"):
        # That kernel first repacks the weights, once, which is no part of a steady state.
        vars(module)["support_avx512bf16_for_cpu"] = False


def prepare_to_spread(module: nn.Module, *, is_split: bool) -> None:
    """FSDP gathers a 4-bit weight as plain bytes, and its scales stay whole on every rank."""
    if _is(module, "Linear8bitLt") or (is_split and _is(module, "Linear4bit")):
        raise LayoutError(
            "bitsandbytes' layers cannot be split by tp, and FSDP takes only its 4-bit ones."
        )
    if _is(module, "Linear4bit"):
        module.register_forward_pre_hook(_give_back_scales)


def _give_back_scales(module: Any, args: object) -> None:
    """The layer would do so by wrapping the weight in its own class, which a phantom cannot be."""
    module.weight.quant_state = module.quant_state


def give_packed_tensors(module: nn.Module) -> None:
    """Give the copy of a layer that has not been quantized yet the tensors it will have.

    The library's own quantization would leave the copy's code tables in its global caches.
    """
    weight: Any
    for _, weight in torch_internals.own_parameters(module):
        if not is_pending(weight):
            continue
        data, layout = _future_layout(weight)
        made = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
        shape, dtype = weight.shape, weight.dtype
        weight.requires_grad = False
        weight.data = torch.empty(data[0], dtype=data[1])
        if _is(weight, "Int8Params"):
            weight.CB, weight.SCB = weight.data, made["SCB"]
            continue
        make_state = sys.modules["bitsandbytes.functional"].QuantState
        nested = weight.compress_statistics and make_state(
            absmax=made["quant_state.state2.absmax"],
            code=made["quant_state.state2.code"],
            blocksize=_SCALES_PER_NESTED_SCALE,
            dtype=torch.float32,
        )
        weight.bnb_quantized = True
        weight.quant_state = vars(module)["quant_state"] = make_state(
            absmax=made["quant_state.absmax"],
            shape=shape,
            code=made["quant_state.code"],
            blocksize=weight.blocksize,
            quant_type=weight.quant_type,
            dtype=dtype,
            offset=made.get("quant_state.offset"),
            state2=nested or None,
        )


def _quant_state(layer: Layer, name: str) -> Any:
    """On the weight, unless sharding has stripped it or a parametrization dequantizes it."""
    holders = [layer.tensors[name], *filter(is_dequantizer, layer.internals.values())]
    holders += [layer.module] * (name == "weight")
    states = (vars(holder).get("quant_state") for holder in holders)
    return next((state for state in states if _is(state, "QuantState")), None)


def _read_8bit(reading: Reading, name: str, weight: Any, matmul_state: object) -> None:
    """The scales move from the weight to the layer's state in the first forward."""
    found = dict(named_tensors(matmul_state, "state")) | dict(named_tensors(vars(weight), name))
    kept = {key: item for key, item in found.items() if key.endswith(".SCB")}
    if weight.has_fp16_weights:
        # The float weight stays, and what is derived from it is a cache.
        kept = {}
    _add(reading, name, Weight(tuple(weight.shape), 8, len(weight) * torch.float32.itemsize), kept)
    for key in found.keys() - kept.keys():
        reading.hidden[key] = "attribute", found[key]


def _read_pending(reading: Reading, name: str, weight: Any) -> None:
    data, layout = _future_layout(weight)
    scales = {f"{name}.{key}": _unloaded(*item, (id(weight), key)) for key, item in layout.items()}
    bits = 8 if _is(weight, "Int8Params") else 4
    packed = Weight(tuple(weight.shape), bits, sum(item.nbytes or 0 for item in scales.values()))
    _add(reading, name, packed, scales if weight.is_meta else {})
    if weight.is_meta:
        reading.hidden[name] = "parameter", _unloaded(*data, id(weight))
    reading.assumptions.append(NOT_MOVED)


def _add(reading: Reading, name: str, weight: Weight, scales: dict[str, Any]) -> None:
    reading.weights[name] = weight
    reading.state |= scales.keys()
    reading.hidden |= {key: ("buffer", item) for key, item in scales.items()}


def is_pending(weight: Any) -> bool:
    if not descends_from(weight, "bitsandbytes"):
        return False
    if _is(weight, "Int8Params"):
        return weight.is_floating_point() and not weight.has_fp16_weights
    return _is(weight, "Params4bit") and not weight.bnb_quantized and weight.quant_state is None


def _future_layout(weight: Any) -> tuple[tuple[Shape, torch.dtype], _Tensors]:
    """The packed data that quantizing a float weight gives, and the tensors that go with it."""
    if _is(weight, "Int8Params"):
        return (tuple(weight.shape), torch.int8), {"SCB": ((len(weight),), torch.float32)}
    blocks = math.ceil(weight.numel() / weight.blocksize)
    layout: _Tensors = {"absmax": ((blocks,), torch.float32), "code": ((16,), torch.float32)}
    if weight.compress_statistics:
        layout |= {
            "absmax": ((blocks,), torch.uint8),
            "offset": ((), torch.float32),
            "state2.absmax": ((math.ceil(blocks / _SCALES_PER_NESTED_SCALE),), torch.float32),
            "state2.code": ((256,), torch.float32),
        }
    words = (weight.numel() + 1) // (2 * weight.quant_storage.itemsize)
    data = (words, 1), weight.quant_storage
    return data, {f"quant_state.{name}": item for name, item in layout.items()}


def _unloaded(shape: Shape, dtype: torch.dtype, identity: Any) -> Opaque:
    return Opaque(shape, dtype, math.prod(shape) * dtype.itemsize, "meta", identity)


def _is(value: object, class_name: str) -> bool:
    return descends_from(value, "bitsandbytes", class_name)
