"""Which of a model's modules are layers, what they are called, and which blocks repeat."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.modules import ForeignLayer
from nbsize.libraries import peft
from nbsize.libraries.quantization.readers import is_internal
from nbsize.records.inventory import child_path
from nbsize.records.limits import MAX_LAYERS, MAX_NESTING, LimitError
from nbsize.records.schema import ROOT

LISTS = (nn.ModuleList, nn.ModuleDict)


@dataclass(slots=True)
class Node:
    name: str
    module: nn.Module
    parent: str | None
    depth: int
    #: Its quantizers and the modules inside them, by relative path. They get no rows of their own.
    internals: dict[str, nn.Module] = field(default_factory=dict)
    #: What ``torch.compile`` has put around the module. It gets no row, and adds nothing to names.
    wrapper: nn.Module | None = None

    @property
    def as_held(self) -> nn.Module:
        """The module as its parent holds it and calls it."""
        return self.module if self.wrapper is None else self.wrapper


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
    while (inner := torch_internals.compiled_original(node.module)) is not None:
        node = replace(node, module=inner, wrapper=node.as_held)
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


def repeated_blocks(nodes: list[Node]) -> set[str]:
    """The blocks that people checkpoint and shard, such as a transformer's layers.

    A block has children, is an item of a list or a Sequential, and is not the only one of its type.
    """
    children: dict[str | None, list[Node]] = defaultdict(list)
    for node in nodes:
        children[node.parent].append(node)
    listed = [
        child
        for node in nodes
        if isinstance(node.module, (nn.Sequential, ForeignLayer, *LISTS))
        for child in children[node.name]
        if children[child.name] and not isinstance(child.module, LISTS)
        if not peft.is_adapted(child.module)
    ]
    counts = Counter(type(node.module) for node in listed)
    blocks = {node.name for node in listed if counts[type(node.module)] > 1}
    # A plain Sequential of blocks is a stage, and the blocks are what people checkpoint.
    return blocks - {
        node.name
        for node in listed
        if type(node.module) is nn.Sequential
        and any(child.name in blocks for child in children[node.name])
    }


def outermost(nodes: list[Node], chosen: set[str]) -> list[Node]:
    covered: set[str | None] = set()
    found = []
    for node in nodes:
        if node.parent in covered:
            covered.add(node.name)
        elif node.name in chosen:
            covered.add(node.name)
            found.append(node)
    return found
