"""The blocks that a model repeats, which are what people checkpoint and shard."""

from collections import Counter, defaultdict

from torch import nn

from nbsize.introspect.modules import ForeignLayer
from nbsize.libraries import peft
from nbsize.readers.tree import Node

LISTS = (nn.ModuleList, nn.ModuleDict)


def repeated_blocks(nodes: list[Node]) -> set[str]:
    """Composite layers that stand in a list or sequence, of a type that does so more than once."""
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
