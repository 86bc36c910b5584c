"""The text summary's table: which layers it lists, the text of each cell, and its layout."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from nbsize.records import schema
from nbsize.records.schema import SHAPE_PATTERN
from nbsize.records.units import format_bytes
from nbsize.report import aggregate
from nbsize.report.hierarchy import (
    Hierarchy,
    Pattern,
    hierarchy,
    in_range,
    never_called,
    optional_cells,
)
from nbsize.report.names import printable

UNKNOWN = "?"

#: In a table that is too wide, names and text first wrap down to these widths. Shapes stay whole.
_SNUG_LAYER, _SNUG_TEXT = 24, 10
#: Then they narrow to each of these (layer, text) widths in turn. Numbers are the last to wrap.
_TIGHTER = ((20, 7), (6, 6))
#: A long list of connections wraps at this width even where there is room.
_WIDEST_TEXT = 40
_GAP = 2
_ASCII_GUIDES = str.maketrans("├└│", "+`|")
#: A shape wraps as a whole, together with the comma that follows it in a list.
_SHAPE = re.compile(SHAPE_PATTERN.pattern + ",?")


@dataclass(frozen=True)
class Extras:
    """The optional columns."""

    trainable: bool
    shapes: bool
    memory: bool


@dataclass(frozen=True)
class Field:
    header: str
    cells: list[str]
    numeric: bool = False


@dataclass(frozen=True)
class Listing:
    """Parallel lists, an entry per line of the table."""

    names: list[str]
    types: list[str | None]
    #: The line of each one's parent, or None if that is not listed.
    parents: list[int | None]
    fields: list[Field]


@dataclass(frozen=True)
class _Branch:
    """A name after its tree guides, which carry on beside it when it wraps."""

    guide: str
    continuation: str
    label: Text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self.guide) + self.label.cell_len)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # In a deep tree the outer guides give way, so that the name keeps some room.
        cut = max(0, len(self.guide) - options.max_width // 2)
        room = max(1, options.max_width - len(self.guide) + cut)
        for number, line in enumerate(self.label.wrap(console, room, overflow="fold")):
            guide = self.continuation if number else self.guide
            guide = guide.translate(_ASCII_GUIDES) if options.ascii_only else guide
            yield Text.assemble((guide[cut:], "dim"), line, no_wrap=True, overflow="crop")


def build_listing(
    frame: pd.DataFrame, depth: int | None, layer_range: Sequence[Pattern] | None, extras: Extras
) -> Listing:
    """A container's amounts are those of its whole subtree, as a nested model's are in Keras."""
    tree = hierarchy(frame)
    positions = tree.positions(frame["layer"])
    # For each layer, the one whose line includes it: itself, or an ancestor if it is too deep.
    listed_as = tree.ancestors_at(max(tree.depths) if depth is None else depth)
    wanted = listed_as
    if layer_range is not None:
        wanted = listed_as[positions[in_range(frame, *layer_range)]]
    nodes = sorted(set(wanted.tolist()))
    if not extras.memory:
        # The loss has nothing to show but its memory.
        nodes = [node for node in nodes if tree.layers[node] != schema.LOSS]
    lines = {node: line for line, node in enumerate(nodes)}
    parents = [lines.get(tree.parents[node]) for node in nodes]
    subtotals = aggregate.tree(frame).iloc[nodes]

    def own(column: str) -> list[Any]:
        cells = dict(zip(positions.tolist(), optional_cells(frame, column), strict=True))
        return [cells.get(node) for node in nodes]

    def amounts(header: str, column: str, show: Callable[[int], str]) -> list[Field]:
        if column not in frame:
            return []
        cells = [UNKNOWN if n is None else show(n) for n in optional_cells(subtotals, column)]
        return [Field(header, cells, numeric=True)]

    fields = []
    traced = any(optional_cells(frame, "output_shape"))
    if traced:
        unused = never_called(frame, tree)
        shapes = zip(own("output_shape"), nodes, strict=True)
        fields.append(Field("Output shape", [_output(text, unused[n]) for text, n in shapes]))
    if extras.shapes or (not traced and any(own("weight_shape"))):
        fields.append(Field("Weight shape", [shape or "" for shape in own("weight_shape")]))
    if extras.shapes:
        fields.append(Field("Bias shape", [shape or "" for shape in own("bias_shape")]))
    fields += amounts("Params", "params", "{:,}".format)
    if extras.trainable:
        counts = (optional_cells(subtotals, name) for name in ("params", "trainable_params"))
        fields.append(Field("Trainable", list(map(_trainable, *counts))))
    fields += amounts("Weights", "weight_bytes", format_bytes)
    if extras.memory:
        fields += amounts("Training sum", "train_bytes", format_bytes)
        fields += amounts("Inference sum", "inference_bytes", format_bytes)
    sources = _sources(frame, tree, listed_as.tolist())
    # A container has the same source as its first layer, which must not count as a branch.
    containers = {tree.parents[node] for node in listed_as.tolist()}
    if not _is_chain([read for node, read in sources.items() if node not in containers]):
        fields.append(Field("Connected to", [_relative(tree, n, sources[n]) for n in nodes]))

    names = [
        tree.layers[node] if parent is None else tree.short_name(node)
        for node, parent in zip(nodes, parents, strict=True)
    ]
    return Listing(names, [tree.types[node] for node in nodes], parents, fields)


def layer_table(listing: Listing, width: int) -> Table:
    """Cells are ``Text``, never strings, which rich would read as markup."""
    branches = _branches(listing)
    header = "Layer (type)" if any(listing.types) else "Layer"
    natural = [max([len(header), *(len(b.guide) + b.label.cell_len for b in branches)])]
    for field in listing.fields:
        natural.append(min(max(map(cell_len, [field.header, *field.cells])), _WIDEST_TEXT))
    numeric = [False, *(field.numeric for field in listing.fields)]
    snug = [_SNUG_LAYER, *map(_snug_width, listing.fields)]
    tighter = [
        [layer, *(_snug_width(field) if field.numeric else text for field in listing.fields)]
        for layer, text in _TIGHTER
    ]
    room = width - _GAP * len(listing.fields)
    widths = natural
    # The widths are set here, because rich would wrap numbers as readily as text.
    for floors in (snug, *tighter, [1] * len(natural)):
        widths = _narrowed(widths, floors, room)

    table = Table(box=box.HORIZONTALS, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    headers = [header, *(field.header for field in listing.fields)]
    for title, is_number, column_width in zip(headers, numeric, widths, strict=True):
        table.add_column(
            title, justify="right" if is_number else "left", width=column_width, overflow="fold"
        )
    for line, branch in enumerate(branches):
        table.add_row(branch, *(Text(printable(field.cells[line])) for field in listing.fields))
    return table


def _output(shape: str | None, unused: bool) -> str:
    if shape is None:
        return "unused" if unused else ""
    return "multiple" if schema.CALL_SEPARATOR in shape else shape


def _trainable(params: int | None, trainable: int | None) -> str:
    if params == 0:
        return "-"
    if params is None or trainable is None:
        return UNKNOWN
    if trainable == params:
        return "yes"
    return "partly" if trainable else "no"


def _sources(frame: pd.DataFrame, tree: Hierarchy, listed_as: list[int]) -> dict[int, list[int]]:
    """What each layer reads, where one that is too deep to list is its listed ancestor."""
    nodes = dict(zip(tree.layers, listed_as, strict=True))
    sources: dict[int, list[int]] = defaultdict(list)
    for layer, inputs in zip(frame["layer"], optional_cells(frame, "inputs"), strict=True):
        reader = nodes[layer]
        # A layer's own name may contain the separator.
        names = [inputs] if inputs in nodes else (inputs or "").split(schema.LIST_SEPARATOR)
        for source in (nodes[name] for name in names if name in nodes):
            if source != reader and source not in sources[reader]:
                sources[reader].append(source)
    return sources


def _is_chain(reads: list[list[int]]) -> bool:
    """Given what each leaf reads: none has two sources, and no source has two readers."""
    sources = [source for read in reads for source in read]
    return all(len(read) <= 1 for read in reads) and len(set(sources)) == len(sources)


def _relative(tree: Hierarchy, node: int, sources: list[int]) -> str:
    """Each source's name, less the path it shares with the reader, but never a bare index."""
    reader = tree.layers[node].split(".")
    names = []
    for source in sources:
        steps = tree.layers[source].split(".")
        shared = 0
        while shared < len(steps) - 1 and steps[: shared + 1] == reader[: shared + 1]:
            shared += 1
        while shared and steps[shared].isdecimal():
            shared -= 1
        names.append(".".join(steps[shared:]))
    return schema.LIST_SEPARATOR.join(names)


def _snug_width(field: Field) -> int:
    """Enough for any number, or for any one shape."""
    if field.numeric:
        return max(map(len, [field.header, *field.cells]))
    shapes = (shape for cell in field.cells for shape in _SHAPE.findall(cell))
    return max([_SNUG_TEXT, *map(len, shapes)])


def _narrowed(widths: list[int], floors: list[int], room: int) -> list[int]:
    """Take from the column that is furthest above its floor, until they fit or none is."""
    widths = list(widths)
    while sum(widths) > room:
        column = max(range(len(widths)), key=lambda c: widths[c] / floors[c])
        if widths[column] <= floors[column]:
            break
        widths[column] -= 1
    return widths


def _branches(listing: Listing) -> list[_Branch]:
    last_children = {parent: line for line, parent in enumerate(listing.parents)}
    branches: list[_Branch] = []
    for line, parent in enumerate(listing.parents):
        kind = listing.types[line]
        label = Text.assemble(
            (printable(listing.names[line]), "bold" if line in last_children else ""),
            (f" ({printable(kind)})" if kind else "", "cyan"),
        )
        if parent is None:
            branches.append(_Branch("", "", label))
            continue
        above = branches[parent].continuation
        guide, below = ("└ ", "  ") if last_children[parent] == line else ("├ ", "│ ")
        branches.append(_Branch(above + guide, above + below, label))
    return branches
