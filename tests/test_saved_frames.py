"""Frames saved by released versions open whole. The files in ``tests/saved`` never change.

They are of ``Sequential(Linear(8, 16), GELU(), Linear(16, 2))`` at batch 3, under CUDA's rules.
"""

from pathlib import Path

import pandas as pd
import pytest

import nbsize

SAVED = Path(__file__).parent / "saved"
PARAMS = (8 * 16 + 16) + (16 * 2 + 2)


def read(path):
    if path.suffix == ".csv":
        return pd.read_csv(path)
    pytest.importorskip("pyarrow")
    return pd.read_parquet(path)


@pytest.mark.parametrize("path", sorted(SAVED.glob("*-layers.*")), ids=lambda path: path.name)
def test_a_layer_frame(path):
    report = read(path).size_report
    assert report.tree().index.tolist() == ["(model)", "(input)", "0", "1", "2", "(loss)"]
    assert report.by_type().loc["Linear", "params"] == PARAMS
    assert report.totals()["activation_bytes"] == 3 * (16 + 16 + 2) * 4
    inference = report.peak().loc["inference"]
    assert inference["peak_bytes"] == (PARAMS + 3 * (8 + 16 + 16)) * 4
    assert inference["reserved_bytes"] == 22 * 2**20


@pytest.mark.parametrize("path", sorted(SAVED.glob("*-tensors.*")), ids=lambda path: path.name)
def test_a_tensor_frame(path):
    report = read(path).size_report
    assert report.by_dtype().loc["float32", "bytes"] == PARAMS * 4
    assert report.tree().loc["2", "params"] == 16 * 2 + 2


def test_format_1_cannot_show_that_it_is_whole_so_a_yes_warns_and_its_head_has_no_verdict():
    frame = read(SAVED / "format1-layers.csv")
    with pytest.warns(nbsize.AssumptionWarning, match="rows_inside"):
        assert frame.size_report.fits("24GiB")
    with pytest.raises(ValueError, match="only some of the model's layers"):
        frame.head(4).size_report.fits("24GiB")
