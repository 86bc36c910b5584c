"""Nothing that is made for sharing names a folder above the author's project."""

import base64
import gzip
import importlib
import json
import re
import sys

import pytest
import torch
from torch import nn

import nbsize
from nbsize.records.paths import short_path, source_texts, with_short_paths
from tests.allocations.snapshots import CALL, alloc, oom, stack, write
from tests.awkward_models import Net
from tests.checkpoints.files import hollow_safetensors

MODEL = """import torch
class Exponential(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).exp()
"""


@pytest.fixture
def private(tmp_path):
    folder = tmp_path / "alice" / "my secret (client)"
    folder.mkdir(parents=True)
    return folder


def unpacked(page):
    """A page holds its tables gzipped, in base64."""
    tables = re.findall(r'"(H4sI[A-Za-z0-9+/=]+)"', page)
    return page + "".join(gzip.decompress(base64.b64decode(t)).decode("latin-1") for t in tables)


def saved(frame):
    """All that CSV or parquet would keep."""
    return frame.to_csv() + json.dumps(frame.attrs) + str(frame.size_report.notes())


def assert_tells_only(text, shown):
    assert shown in text
    assert not re.search(r"alice\b|secret|pytest-of", text)


def test_source_lines(private, monkeypatch):
    package = private / "shared_nets"
    package.mkdir()
    (package / "__init__.py").write_text(MODEL)
    monkeypatch.syspath_prepend(private)
    model, x = importlib.import_module("shared_nets").Exponential(8, 8), torch.rand(64, 8)
    del sys.modules["shared_nets"]
    timeline, allocations = nbsize.timeline(model, x), nbsize.allocations(model, x)
    outputs = [
        unpacked(nbsize.frame(model, x).size_report.to_html(timeline=timeline)),
        *(frame.size_report.chart().to_json() for frame in (timeline, allocations)),
        *map(saved, (timeline, allocations)),
    ]
    for output in outputs:
        assert_tells_only(output, "__init__.py:4")
    assert set(timeline["source"].dropna()) == {"shared_nets/__init__.py:4"}


@pytest.mark.slow
def test_an_error_that_names_a_file(private):
    def run(model, x):
        if model.training or len(x) > 2:
            raise OSError(f"no statistics in {private}/stats.npy or {str(private / 'old.npy')!r}")
        return model.fc(x)

    model, x = Net(run, fc=nn.Linear(4, 4)), torch.rand(2, 4)
    frame, swept = nbsize.frame(model, x), nbsize.sweep(model, x, batch_size=[2, 4], mode="eval")
    assert_tells_only(saved(frame), "in stats.npy or 'old.npy'")
    assert_tells_only(saved(swept), "in stats.npy or 'old.npy'")
    assert_tells_only(unpacked(frame.size_report.to_html()), "stats.npy")


@pytest.mark.slow
def test_a_config_and_a_checkpoint(private):
    pytest.importorskip("transformers")
    folder = private / "tiny"
    folder.mkdir()
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    hollow_safetensors(folder / "model.safetensors", {"fc.weight": ("F32", (4, 4))})
    built, stored = nbsize.frame(folder / "config.json", mode="weights"), nbsize.frame(folder)
    for frame, shown in ((built, "from config.json"), (stored, "Of the folder tiny")):
        assert_tells_only(saved(frame), shown)
        assert_tells_only(unpacked(frame.size_report.to_html()), shown)
    assert_tells_only(saved(nbsize.compare({"built": built, "stored": stored})), "tiny")


@pytest.mark.parametrize("home", ["/home/alice/secret/job/", "C:\\Users\\alice\\secret\\job\\"])
def test_a_snapshot_of_another_machine(private, home):
    frames = stack(f"{home}nets{home[-1]}unet.py:7:forward", CALL, f"{home}train.py:9:<module>")
    path = write(private / "run.pickle", [], [alloc(1, 8, frames), oom(2**30, 0, frames)])
    for frame in (nbsize.timeline(path), nbsize.allocations(path)):
        assert_tells_only(saved(frame), " at nets/unet.py:7.")
        assert_tells_only(frame.size_report.chart().to_json(), "unet.py:7")


@pytest.mark.parametrize("marker", [".git", "pyproject.toml", "working directory"])
def test_a_file_is_named_from_its_project(private, monkeypatch, marker):
    file = str(private / "models" / "net.py")
    assert short_path(file) == "net.py"
    if marker == "working directory":
        monkeypatch.chdir(private)
    else:
        (private / marker).touch()
    assert short_path(file) == "models/net.py"


def test_a_home_folder_is_no_project(private, monkeypatch):
    monkeypatch.setenv("HOME", str(private.parent))
    monkeypatch.chdir(private.parent)
    assert short_path(str(private / "net.py")) == "net.py"


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/home/alice/env/lib/python3.12/site-packages/timm/layers/mlp.py", "timm/layers/mlp.py"),
        ("/var/folders/alice/T/ipykernel_77/123.py", "123.py"),
        (r"C:\Users\alice\AppData\Local\Temp\ipykernel_77\123.py", "123.py"),
        (
            "<eval_with_key>.2 from /home/alice/x/net.py:5 in f",
            "<eval_with_key>.2 from net.py:5 in f",
        ),
    ],
)
def test_files_that_are_not_in_a_project(path, shown):
    assert source_texts([(path, 3)]) == [f"{shown}:3"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Cannot open /srv/alice/data.bin.", "Cannot open data.bin."),
        ("No such file: '/srv/alice b/c d/e.txt'", "No such file: 'e.txt'"),
        (r"at C:\Users\Alice Smith\job\a.py, and", "at a.py, and"),
        (r"in 'C:\\Users\\alice\\a.py'", "in 'a.py'"),
        (r"on \\server\alice\a.py", "on a.py"),
        ("path=~/alice/a.pt or file:///srv/alice/b.pt", "path=a.pt or b.pt"),
        ("under /home/alice", "under ~"),
        ("cut short at /srv/alice/sec...", "cut short at ..."),
        *((text, text) for text in ("hf://org/name/config.json", "https://example.org/a/b")),
        *((text, text) for text in ("2 / 3 of GB/s, onnx/, and/or a/b/c", "(a+b)/c/d")),
    ],
)
def test_paths_in_a_message(text, shown):
    assert with_short_paths(text) == shown
