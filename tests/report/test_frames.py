import subprocess
import sys

import pandas as pd
import pytest

from nbsize.report.frames import normalized
from tests.report.examples import layer_frame, tensor_frame, through_csv, two_blocks


def test_an_unrelated_frame_names_the_missing_columns():
    with pytest.raises(ValueError, match="lacks the columns 'layer', 'params', 'weight_bytes'"):
        pd.DataFrame({"price": [1], 0: [2]}).size_report.by_type()


def test_a_dropped_column_is_named():
    with pytest.raises(ValueError, match=r"by_type\(\) needs the column 'type'"):
        two_blocks().drop(columns="type").size_report.by_type()


def test_a_timeline_is_not_summed():
    with pytest.raises(ValueError, match="not a timeline frame"):
        pd.DataFrame({"layer": ["a"], "live_bytes": [1]}).size_report.totals()


def test_stacked_models_are_not_added():
    with pytest.raises(ValueError, match=r"nbsize\.compare"):
        pd.concat([two_blocks(), two_blocks()]).size_report.totals()


def test_text_among_amounts_is_named():
    with pytest.raises(ValueError, match="'params' must hold numbers"):
        two_blocks().assign(params="many").size_report.totals()


def test_numeric_names_survive_csv():
    frame = layer_frame(
        {"0": {}, "0.0": {}, "0.1": {"inputs": "0.0"}, "1": {"shared_with": "0.1"}}, params=1
    )
    for rows in (frame, frame.iloc[1:3], frame.iloc[[0]]):
        restored = normalized(through_csv(rows))[list(rows)]
        pd.testing.assert_frame_equal(restored, rows.reset_index(drop=True))


def test_a_tensors_path_restores_a_trailing_zero():
    frame = tensor_frame({"0.1.weight": {"bytes": 1}, "0.10.weight": {"bytes": 2}})
    assert normalized(through_csv(frame))["layer"].tolist() == ["0.1", "0.10"]


@pytest.mark.parametrize("names", [["0.1", "0.10"], ["a", "null"]])
def test_names_that_csv_destroyed_get_advice(names):
    frame = layer_frame({name: {"params": 1} for name in names})
    with pytest.raises(ValueError, match="read a CSV with dtype="):
        through_csv(frame).size_report.totals()


@pytest.mark.slow
def test_the_accessor_imports_nothing_heavy():
    code = "import sys, nbsize.accessor; print({'torch', 'altair', 'rich'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr


def test_a_total_row_from_a_spreadsheet_is_not_added_again():
    frame = two_blocks()
    total = pd.DataFrame({"layer": ["Total"], "params": [frame["params"].sum()]})
    with pytest.raises(ValueError, match="'Total' has no depth"):
        through_csv(pd.concat([frame, total])).size_report.totals()


def test_padding_round_names_is_dropped():
    frame = two_blocks()
    padded = frame.assign(layer=" " + frame["layer"] + " ")
    assert normalized(through_csv(padded))["layer"].tolist() == frame["layer"].tolist()
