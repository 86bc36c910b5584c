"""The tree of layers behind a frame: building it, folding repeated blocks, and picking ranges."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nbsize.records import schema
from nbsize.records.errors import suggestion
from nbsize.records.inventory import child_path
from nbsize.records.schema import LIST_SEPARATOR, ROOT
from nbsize.report import frames
from nbsize.report.migration import migrated

_NUMBERED = re.compile(r"(.*?)\d+", re.DOTALL)

Pattern = str | re.Pattern[str]

PART_OF_A_MODEL = "The frame has only some of the model's layers. Use the unfiltered frame."


@dataclass(frozen=True)
class Hierarchy:
    """Parallel lists, an entry per layer: the root first, each layer followed by its subtree."""

    layers: list[str]
    #: None where unknown, as it is for an ancestor that has no row.
    types: list[str | None]
    #: Positions in these lists; -1 for the root.
    parents: list[int]
    depths: list[int]

    def positions(self, layers: pd.Series) -> np.ndarray:
        return pd.Index(self.layers).get_indexer(pd.Index(layers))

    def children(self) -> list[Sequence[int]]:
        # Leaves share one empty tuple. A new list for each would trigger garbage collections,
        # which are slow in a process that holds a large model.
        found: dict[int, list[int]] = defaultdict(list)
        for node, parent in enumerate(self.parents[1:], start=1):
            found[parent].append(node)
        return [found.get(node, ()) for node in range(len(self.layers))]

    def short_name(self, node: int) -> str:
        """The layer's name without its parent's path."""
        if node == 0:
            return ROOT
        return self.layers[node].removeprefix(self.layers[self.parents[node]] + ".")

    def ancestors_at(self, depth: int) -> np.ndarray:
        """For each layer its ancestor at ``depth``, or itself if it is no deeper."""
        ancestors = list(range(len(self.layers)))
        for node, parent in enumerate(self.parents):
            if self.depths[node] > depth:
                ancestors[node] = ancestors[parent]
        return np.array(ancestors)

    def to_frame(self) -> pd.DataFrame:
        """``type``, ``parent`` and ``depth``, indexed by ``layer``."""
        parents = [None, *(self.layers[parent] for parent in self.parents[1:])]
        columns = {
            "type": pd.array(self.types, dtype="string"),
            "parent": pd.array(parents, dtype="string"),
            "depth": pd.array(self.depths, dtype="Int64"),
        }
        return pd.DataFrame(columns, index=pd.Index(self.layers, dtype="string", name="layer"))

    def subtree_sums(self, own: pd.DataFrame) -> pd.DataFrame:
        """Add to each row of ``own``, which has one per layer, the rows of its descendants."""
        depths, parents = np.array(self.depths), np.array(self.parents)
        levels = [np.flatnonzero(depths == depth) for depth in range(depths.max(), 0, -1)]
        sums = {}
        for name, cells in own.items():
            exact = pd.api.types.is_integer_dtype(cells)
            amounts = cells.fillna(0).to_numpy(np.int64 if exact else np.float64, copy=True)
            unknown = cells.isna().to_numpy(copy=True)
            for level in levels:
                np.add.at(amounts, parents[level], amounts[level])
                unknown[parents[level][unknown[level]]] = True
            array = pd.arrays.IntegerArray if exact else pd.arrays.FloatingArray
            sums[name] = array(amounts, unknown)
        return pd.DataFrame(sums, index=own.index)


def hierarchy(frame: pd.DataFrame) -> Hierarchy:
    """The layers of a normalized frame and all their ancestors, siblings in the frame's order.

    A layer's parent is the one in the ``parent`` column, or else follows from its dotted path.
    """
    rows = frame.drop_duplicates("layer")
    layers = rows["layer"].tolist()
    stated_parents = dict(zip(layers, optional_cells(rows, "parent"), strict=True))
    stated_types = dict(zip(layers, optional_cells(rows, "type"), strict=True))

    children: dict[str, list[str]] = defaultdict(list)
    placed = {ROOT}
    for layer in layers:
        while layer not in placed:
            placed.add(layer)
            parent = stated_parents.get(layer) or layer.rpartition(".")[0] or ROOT
            children[parent].append(layer)
            layer = parent

    tree = Hierarchy([], [], [], [])
    pending = [(ROOT, -1, 0)]
    while pending:
        layer, parent_position, depth = pending.pop()
        position = len(tree.layers)
        tree.layers.append(layer)
        tree.types.append(stated_types.get(layer))
        tree.parents.append(parent_position)
        tree.depths.append(depth)
        if layer in children:
            pending += [(child, position, depth + 1) for child in reversed(children[layer])]
    if len(tree.layers) < len(placed):
        stranded = min(placed.difference(tree.layers))
        raise ValueError(f"The 'parent' column goes in a circle, at or above layer {stranded!r}.")
    return tree


def optional_cells(frame: pd.DataFrame, column: str) -> list[Any]:
    """A column as a list, with None for ``<NA>``, and all None if the frame lacks it."""
    if column not in frame:
        return [None] * len(frame)
    return [None if cell is pd.NA else cell for cell in frame[column].tolist()]


def fold(tree: Hierarchy) -> tuple[Hierarchy, np.ndarray]:
    """Fold ``h.0.attn`` to ``h.11.attn`` into ``h.*.attn``.

    Returns the tree of such patterns, and for each layer of ``tree`` the position of its pattern.

    Indexed siblings fold when they have the same type. Where a container holds several types,
    the pattern names the type: ``features.*(Conv2d)``. Siblings with numbered names
    (``encoder_layer_0``) fold only when they are containers with the same structure, because
    ``conv1`` and ``conv2`` are seldom the same thing twice.
    """
    children = tree.children()
    structures = _structures(tree, children)
    folded = Hierarchy([], [], [], [])
    positions = np.zeros(len(tree.layers), dtype=np.intp)
    pending = [(ROOT, [0], -1)]
    while pending:
        pattern, members, parent = pending.pop()
        position = len(folded.layers)
        positions[members] = position
        types = dict.fromkeys(name for node in members if (name := tree.types[node]))
        folded.layers.append(pattern)
        folded.types.append(LIST_SEPARATOR.join(types) or None)
        folded.parents.append(parent)
        folded.depths.append(tree.depths[members[0]])
        siblings = [child for node in members for child in children[node]]
        for name, group in reversed(_group(tree, siblings, structures).items()):
            pending.append((child_path(pattern, name), group, position))
    return folded, positions


def repeat_label(pattern: str, *repeats: int) -> str:
    """Given a count for each model of a comparison, it shows them all where they differ."""
    if max(repeats) <= 1:
        return pattern
    counts = repeats if len(set(repeats)) > 1 else repeats[:1]
    return f"{pattern} " + "/".join(f"\N{MULTIPLICATION SIGN}{count}" for count in counts)


def in_range(frame: pd.DataFrame, first: Pattern, last: Pattern) -> np.ndarray:
    """For each row, whether its layer lies between the two, or is or is inside one of them."""
    tree = hierarchy(frame)
    first_start, first_end = _span(tree, first)
    last_start, last_end = _span(tree, last)
    start, end = (first_start, last_end) if first_start <= last_end else (last_start, first_end)
    positions = tree.positions(frame["layer"])
    return (start <= positions) & (positions <= end)


def never_called(frame: pd.DataFrame, tree: Hierarchy) -> np.ndarray:
    """For each layer, whether nothing in it was called. A ModuleList is never called itself."""
    unused = np.ones(len(tree.layers), dtype=bool)
    calls = zip(tree.positions(frame["layer"]), optional_cells(frame, "calls"), strict=True)
    for node, count in calls:
        while count != 0 and node >= 0 and unused[node]:
            unused[node] = False
            node = tree.parents[node]
    return unused


def is_part_of_a_model(frame: pd.DataFrame) -> bool:
    """Whether a normalized layer frame has lost rows. False for any other kind of frame."""
    if frames.kind_of(frame) != "layer":
        return False
    is_root = frame["layer"] == schema.ROOT
    return not is_root.any() or bool(len(frame) <= migrated(frame)["rows_inside"][is_root].iloc[0])


def _group(
    tree: Hierarchy, siblings: list[int], structures: list[int | None]
) -> dict[str, list[int]]:
    """The siblings by the pattern that each folds into. One that does not fold keeps its name."""
    names = {node: tree.short_name(node) for node in siblings}
    indexed: dict[str | None, list[int]] = defaultdict(list)
    numbered: dict[str, list[int]] = defaultdict(list)
    for node, name in names.items():
        if name.isdecimal():
            indexed[tree.types[node]].append(node)
        elif match := _NUMBERED.fullmatch(name):
            numbered[match[1]].append(node)

    def repeats(nodes: list[int]) -> bool:
        return len({names[node] for node in nodes}) > 1

    repeated = {kind: nodes for kind, nodes in indexed.items() if repeats(nodes)}
    patterns = dict(names)
    for kind, nodes in repeated.items():
        patterns |= dict.fromkeys(nodes, f"*({kind})" if kind and len(indexed) > 1 else "*")
    for stem, nodes in numbered.items():
        found = {structures[node] for node in nodes}
        if repeats(nodes) and len(found) == 1 and None not in found:
            patterns |= dict.fromkeys(nodes, stem + "*")

    groups: dict[str, list[int]] = defaultdict(list)
    for node, pattern in patterns.items():
        groups[pattern].append(node)
    return groups


def _structures(tree: Hierarchy, children: list[Sequence[int]]) -> list[int | None]:
    """A number per container, equal where all names and types below are equal; None for leaves."""
    numbers: dict[object, int] = {}
    structures: list[int | None] = [None] * len(children)
    for node in reversed(range(len(children))):
        if children[node]:
            parts = frozenset(
                (tree.short_name(child), tree.types[child], structures[child])
                for child in children[node]
            )
            structures[node] = numbers.setdefault((tree.types[node], parts), len(numbers))
    return structures


def _span(tree: Hierarchy, pattern: Pattern) -> tuple[int, int]:
    """From the first match to the end of what the last one contains."""
    matches = _matches(tree.layers, pattern)
    end = matches[-1]
    while end + 1 < len(tree.layers) and tree.depths[end + 1] > tree.depths[matches[-1]]:
        end += 1
    return matches[0], end


def _matches(layers: list[str], pattern: Pattern) -> list[int]:
    """The layer of that name; failing that, those that start with the regex, or contain it."""
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"A layer range takes names or regexes, not {pattern!r}.")
    if isinstance(pattern, str) and pattern in layers:
        return [layers.index(pattern)]
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is neither a layer nor a regex: {error}.") from error
    for test in (regex.match, regex.search):
        # The root contains everything, so a loose match on its name would select the whole model.
        if found := [node for node, layer in enumerate(layers) if node and test(layer)]:
            return found
    raise ValueError(f"No layer matches {regex.pattern!r}.{suggestion(regex.pattern, layers)}")
