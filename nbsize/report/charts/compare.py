"""The largest layers of several models, side by side."""

import altair as alt
import pandas as pd

from nbsize.report import side_by_side
from nbsize.report.charts import bars, style
from nbsize.report.charts.style import Quantity
from nbsize.report.hierarchy import fold, hierarchy, repeat_label
from nbsize.report.names import shortened

_LONGEST_NAME = 28


def compare(frame: pd.DataFrame, by: str | None = None, n: int = 8) -> alt.LayerChart:
    by = style.drawn_metric(frame, by or side_by_side.differing_metric(frame))
    table = _blocks_by_model(frame, by)
    table, other = bars.largest(table, table.abs().max(axis="columns"), n)
    end = bars.axis_end(table.abs().max(axis="columns"), other)
    quantity = Quantity.of_column(frame, by, end)
    legends = _legends(frame, by, quantity)
    rows = pd.DataFrame(
        [
            (name, model, legends[str(model)], size / quantity.divisor, quantity.text(size))
            for name, sizes in table.iterrows()
            for model, size in sizes.items()
        ],
        columns=["name", "model", "legend", "amount", "text"],
    )
    end /= quantity.divisor
    columns = 3 if max(map(len, legends.values())) < 32 else 2
    offset = alt.YOffset("model:N", sort=None, scale=alt.Scale(paddingInner=0.1))
    colour = style.colour_by("legend", list(legends.values()), columns=columns)
    tips = style.tooltips(name="Layer", model="Model", text=quantity.label)
    shown = bars.cut_off(rows, end)
    drawn = bars.bar_marks(shown, quantity, end, yOffset=offset, color=colour, tooltip=tips)
    labels = bars.end_labels(rows, end).encode(yOffset=offset)
    remarks = _settings(frame)
    if frame[by].isna().any():
        remarks.append(style.total_remark(frame[by], quantity))
    heading = style.heading(frame, f"{quantity.label}: models compared", *remarks)
    return style.assemble([drawn, labels], heading, alt.Step(14))


def _blocks_by_model(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    """A row per folded block and a column per model, less the models of which nothing is known."""
    tree = hierarchy(frame)
    folded, patterns = fold(tree)
    sums, repeats = {}, {}
    for model, rows in side_by_side.split(frame).items():
        if rows[by].notna().any():
            nodes = patterns[tree.positions(rows["layer"])]
            sums[model] = rows[by].groupby(nodes).sum().astype(float)
            repeats[model] = rows["present"].groupby(nodes).sum()
    counts = pd.DataFrame(repeats).fillna(0).astype(int)
    labels = {
        node: repeat_label(folded.layers[node], *each)
        for node, each in zip(counts.index, counts.to_numpy().tolist(), strict=True)
    }
    return pd.DataFrame(sums).fillna(0).rename(index=labels)


def _settings(frame: pd.DataFrame) -> list[str]:
    """A line for the settings that the models share, then one for each model that has others."""
    by_model = side_by_side.settings_by_model(frame)
    first = next(iter(by_model.values()), [])
    shared = [text for text in first if all(text in own for own in by_model.values())]
    names = shortened(by_model, _LONGEST_NAME)
    lines = [style.DOT.join(shared)]
    for model, own in by_model.items():
        if others := [text for text in own if text not in shared]:
            lines.append(f"{names[model]}: {style.DOT.join(others)}")
    return lines


def _legends(frame: pd.DataFrame, by: str, quantity: Quantity) -> dict[str, str]:
    """Each model's name with its total, and its ratio to the first."""
    totals = side_by_side.totals(frame, by)
    legends = {}
    names = shortened(totals, _LONGEST_NAME)
    baseline = next(iter(totals.values()), pd.NA)
    for position, (model, total) in enumerate(totals.items()):
        legends[model] = f"{names[model]}: {'unknown' if total is pd.NA else quantity.text(total)}"
        if position > 0 and total is not pd.NA and baseline is not pd.NA and baseline != 0:
            legends[model] += f" ({total / baseline:.2f}\N{MULTIPLICATION SIGN})"
    return legends
