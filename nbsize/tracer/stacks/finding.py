"""Finds the runs of blocks that look alike. Only a rehearsal shows whether they act alike."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.rehearsing import context
from nbsize.introspect.tensors import tensors_in
from nbsize.readers.tree import LISTS, Node

#: A shorter stack takes as long to shorten as to trace.
FEWEST_UNITS = 7
#: Gemma 3 repeats five sliding-window blocks and a global one.
_LONGEST_UNIT = 6
_MOST_SIZES = 4
_SETTINGS = frozenset({bool, int, float, str, type(None)})

#: A block's layers, with the block itself first.
Block = list[Node]


@dataclass(frozen=True)
class Stack:
    """Blocks that follow one another, in units that repeat. A unit is usually a single block."""

    #: For each unit, the names of its layers.
    names: list[list[str]]
    unit_length: int

    @property
    def traced(self) -> tuple[int, int, int, int]:
        """The units that run: the two at the ends, which often differ, and two like the rest."""
        return 0, 1, len(self.names) // 2, len(self.names) - 1


def stacks_in(nodes: list[Node]) -> list[tuple[Stack, list[Block]]]:
    """None of them is inside another."""
    children = Counter(node.parent for node in nodes)
    stacks = []
    taken: set[str] = set()
    for position, node in enumerate(nodes):
        is_long = children[node.name] >= FEWEST_UNITS and node.name not in taken
        if is_long and isinstance(node.module, (nn.Sequential, *LISTS)):
            for blocks, length in _runs(_blocks_in(nodes, position)):
                names = [[item.name for item in unit] for unit in units_of(blocks, length)]
                stacks.append((Stack(names, length), blocks))
                taken.update(*names)
    return stacks


def tensors_of(block: Block) -> list[torch.Tensor]:
    """Its parameters, buffers and plain tensor attributes, with any scales that they have."""
    found: list[torch.Tensor] = []
    for node in block:
        for module in (node.module, *node.internals.values()):
            found += context.own_tensors(module)
    states = filter(None, (vars(item).get("quant_state") for item in found))
    return found + [scale for state in states for scale in tensors_in(state)]


def units_of(blocks: list[Block], length: int) -> list[list[Node]]:
    """The layers of each unit."""
    units = (blocks[at : at + length] for at in range(0, len(blocks), length))
    return [[node for block in unit for node in block] for unit in units]


def is_library_state(value: Any) -> bool:
    """Whether it is the record in which bitsandbytes keeps a weight's scales."""
    return descends_from(value, "bitsandbytes", "QuantState")


def _blocks_in(nodes: list[Node], position: int) -> list[Block]:
    """The children of the list at this position."""
    depth = nodes[position].depth
    blocks: list[Block] = []
    for node in itertools.takewhile(lambda node: node.depth > depth, nodes[position + 1 :]):
        if node.depth == depth + 1:
            blocks.append([])
        blocks[-1].append(node)
    return blocks


def _runs(blocks: list[Block]) -> Iterator[tuple[list[Block], int]]:
    """Each with the length of its unit."""
    kinds = _kinds(blocks)
    start = 0
    while start < len(blocks):
        for length in range(1, _LONGEST_UNIT + 1):
            if (units := _repeats(kinds[start:], length)) >= FEWEST_UNITS:
                yield blocks[start : start + units * length], length
                start += units * length
                break
        else:
            start += 1


def _repeats(kinds: list[Any], length: int) -> int:
    """How many times the first ``length`` kinds occur in a row."""
    agreeing = itertools.takewhile(bool, map(operator.eq, kinds, kinds[length:]))
    return 1 + sum(agreeing) // length


def _kinds(blocks: list[Block]) -> list[Any]:
    """A value for each block, which is equal for blocks that look alike."""
    structures = [_structure(block) for block in blocks]
    kinds: list[Any] = [None] * len(blocks)
    by_structure: dict[Any, list[int]] = {}
    for index, structure in enumerate(structures):
        by_structure.setdefault(structure, []).append(index)
    for number, members in enumerate(by_structure.values()):
        columns = zip(*(_settings(blocks[index]) for index in members), strict=False)
        # A setting that no two blocks share, such as the index, says nothing of their kind.
        telling = [column for column in columns if 1 < len(set(column)) < len(members)]
        for row, index in enumerate(members):
            kinds[index] = number, [column[row] for column in telling]
    return kinds


def _structure(block: Block) -> tuple[Any, ...]:
    return tuple(
        (
            type(node.module),
            node.module.training,
            len(vars(node.module)),
            context.count_hooks(node.module),
            # Checkpointing replaces it.
            getattr(vars(node.module).get("forward"), "__code__", None),
            *(
                (name, item.shape, item.dtype, item.requires_grad)
                for name, item in torch_internals.own_parameters(node.module)
            ),
        )
        for node in block
    )


def _settings(block: Block) -> list[Any]:
    return [
        value if type(value) in _SETTINGS else _sizes(value)
        for node in block
        for name, value in vars(node.module).items()
        if name not in torch_internals.MODULE_MACHINERY and not callable(value)
    ]


def _sizes(value: Any) -> tuple[int, ...] | None:
    """Such as the shift of a window."""
    is_short = type(value) in (tuple, list) and len(value) <= _MOST_SIZES
    return tuple(item for item in value if type(item) is int) if is_short else None
