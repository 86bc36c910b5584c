"""Which of a model's modules are layers, and what they are called."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.libraries.quantization.readers import is_internal
from nbsize.records.inventory import child_path
from nbsize.records.limits import MAX_LAYERS, MAX_NESTING, LimitError
from nbsize.records.schema import ROOT


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    module: nn.Module
    parent: str | None
    depth: int
    #: The quantizers that serve it and the modules inside them, by relative path. None is a layer.
    internals: dict[str, nn.Module] = field(default_factory=dict)


def layer_tree(model: nn.Module, others: Mapping[str, nn.Module] | None = None) -> list[Node]:
    """The order and names of ``named_modules()``: a module that is used twice appears once.

    ``others`` are further models that a step uses. They come last, as children of the root.
    """
    nodes: dict[int, Node] = {}
    _visit(Node(ROOT, model, None, 0), nodes, {})
    for name, other in (others or {}).items():
        _visit(Node(name, other, ROOT, 1), nodes, {})
    return list(nodes.values())


def _visit(node: Node, nodes: dict[int, Node], ancestors: dict[int, str]) -> None:
    identity = id(node.module)
    if identity in ancestors:
        raise LimitError(
            f"The model contains itself: {node.name} is its own ancestor "
            f"{ancestors[identity]}. Keep the back reference in a list or a weakref."
        )
    if identity in nodes:
        return
    if node.depth > MAX_NESTING:
        raise LimitError(f"The model's modules are nested more than {MAX_NESTING} deep.")
    if len(nodes) == MAX_LAYERS:
        raise LimitError(f"The model has more than {MAX_LAYERS:,} layers.")
    nodes[identity] = node
    ancestors[identity] = node.name
    for name, child in torch_internals.own_children(node.module):
        if is_internal(name, child):
            node.internals.update(child.named_modules({node.module}, prefix=name))
        else:
            below = Node(child_path(node.name, name), child, node.name, node.depth + 1)
            _visit(below, nodes, ancestors)
    del ancestors[identity]


def owned_parameters(nodes: list[Node]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter once, with the layer that owns it.

    Quantizers come last, because they also register the weights they take statistics from.
    """
    holders = [(node.name, node.module) for node in nodes]
    holders += [(node.name, module) for node in nodes for module in node.internals.values()]
    seen: set[int] = set()
    for layer, module in holders:
        for _, parameter in torch_internals.own_parameters(module):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield layer, parameter
