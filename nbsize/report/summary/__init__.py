"""The text summary: the settings and the peaks, a table of layers, then the totals."""

import io
import shutil
from collections.abc import Callable, Sequence

import pandas as pd
from rich.console import Console, Group
from rich.text import Text

from nbsize.records import notes, schema
from nbsize.report import frames
from nbsize.report.aggregate import check_count
from nbsize.report.layer_range import Pattern
from nbsize.report.names import printable
from nbsize.report.settings import settings
from nbsize.report.summary.listing import Extras, build_listing
from nbsize.report.summary.text_table import layer_table
from nbsize.report.summary.totals import labelled, peak_lines, totals_lines
from nbsize.report.tensor_amounts import as_layer_amounts, is_weight

__all__ = ["Extras", "summary"]

_SHORTEST_LINE = 40
#: For output that goes to a function, a file or a pipe, where no terminal sets a width.
_UNBOUND_LINE = 120
_NAMED_SETTINGS = ("device", "precision", "optimizer")
_SUMS = "The sums add up memory that is never all in use at once. To see what fits, use the peaks."


def summary(
    frame: pd.DataFrame,
    depth: int | None,
    layer_range: Sequence[Pattern] | None,
    extras: Extras,
    line_length: int | None,
    print_fn: Callable[[str], object] | None,
) -> None:
    if depth is not None:
        check_count(depth, "depth")
    if line_length is not None:
        check_count(line_length, "line_length", least=_SHORTEST_LINE)
    if layer_range is not None and (
        not isinstance(layer_range, list | tuple) or len(layer_range) != 2
    ):
        raise ValueError(f"layer_range must be a pair (first, last), not {layer_range!r}.")
    layers = _tensors_as_layers(frame) if frames.kind_of(frame) == "tensor" else frame

    text = io.StringIO()
    console = _console(line_length, text if print_fn else None)
    listing = build_listing(layers, depth, layer_range, extras)
    lines = [*([_SUMS] if extras.memory else []), *frames.note_lines(frame)]
    remarks = [Text(printable(line), style="dim") for line in lines]
    table = layer_table(listing, console.width)
    console.print(Group(_heading(frame, layers), table, Text(), totals_lines(layers), *remarks))
    if print_fn:
        for line in text.getvalue().splitlines():
            print_fn(line.rstrip())


def _console(width: int | None, file: io.StringIO | None) -> Console:
    if file is not None:
        return Console(
            file=file, width=width or _UNBOUND_LINE, color_system=None, force_jupyter=False
        )
    console = Console(width=width)
    if width is None and not (console.is_terminal or console.is_jupyter):
        console.width = shutil.get_terminal_size((_UNBOUND_LINE, 0)).columns
    return console


def _heading(frame: pd.DataFrame, layers: pd.DataFrame) -> Group:
    facts = notes.facts(frame)
    others = settings(frame)
    others.pop("input", None)
    lines = {
        "Model": facts.get("model"),
        "Input (assumed)" if facts.get("input_assumed") else "Input": facts.get("input"),
        **{name.capitalize(): others.pop(name, None) for name in _NAMED_SETTINGS},
        "Settings": "; ".join(others.values()),
        **dict(peak_lines(layers)),
    }
    return labelled((label, str(value)) for label, value in lines.items() if value)


def _tensors_as_layers(frame: pd.DataFrame) -> pd.DataFrame:
    """A layer frame in which each tensor is a leaf below its layer."""
    frames.require(frame, schema.TENSOR_COLUMNS, "summary()")
    dtypes = frame.loc[is_weight(frame), "dtype"].dropna().unique()
    amounts = as_layer_amounts(frame, dtypes)
    places = {"layer": "tensor", "type": "dtype", "parent": "layer", "weight_shape": "shape"}
    leaves = pd.DataFrame({name: frame[source] for name, source in places.items()} | amounts)
    owners = frame.drop_duplicates("layer")[["layer", "type", "parent"]]
    owners = owners.assign(**dict.fromkeys(amounts, 0))
    return pd.concat([owners, leaves], ignore_index=True)
