import pandas as pd
import pytest

from nbsize.records import schema
from tests.report.examples import through_csv, two_blocks
from tests.report.test_charts import marks, texts


def allocations():
    rows = [
        (500, "activation", "0", "addmm", "net.py:7"),
        (300, "weight", "0", None, None),
        (150, "grad", "1", "mm", "net.py:7"),
        (50, "temporary", "1", "mm", "<b>.py:9"),
    ]
    names = ["bytes", "category", "layer", "op", "source"]
    values = dict(zip(names, zip(*rows, strict=True), strict=True))
    blank = {name: [None] * 4 for name in schema.ALLOCATION_COLUMNS}
    return schema.build_frame(blank | values, schema.ALLOCATION_COLUMNS)


@pytest.mark.parametrize("trip", [pd.DataFrame.copy, through_csv])
def test_groups_sum_to_the_peak(trip):
    report = trip(allocations()).size_report
    assert report.totals().to_dict() == {"bytes": 1000}
    lines = report.by_line()
    assert lines.index.fillna("").tolist() == ["net.py:7", "", "<b>.py:9"]
    assert lines.loc["net.py:7"].tolist() == ["net.py:7", 2, 650, 0.65]
    assert report.by_layer()["bytes"].to_dict() == {"0": 800, "1": 200}
    assert report.by_op().loc["mm", "bytes"] == 200
    assert report.top(1)[["source", "share"]].to_numpy().tolist() == [["net.py:7", 0.5]]


def test_the_chart_splits_each_line_by_category():
    chart = allocations().size_report.chart()
    rows = marks(chart).query("name == 'net.py:7' and exact > 0")
    assert dict(zip(rows["part"], rows["exact"], strict=True)) == {
        "Activations": 500,
        "Gradients": 150,
    }
    assert {"(no line)", "<b>.py:9", "650 B"} <= set(texts(chart))


@pytest.mark.parametrize("known", [[], ["source"], ["op"]])
def test_a_snapshot_that_knows_little(known):
    unknown = set(schema.ALLOCATION_COLUMNS) - {"bytes", *known}
    report = allocations().assign(**dict.fromkeys(unknown, pd.NA)).size_report
    assert report.by_layer()["bytes"].tolist() == [1000]
    assert marks(report.chart())["exact"].sum() == 1000
    assert set(marks(report.chart())["part"]) == {"Unclassified"}


def test_nothing_alive():
    report = allocations().head(0).size_report
    assert report.by_line().empty
    assert "0 B in total" in texts(report.chart())


def test_a_total_or_a_second_copy_is_refused():
    frame = allocations()
    frame.loc[4] = frame.sum(numeric_only=True)
    with pytest.raises(ValueError, match="last row is the total"):
        frame.size_report.by_line()
    with pytest.raises(ValueError, match="concatenated"):
        pd.concat([allocations()] * 2).size_report.totals()


def test_the_wrong_kind_of_frame():
    with pytest.raises(ValueError, match="needs an allocations frame, not a layer frame"):
        two_blocks().size_report.by_line()
