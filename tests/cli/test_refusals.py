"""The command keeps the user's files, and finds a bad flag before it builds or writes anything."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import nbsize
from nbsize.cli import main
from nbsize.cli.arguments import FORMATS
from tests.checkpoints.files import saved, sharded, small_model

SCRIPT = """
import json, pathlib
from torch import nn

pathlib.Path("imported").touch()

def build():
    width = json.loads(pathlib.Path("sizes.json").read_text())["width"]
    with open("depth.csv") as file:
        return nn.Linear(width, int(file.read()))
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("shards").mkdir()
    sharded(Path("shards"))
    Path("shards/config.json").write_text("{}")
    saved(Path("shards/optimizer.pt"), small_model().state_dict())
    Path("link.csv").symlink_to("shards/model-00001-of-00002.safetensors")
    Path("own.py").write_text(SCRIPT)
    Path("sizes.json").write_text(json.dumps({"width": 3}))
    Path("depth.csv").write_text("2")
    yield
    sys.modules.pop("own", None)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, command):
    before = everything()
    assert main(command.split()) == 1
    assert "would overwrite a file that is not a" in capsys.readouterr().err
    assert everything() == before


@pytest.mark.parametrize(
    "command",
    [
        "shards --csv shards/model-00002-of-00002.safetensors",
        "shards/model.safetensors.index.json --csv link.csv",
        "shards --json shards/model.safetensors.index.json",
        "shards --html ~/shards/optimizer.pt",
        "shards --mode eval --json shards/config.json",
        "~/shards/optimizer.pt --csv shards/optimizer.pt",
        "own.py:build --csv own.py",
        "own:build --json sizes.json",
        "own:build --csv depth.csv",
        "shards --csv new.csv --json sizes.json",
    ],
)
def test_a_users_file_is_never_overwritten(capsys, command):
    assert_refused(capsys, command)


def test_nor_is_what_the_user_made_of_a_report(capsys):
    pytest.importorskip("pyarrow")
    frame = nbsize.frame("shards")
    mine = frame.assign(remark="mine")
    mine.to_csv("mine.csv", index=False, lineterminator="\r\n")
    mine.to_parquet("mine.parquet")
    fragment = frame.size_report.to_html(fragment=True)
    Path("mine.html").write_text(f"<!doctype html><h1>Mine</h1>{fragment}")
    for kind in ("csv", "parquet", "html"):
        assert_refused(capsys, f"shards --{kind} mine.{kind}")
    assert_refused(capsys, "shards --parquet depth.csv")


def test_nor_is_a_report_in_another_format(capsys):
    assert main(["shards", "--json", "out"]) == 0
    assert_refused(capsys, "shards --csv out")


def test_nor_is_a_file_that_the_models_code_has_just_written():
    Path("own.py").write_text(f"{SCRIPT}\npathlib.Path('log.csv').write_text('mine')")
    assert main(["own:build", "--mode", "weights", "--csv", "log.csv"]) == 1
    assert Path("log.csv").read_text() == "mine"


def test_an_empty_file_is_written_to_unless_it_is_python(capsys):
    for name in ("empty", "__init__.py"):
        Path(name).touch()
    assert main(["shards", "--csv", "empty"]) == 0
    assert_refused(capsys, "shards --csv __init__.py")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_nor_is_a_part_of_a_distributed_checkpoint(name):
    dcp.save(small_model().state_dict(), checkpoint_id="step")
    before = everything()
    assert main(["step", "--csv", f"step/{name}"]) == 1
    assert everything() == before


@pytest.mark.parametrize(
    "target",
    ["shards", pytest.param("own:build --device T4 --parallel fsdp=2", marks=pytest.mark.slow)],
)
def test_an_earlier_report_is_replaced(target):
    pytest.importorskip("pyarrow")
    command = target.split() + [f"--{kind}=shards/out.{kind}" for kind in FORMATS]
    assert main(command) == 0
    assert main([*command, "--tensors"]) == 0
    assert main([*command, "--tensors"]) == 0
    assert Path("shards/out.csv").read_text().startswith("tensor,")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--depth -1", "depth"),
        ("--line-length 5", "line_length"),
        ("--precision bf16", "Unknown precision"),
        ("--device H1000", "H1000"),
        ("--dtype long", "input_size"),
        ("--ncdu --by wieght_bytes", "Did you mean 'weight_bytes'?"),
        ("--json ./out.csv", "would overwrite the csv output"),
    ],
)
def test_a_bad_flag_is_found_before_the_model_is_imported(capsys, flags, cause):
    assert main(f"own:build --csv out.csv {flags}".split()) == 1
    assert cause in capsys.readouterr().err
    assert not os.path.exists("imported")


def test_a_range_that_matches_nothing_leaves_no_file(capsys):
    assert main(["shards", "--csv", "out.csv", "--layer-range", "a", "zzz"]) == 1
    assert "No layer matches" in capsys.readouterr().err
    assert not os.path.exists("out.csv")
