"""The parts of an inventory that only a twin can tell: cast weights, and what quantizers do."""

import dataclasses

import torch

from nbsize.analysis.weight_columns import weight_tensors
from nbsize.models.model_set import ModelSet
from nbsize.readers.module import read_layers
from nbsize.readers.packing import NEEDS_COPY, PROBLEMS
from nbsize.readers.tree import layer_tree
from nbsize.records.errors import TraceError
from nbsize.records.inventory import Inventory
from nbsize.run.phantom_backend import PhantomBackend
from nbsize.run.runner import on_twin


def with_cast_weights(
    model_set: ModelSet, inventory: Inventory, backend: PhantomBackend
) -> Inventory:
    return with_weights_of(on_twin(model_set, backend, read_layers), inventory)


def of_one_rank(model_set: ModelSet, backend: PhantomBackend, rank: int | None) -> Inventory:
    on_twin(model_set, backend, lambda nodes: None, rank)
    assert backend.inventory_after is not None
    return backend.inventory_after


def with_weights_of(twin: Inventory, original: Inventory) -> Inventory:
    """A twin's parameters and buffers, where the model has them and beside what it holds now."""
    by_name = {layer.name: layer for layer in twin.layers}
    layers = []
    for before in original.layers:
        after = by_name.get(before.name, before)
        devices = {tensor.name: tensor.device for tensor in before.tensors}
        weights = [
            dataclasses.replace(tensor, device=devices.get(tensor.name, tensor.device))
            for tensor in weight_tensors(after)
        ]
        others = [item for item in before.tensors if item.role in ("gradient", "attribute")]
        layers.append(dataclasses.replace(after, tensors=weights + others))
    return dataclasses.replace(twin, layers=layers, storages=original.storages)


def of_altered(model_set: ModelSet, original: Inventory) -> Inventory:
    """An altered copy is on the meta device. Its tensors are listed where the model's are."""
    inventory = read_layers(layer_tree(model_set.model, model_set.others))
    devices: dict[str | None, str | None] = {}
    for layer in reversed(original.layers):
        if weights := weight_tensors(layer):
            devices[layer.name] = weights[0].device
        if layer.name in devices:
            devices[layer.parent] = devices[layer.name]
    for layer in inventory.layers:
        device = devices.setdefault(layer.name, devices.get(layer.parent))
        for tensor in layer.tensors:
            if tensor.device == "meta":
                tensor.device = device
    return inventory


def with_packed_sizes(
    model_set: ModelSet, inventory: Inventory, backend: PhantomBackend
) -> Inventory:
    """Runs the quantizers that tell their widths and scales in no other way."""
    recorder = backend.recorder
    reasons = dict(inventory.reasons)

    def evaluate(tensor: torch.Tensor) -> float | None:
        return recorder.values.exact_number(recorder.adopt(tensor))

    try:
        probed = on_twin(model_set, backend, lambda nodes: read_layers(nodes, evaluate))
    except TraceError as error:
        reasons[NEEDS_COPY] += f" {error}"
        return dataclasses.replace(inventory, reasons=reasons, has_unrun_quantizers=False)
    packings = {layer.name: layer.packing for layer in probed.layers}
    layers = [
        dataclasses.replace(layer, packing=packings.get(layer.name, layer.packing))
        if layer.packing
        else layer
        for layer in inventory.layers
    ]
    del reasons[NEEDS_COPY]
    if PROBLEMS in probed.reasons:
        reasons[PROBLEMS] = probed.reasons[PROBLEMS]
    return dataclasses.replace(
        inventory, layers=layers, reasons=reasons, has_unrun_quantizers=False
    )
