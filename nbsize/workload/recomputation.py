"""The ``checkpointing`` option: a twin's chosen blocks are recomputed in backward."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbsize.introspect import torch_internals
from nbsize.introspect.foreign import ForeignLayer
from nbsize.introspect.overriding import override
from nbsize.libraries import peft, quirks
from nbsize.options.parsers import describe_value
from nbsize.readers.tree import Node

#: A layer's class, or a pattern for its name.
BlockChoice = type | str

_LISTS = (nn.ModuleList, nn.ModuleDict)


def recompute_blocks(nodes: list[Node], choice: bool | Sequence[BlockChoice]) -> None:
    if not choice:
        return
    switched: set[str] = set()
    if choice is True:
        switched = {node.name for node in _with_switches(nodes) if _flip_switch(node)}
    for node in _outermost(nodes, _chosen(nodes, choice) | switched):
        if node.name in switched:
            continue
        if isinstance(node.module, torch.jit.ScriptModule | ForeignLayer):
            torch_internals.wrap_call(node.module, _recomputed)
        else:
            # The forward and not the call, which a model may go round.
            override(node.module, forward=_recomputed(node.module.forward))
    for node in nodes:
        quirks.prepare_recomputation(node.module)


def check_choice(nodes: list[Node], choice: bool | Sequence[BlockChoice]) -> None:
    """A choice that selects nothing is an error."""
    if choice is True:
        if not _with_switches(nodes) and not _repeated_blocks(nodes):
            raise ValueError(
                "checkpointing=True found no repeated blocks. "
                "Pass module types or name patterns such as 'encoder.*'."
            )
    elif choice:
        for item in choice:
            if not any(_matches(node, item) for node in nodes):
                raise ValueError(f"checkpointing: no layer matches {describe_value(item)!r}.")


def _chosen(nodes: list[Node], choice: Literal[True] | Sequence[BlockChoice]) -> set[str]:
    if choice is True:
        return _repeated_blocks(nodes)
    return {node.name for node in nodes if any(_matches(node, item) for item in choice)}


def _with_switches(nodes: list[Node]) -> list[Node]:
    names = {node.name for node in nodes if quirks.checkpointing_switch(node.module)}
    return _outermost(nodes, names)


def _flip_switch(node: Node) -> bool:
    switch = quirks.checkpointing_switch(node.module)
    assert switch is not None
    try:
        switch()
    except (AssertionError, NotImplementedError, ValueError):
        # Some models have the method only to refuse.
        return False
    return True


def _outermost(nodes: list[Node], chosen: set[str]) -> list[Node]:
    covered: set[str | None] = set()
    outermost = []
    for node in nodes:
        if node.parent in covered:
            covered.add(node.name)
        elif node.name in chosen:
            covered.add(node.name)
            outermost.append(node)
    return outermost


def _matches(node: Node, choice: BlockChoice) -> bool:
    if isinstance(node.module, _LISTS):
        return False
    if isinstance(choice, type):
        layer = node.module.layer if isinstance(node.module, ForeignLayer) else node.module
        return isinstance(layer, choice)
    return fnmatchcase(node.name, choice) or type(node.module).__name__ == choice


def _repeated_blocks(nodes: list[Node]) -> set[str]:
    """Composite layers that stand in a list or sequence, of a type that does so more than once."""
    children: dict[str | None, list[Node]] = defaultdict(list)
    for node in nodes:
        children[node.parent].append(node)
    listed = [
        child
        for node in nodes
        if isinstance(node.module, (nn.Sequential, ForeignLayer, *_LISTS))
        for child in children[node.name]
        if children[child.name] and not isinstance(child.module, _LISTS)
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


def _recomputed(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda *inner: call(*inner, **kwargs), *args, use_reentrant=False)

    return run
