"""The explorer's table for a compare frame: a row per layer, and the models side by side."""

from dataclasses import replace

import pandas as pd

from nbsize.records import schema
from nbsize.records.layer_columns import Column
from nbsize.report import frames, side_by_side
from nbsize.report.hierarchy import hierarchy
from nbsize.widget.explorer_table import Heading, Table, outline
from nbsize.widget.model_names import short_names


def compare_table(frame: pd.DataFrame) -> Table:
    tree = hierarchy(frame)
    places = outline(tree, tree.positions(frame["layer"]))
    models = {
        name: rows.set_axis(tree.positions(rows["layer"]))
        for name, rows in side_by_side.split(frame).items()
    }
    if not models:
        raise ValueError("This compare frame has no rows, so it has no models to show.")
    headings = [Heading.of(schema.LAYER_COLUMNS["type"], known=bool(places["type"].notna().any()))]
    cells = {}
    for name in (*schema.COMPARED_DESCRIPTIONS, *schema.COMPARED_AMOUNTS):
        if name in frame:
            for heading, values in _family(schema.LAYER_COLUMNS[name], models, places.index):
                headings.append(heading)
                if values is not None:
                    cells[heading.name] = values
    places = places.assign(**_presence(models, places.index))
    short = tuple(short_names(list(models)).values())
    metric = _column_name(opening_metric(frame), next(iter(models)))
    return Table(places.join(pd.DataFrame(cells)), headings, metric, "layer", short)


def opening_metric(frame: pd.DataFrame) -> str:
    """The column that the explorer and its header show first."""
    return side_by_side.differing_metric(frame) or frames.metric(frame)


def _column_name(column: str, model: str) -> str:
    return f"{column}:{model}"


def _family(
    column: Column, models: dict[str, pd.DataFrame], layers: pd.Index
) -> list[tuple[Heading, pd.Series | None]]:
    """A column for each model, then each later model's difference from the first, and ratio.

    A ratio comes without cells, because the browser works it out from subtree totals.
    """
    base = replace(Heading.of(column, known=False), family=column.name)
    # A row that was filtered out holds nothing, like a layer that the model lacks.
    values = {
        model: rows[column.name].reindex(layers, fill_value=0 if column.additive else None)
        for model, rows in models.items()
    }
    short = short_names(list(models))
    own = {
        model: replace(
            base,
            name=_column_name(column.name, model),
            label=f"{base.label}: {short[model]}",
            model=position,
        )
        for position, model in enumerate(models)
    }
    family: list[tuple[Heading, pd.Series | None]] = [(own[m], values[m]) for m in models]
    if not column.additive:
        return family
    first, *others = models
    for model in others:
        difference = replace(
            base,
            name=_column_name(f"{column.name}_diff", model),
            label=f"{short[model]} \N{MINUS SIGN} {short[first]}",
            meaning=f"{base.label} in {model}, minus the same in {first}.",
            signed=True,
        )
        ratio = Heading(
            name=_column_name(f"{column.name}_ratio", model),
            label=f"{short[model]} / {short[first]}",
            unit="ratio",
            meaning=f"{base.label} in {model}, divided by the same in {first}.",
            family=column.name,
            ratio=(own[model].name, own[first].name),
        )
        family += [(difference, values[model] - values[first]), (ratio, None)]
    return family


def _presence(models: dict[str, pd.DataFrame], layers: pd.Index) -> dict[str, pd.Series]:
    """Which models have each layer, and a mark on those that only some of them have."""
    short = short_names(list(models))
    present = pd.DataFrame({short[name]: rows["present"] for name, rows in models.items()}).eq(True)
    digits = ["".join("01"[int(flag)] for flag in has) for has in present.to_numpy()]
    partial = present[present.any(axis="columns") & ~present.all(axis="columns")]
    marks = [
        "only in " + schema.LIST_SEPARATOR.join(partial.columns[has]) for has in partial.to_numpy()
    ]
    return {
        "_presence": pd.Series(digits, present.index, dtype="string").reindex(layers),
        "_mark": pd.Series(marks, partial.index, dtype="string").reindex(layers),
    }
