import csv
import io
import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from nbsize.cli import main
from tests.checkpoints.files import hollow_safetensors, saved, small_model

FACTORY = "tests.checkpoints.files:small_model"
SCRIPT = """
import argparse
from torch import nn

argparse.ArgumentParser().parse_args()
print("importing")
pair = nn.Bilinear(3, 5, 2)

def huge():
    return nn.Linear(10**6, 10**6, bias=False)

def broken():
    raise KeyError("no\\nconfig")
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    saved(tmp_path / "model.pt", small_model().state_dict())
    (tmp_path / "nets.py").write_text(SCRIPT)
    yield
    sys.modules.pop("nets", None)


def run(capsys, command):
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def table(capsys, command):
    status, out, _ = run(capsys, f"{command} --csv -")
    assert status == 0
    return pd.read_csv(io.StringIO(out), index_col="layer")


def test_a_checkpoints_summary(capsys):
    status, out, err = run(capsys, "model.pt")
    assert (status, err) == (0, "")
    assert "Total params: 74 (296 B)" in out


def test_a_factory_is_traced_with_the_flags(capsys):
    status, out, _ = run(capsys, f"{FACTORY} --input-size 32,4 --show-memory --optimizer sgd")
    assert status == 0
    assert "(32, 8)" in out
    assert "Training peak" in out
    assert "Optimizer state" not in out


@pytest.mark.parametrize("target", ["nets.py:pair", "nets:pair"])
def test_a_model_in_the_users_script_with_two_inputs(capsys, target):
    frame = table(capsys, f"{target} --input-size 7,3 --input-size 7x5")
    assert frame.loc["(model)", "output_shape"] == "(7, 2)"


def test_meta_builds_what_would_not_fit(capsys):
    assert table(capsys, "nets.py:huge --meta --mode weights")["weight_bytes"].sum() == 4 * 10**12


def test_each_format_is_written(capsys, tmp_path):
    pytest.importorskip("pyarrow")
    flags = "--csv m.csv --parquet m.parquet --json m.json --html m.html"
    assert run(capsys, f"model.pt -q {flags}") == (0, "", "")
    for frame in (pd.read_csv("m.csv"), pd.read_parquet("m.parquet")):
        assert frame.size_report.totals()["weight_bytes"] == 368
    document = json.loads((tmp_path / "m.json").read_text())
    assert document["nbsize"]["model"] == "model.pt"
    assert [row["params"] for row in document["rows"]] == [0, 40, 16, 18]
    assert document["rows"][1]["trainable_params"] is None
    assert (tmp_path / "m.html").read_text().startswith("<!doctype html>")


def test_names_stay_text(capsys, tmp_path):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", "a\r=b", "[red]\x1b[2J"]
    hollow_safetensors(tmp_path / "odd", {f"{name}.x.w": ("F32", (1,)) for name in names})
    status, out, _ = run(capsys, "odd --csv odd.csv")
    assert status == 0
    assert "[red]\\x1b[2J" in out
    with open("odd.csv", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=1+1", "a\r=b"} <= cells
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
    assert pd.read_csv("odd.csv").size_report.tree().loc["'=1+1", "weight_bytes"] == 4


@pytest.mark.parametrize(
    ("command", "expected", "cause"),
    [
        ("absent.pt", 1, "absent.pt: there is no such file"),
        ("model.pt --input-size 1,4", 1, "takes no input_size"),
        ("model.pt --meta", 1, "is a checkpoint"),
        ("model.pt --csv model.pt", 1, "would overwrite a file that is not a csv report"),
        ("model.pt --csv m.csv --json no/m.json", 1, "no folder"),
        ("nets.py", 1, "nets.py:build_model"),
        ("absent:model", 1, "No module named 'absent'"),
        ("torch.nn:Linaer", 1, "Did you mean 'Linear'?"),
        ("torch.nn:Linear", 1, "needs arguments"),
        ("nets:broken", 1, "nets:broken() failed: KeyError"),
        (f"{FACTORY} --input-size 2,9", 1, "Layer 0 (Linear) failed"),
        (f"{FACTORY} --precision bf16", 1, "Unknown precision"),
        (f"{FACTORY} --input-size big", 2, "such as 32,3,224,224"),
        ("model.pt --csv - --json -", 2, "only one output"),
        ("", 2, "TARGET"),
    ],
)
def test_an_error_is_one_line(capsys, tmp_path, command, expected, cause):
    status, out, err = run(capsys, command)
    (line,) = err.removeprefix("importing\n").splitlines()
    assert (status, out) == (expected, "")
    assert line.startswith("nbsize: error: ")
    assert cause in line
    assert not (tmp_path / "m.csv").exists()


def test_ncdu_is_missing(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs ncdu" in run(capsys, "model.pt --ncdu")[2]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_ncdu_shows_the_model(pytestconfig):
    import pty
    import shutil

    if shutil.which("ncdu") is None:
        pytest.skip("needs ncdu")
    ours, theirs = pty.openpty()
    settings = {"TERM": "xterm", "LINES": "24", "COLUMNS": "80"}
    environment = os.environ | settings | {"PYTHONPATH": str(pytestconfig.rootpath)}
    command = [sys.executable, "-m", "nbsize", "model.pt", "--ncdu"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        while b"Items" not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, b"q")
        assert process.wait(60) == 0
    os.close(ours)
    assert b"model.pt" in screen
    assert b"368" in screen
