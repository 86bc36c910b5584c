"""A chart with a budget draws all that the budget must hold, and says whether it does."""

import pandas as pd
import pytest

from nbsize.records import notes, schema
from tests.report.examples import trained
from tests.report.test_charts import GIB, marks, texts, timeline


def said(chart):
    return " ".join(chart.title.subtitle)


def whole_timeline():
    """Its tensors peak at 3 GiB, and the device needs 1 GiB more."""
    return timeline().assign(
        overhead_bytes=GIB, margin_bytes=0, card="cuda", phase=["start", *["forward"] * 8, "end"]
    )


def test_a_timeline_stands_on_its_overhead():
    chart = whole_timeline().size_report.chart(budget="3.5GiB")
    assert marks(chart).drop(columns="step").sum(axis="columns").max() == 4
    assert "does not fit: it needs 4.00 GiB of 3.50 GiB" in said(chart)
    assert "Needs 4.00 GiB" in texts(chart)
    assert "The step fits" in said(whole_timeline().size_report.chart(budget="4GiB"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda frame: frame.drop(columns="overhead_bytes"), "beyond its tensors"),
        (lambda frame: frame.head(3), "only some of its rows"),
        (lambda frame: frame[frame["live_bytes"] == GIB], "only some of its rows"),
    ],
)
def test_a_timeline_that_cannot_tell_says_why(change, reason):
    words = said(change(whole_timeline()).size_report.chart(budget="24GiB"))
    assert "Cannot tell" in words
    assert reason in words


def test_a_timeline_that_leaks_or_is_over_already_does_not_fit():
    leaking = notes.annotate(whole_timeline(), {"leaks": "train"})
    assert "Cannot tell" in said(leaking.size_report.chart(budget="24GiB"))
    # It needs 4 GiB at first, which leaves room for ten steps of 2 GiB.
    growing = whole_timeline().assign(growth_bytes=2 * 2**30)
    assert "out of memory after 10 steps" in said(growing.size_report.chart(budget="24GiB"))
    assert "does not fit" in said(timeline().size_report.chart(budget="2GiB"))


def test_several_gpus_have_parts_of_their_own():
    frame = trained().assign(
        **dict.fromkeys([*schema.CUDA_COLUMNS, "inference_peak_communication_bytes"], 0),
        train_peak_communication_bytes=[0, 0, 40, 0],
    )
    rows = marks(frame.size_report.chart("peak")).query("name == 'Training'")
    assert rows.set_index("part").loc[["Weights", "Communication"], "exact"].tolist() == [60, 40]


def test_the_peak_chart_counts_the_margin():
    frame = trained().assign(train_margin_bytes=[20, 0, 0, 0], inference_margin_bytes=0)
    chart = frame.size_report.chart("peak", budget="1010B")
    assert "may fit: it needs 1000 B of 1010 B" in said(chart)
    assert "the 10 B left is less than the safety margin of 20 B" in said(chart)
    assert {"Margin", "1020 B"} <= set(texts(chart))


def test_the_peak_chart_counts_a_leak():
    chart = trained().assign(growth_bytes=[0, 0, 490, 0]).size_report.chart("peak", budget="2000B")
    assert "Training runs out of memory after 2 steps" in said(chart)


def test_inference_does_not_answer_for_training_that_failed():
    chart = trained().assign(train_peak_bytes=pd.NA).size_report.chart("peak", budget="2000B")
    assert said(chart).startswith("Cannot tell whether training fits.")


def swept(**columns):
    values = {
        "batch_size": [1, 2, 3],
        "train_peak_bytes": [2000, 3000, 4000],
        "train_required_bytes": [3000, 4000, 5000],
        "train_margin_bytes": [60, 80, 100],
        "card": ["cuda"] * 3,
    }
    return schema.build_frame(values | columns, schema.SWEEP_COLUMNS)


@pytest.mark.parametrize(
    ("frame", "by", "fitting"),
    [
        (swept(), None, [True, False, False]),
        (swept(), "train_peak_bytes", [True, False, False]),
        (swept(train_margin_bytes=[0, 0, 0]), None, [True, True, False]),
        (swept().drop(columns=["train_margin_bytes", "card"]), None, [True, False, False]),
        (swept(train_margin_bytes=[0, None, 0]), None, [True, False, False]),
        (swept(growth_bytes=[8, 8, 8]), None, [False, False, False]),
    ],
)
def test_a_sweep_marks_what_fits(frame, by, fitting):
    chart = frame.size_report.chart(by=by, budget="4050B")
    assert marks(chart)["fits"].tolist() == fitting
    assert f"in {sum(fitting)} of 3 cases" in said(chart)
