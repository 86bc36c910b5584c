"""The inventory of a Keras model, from its variables."""

import math
import re
from typing import Any

import torch

from nbsize.introspect.tensors import dtype_name
from nbsize.models.keras import internals
from nbsize.models.keras.mirror import Mirror
from nbsize.readers.tree import layer_tree
from nbsize.records.inventory import (
    Inventory,
    LayerRecord,
    Packing,
    Role,
    Shape,
    TensorRecord,
    named_bits,
)
from nbsize.records.units import packed_bytes

_WEIGHT_NAME = re.compile(r"kernel$|embeddings$|^gamma$")
_QUANTIZED_WEIGHT = re.compile(r"(quantized_|reverse_)?(kernel|embeddings)")
_QUANTIZATION_STATE = re.compile(r"scale|zero|g_idx|amax")
_BITS = {"int8": 8, "int4": 4, "float8": 8}
COMPILED = (
    "nbsize traces its own optimizer= and loss= options, not those given to compile(). The "
    "compiled optimizer's variables count as other_bytes, and are not part of any peak."
)
_UNKNOWN_PACKING = "Keras does not say how {} is packed."


def read_keras(root: Mirror) -> Inventory:
    """Batch norm's statistics are non-trainable parameters, as Keras counts them."""
    inventory = Inventory([])
    trainable = {id(variable) for variable in root.layer.trainable_weights}
    owners: dict[int, TensorRecord] = {}
    for node in layer_tree(root):
        mirror = node.module
        assert isinstance(mirror, Mirror)
        layer = LayerRecord(node.name, type(mirror).__name__, node.parent, node.depth)
        for name, variable in mirror.variables().items():
            shape = _logical_shape(mirror.layer, name, variable)
            record = _record(layer, name, variable, shape)
            if id(variable) in trainable:
                record.trainable_params = record.params
            if (owner := owners.setdefault(id(variable), record)) is not record:
                record.shared_with = owner
                record.nbytes = record.params = record.trainable_params = 0
            elif record.params is None:
                inventory.reasons["params"] = _UNKNOWN_PACKING.format(record.path)
            layer.tensors.append(record)
            gradient = getattr(internals.stored_value(variable), "grad", None)
            if owner is record and isinstance(gradient, torch.Tensor):
                layer.tensors.append(_torch_record(layer, f"{name}.grad", "gradient", gradient))
            if name == "bias":
                layer.bias_shape = shape
            elif layer.weight_shape is None and _WEIGHT_NAME.search(name):
                layer.weight_shape = shape
        if mode := _quantization_mode(mirror.layer):
            _pack(layer, mode)
        if isinstance(mirror.layer, internals.keras().layers.TorchModuleWrapper):
            # Keras tracks a wrapped module's parameters but not its buffers.
            buffers = mirror.layer.module.named_buffers()
            layer.tensors += [_torch_record(layer, name, "buffer", item) for name, item in buffers]
        inventory.layers.append(layer)
    _add_optimizer(inventory, root.layer)
    return inventory


def _add_optimizer(inventory: Inventory, model: Any) -> None:
    """Adds the variables of a compiled model's optimizer. They do not count as weights."""
    optimizer, root = getattr(model, "optimizer", None), inventory.layers[0]
    if not isinstance(optimizer, internals.keras().optimizers.Optimizer):
        return
    inventory.assumptions.append(COMPILED)
    for variable in optimizer.variables:
        record = _record(root, f"optimizer.{variable.name}", variable, None)
        record.role, record.params = "attribute", 0
        root.tensors.append(record)


def _quantization_mode(layer: Any) -> str | None:
    """Containers, and layers that cannot be quantized, may carry a quantized policy too."""
    names = (variable.name for variable in internals.own_variables(layer))
    has_state = any(map(_QUANTIZATION_STATE.search, names))
    return getattr(layer, "quantization_mode", None) if has_state else None


def _logical_shape(layer: Any, name: str, variable: Any) -> Shape | None:
    is_packed = "int" in variable.dtype and _quantization_mode(layer) not in (None, "int8")
    if not is_packed or not _QUANTIZED_WEIGHT.fullmatch(name):
        return tuple(variable.shape)
    if name.endswith("kernel"):
        shape = getattr(layer, "kernel_shape", None)
        return None if shape is None else tuple(shape)
    if not (hasattr(layer, "input_dim") and hasattr(layer, "output_dim")):
        return None
    table = layer.input_dim, layer.output_dim
    return table[::-1] if name.startswith("reverse") else table


def _record(layer: LayerRecord, name: str, variable: Any, logical: Shape | None) -> TensorRecord:
    stored = tuple(variable.shape)
    value = internals.stored_value(variable)
    device = str(value.device) if isinstance(value, torch.Tensor) else _platform(value)
    nbytes = math.prod(stored) * max(8, named_bits(variable.dtype)) // 8
    params = None if logical is None else math.prod(logical)
    return TensorRecord(
        layer.name, name, "parameter", stored, variable.dtype, device, nbytes, params
    )


def _platform(value: Any) -> str | None:
    platform = getattr(getattr(value, "device", None), "platform", None)
    return platform if isinstance(platform, str) else None


def _torch_record(layer: LayerRecord, name: str, role: Role, tensor: torch.Tensor) -> TensorRecord:
    dtype, device = dtype_name(tensor.dtype), str(tensor.device)
    return TensorRecord(layer.name, name, role, tuple(tensor.shape), dtype, device, tensor.nbytes)


def _pack(layer: LayerRecord, mode: str) -> None:
    """Keras counts scales as parameters, and nbsize does not."""
    bits = _BITS.get(mode)
    packed = scales = 0
    for record in layer.tensors:
        if record.role != "parameter":
            continue
        nbytes = record.nbytes or 0
        if _QUANTIZATION_STATE.search(record.name):
            record.params = record.trainable_params = 0
            if "amax" in record.name:
                # The history of maxima serves only training.
                nbytes = 0
            scales += nbytes
        elif bits and record.params and _QUANTIZED_WEIGHT.fullmatch(record.name):
            nbytes = packed_bytes(record.params, bits)
        packed += nbytes
    layer.packing = Packing(bits, packed, scales)
