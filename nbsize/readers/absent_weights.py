"""Weights that a library has taken out of their layers, to bring them back when it needs them."""

import math

import torch
from torch.nn.parameter import is_lazy

from nbsize.introspect import torch_internals
from nbsize.introspect.ancestry import descends_from
from nbsize.libraries import quirks
from nbsize.libraries.quantization.reading import declared_shape
from nbsize.readers.tree import Node
from nbsize.records.inventory import Inventory
from nbsize.records.schema import abridged


def note_absent_weights(inventory: Inventory, nodes: list[Node]) -> None:
    """What such a model holds as it runs is up to that library, so it is not traced."""
    emptied, offloaded = [], []
    for node, layer in zip(nodes, inventory.layers, strict=True):
        if not layer.tensors:
            continue
        if quirks.is_offloaded(node.module):
            offloaded.append(node.name)
        if all(record.nbytes for record in layer.tensors):
            continue
        own = torch_internals.own_parameters(node.module)
        names = {name for name, parameter in own if _is_emptied(node, name, parameter)}
        for record in layer.tensors:
            if record.name in names:
                record.nbytes = record.params = record.trainable_params = None
        if names:
            emptied.append(node.name)
    if emptied:
        inventory.reasons["weights"] = inventory.why_untraceable = (
            f"The parameters of {abridged(emptied)} have been emptied or partitioned, "
            "as by DeepSpeed or FSDP. Size the model before it is wrapped, on meta if need be."
        )
    elif any(descends_from(node.module, "torch", "FullyShardedDataParallel") for node in nodes):
        inventory.why_untraceable = (
            'FSDP1 is not modelled. Size the model before it is wrapped, with parallel="fsdp=8".'
        )
    elif offloaded:
        inventory.why_untraceable = (
            f"Hooks load the weights of {abridged(offloaded)} for each call, and that "
            "offloading is not modelled. To size the model without it, build it on meta."
        )


def _is_emptied(node: Node, name: str, parameter: torch.Tensor) -> bool:
    is_plain = not torch_internals.overrides_dispatch(type(parameter))
    if is_lazy(parameter) or not is_plain or parameter.layout != torch.strided:
        return False
    if parameter.numel():
        return not parameter.is_nested and parameter.untyped_storage().nbytes() == 0
    if quirks.is_partitioned(parameter):
        return True
    declared = declared_shape(node.module) if name == "weight" else None
    # A kernel's shape has at least three dimensions, even where one of them is 0.
    lost_its_shape = parameter.dim() == 1 and hasattr(node.module, "kernel_size")
    return bool(declared and math.prod(declared)) or (name == "weight" and lost_its_shape)
