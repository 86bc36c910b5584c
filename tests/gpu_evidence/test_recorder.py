"""The recorder, less its CUDA readings, and the scoring of what it writes."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.benchmarks import gpu
from tests.gpu_evidence import record, recordings
from tests.gpu_evidence.setups import SETUPS, Setup, mlp

MIB = 2**20
#: Four layers of 4,096 by 4,096 with biases, and a batch of 8,192.
MLP_SHAPES = {"params": 4 * 4097 * 4096, "inputs": [[8192, 4096], [8192]]}
T4 = {"name": "Tesla T4", "capability": [7, 5], "multiprocessors": 40}


def raising(error):
    return Setup(mock.Mock(side_effect=error))


@pytest.mark.slow
def test_a_dry_run_writes_a_recording_and_needs_no_nbsize(tmp_path):
    (tmp_path / "nbsize.py").write_text("raise ImportError('the recorder imported nbsize')")
    (tmp_path / "tests").symlink_to(Path(record.__file__).parent.parent)
    command = [sys.executable, "-m", "tests.gpu_evidence.record", "--dry-run"]
    subprocess.run(
        [*command, "--output", "out/dry.json", "gru eval", "lstm eval"], cwd=tmp_path, check=True
    )
    [path] = (tmp_path / "out").iterdir()
    recording = json.loads(path.read_text())
    assert recording["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    # Each gate of two layers of 16 units, on 256 features, and a head of 100 classes.
    gate, head, inputs = 16 * (256 + 16 + 2) + 16 * (16 + 16 + 2), 17 * 100, [[2, 8, 256], [2, 8]]
    assert recording["setups"] == {
        "lstm eval": {"shapes": {"params": 4 * gate + head, "inputs": inputs}},
        "gru eval": {"shapes": {"params": 3 * gate + head, "inputs": inputs}},
    }
    with pytest.raises(ValueError, match="dry run"):
        recordings.cases_in(path)


@pytest.mark.parametrize("name", ["mlp bf16-mixed sgd", "gpt2 eval", "resnet18 eval batch 1"])
def test_a_setup_runs_on_the_cpu(name):
    for library in ("torchvision", "transformers"):
        pytest.importorskip(library)
    assert "shapes" in record.measure(SETUPS[name], record.DryRun())


def test_peaks_are_reset_between_the_warm_up_and_the_measured_steps():
    watched = mock.Mock(**{"read.return_value": {}})
    watched.prepare.return_value = mock.Mock(step=watched.step, inputs=[])
    record.measure(watched, watched)
    order = "prepare release step step reset_peaks step step read"
    assert [call[0] for call in watched.method_calls] == order.split()


def test_what_the_card_cannot_run_is_skipped_and_another_error_ends_the_worker(monkeypatch):
    setups = {
        "large": raising(torch.OutOfMemoryError()),
        "absent": raising(ImportError("No module named 'x'")),
        "bfloat16": Setup(mlp, precision="bf16-true"),
        "broken": raising(RuntimeError("illegal address")),
        "next": Setup(mlp),
    }
    monkeypatch.setattr(record, "SETUPS", setups)
    monkeypatch.setattr(record.DryRun, "has", lambda _, dtype: dtype != torch.bfloat16)
    assert [result["skipped"] for _, result in record.results(setups, record.DryRun())] == [
        "out of memory",
        "No module named 'x'",
        "the card lacks torch.bfloat16",
        "RuntimeError: illegal address",
    ]


def test_memory_left_behind_ends_the_worker(monkeypatch):
    monkeypatch.setattr(record.DryRun, "release", lambda _: 2 * MIB)
    assert [name for name, _ in record.results(["mlp", "gru"], record.DryRun())] == ["mlp"]


def test_a_worker_is_replaced_until_the_time_is_up(monkeypatch, tmp_path):
    now = [0]

    def one_setup_a_minute(names, meter, deadline):
        yield "card", T4
        now[0] += 60
        if names[0] != "crashes":
            yield names[0], {"allocated_bytes": 1}

    monkeypatch.setattr(record, "from_a_worker", one_setup_a_minute)
    monkeypatch.setattr(record, "time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(record, "FOLDER", tmp_path)
    path = record.record(["first", "crashes", "third", "late"], None, seconds=150)
    assert path.name.startswith("tesla-t4-torch-2.")
    assert json.loads(path.read_text())["setups"] == {
        "first": {"allocated_bytes": 1},
        "crashes": {"skipped": "its process died"},
        "third": {"allocated_bytes": 1},
        "late": {"skipped": "out of time"},
    }


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("", "no GPU"), ("--dry-run", "needs --output"), ("alexnet", "no setup")],
)
def test_the_command_says_what_is_wrong(arguments, complaint, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        record.main(arguments.split())
    assert complaint in capsys.readouterr().err


@pytest.fixture
def write_recording(monkeypatch, tmp_path):
    monkeypatch.setattr(recordings, "FOLDER", tmp_path)

    def write(shapes, **readings):
        setups = {"mlp": {"shapes": shapes, **readings}, "gru": {"skipped": "out of memory"}}
        record.save({"card": T4, "setups": setups}, tmp_path / "invented.json")

    return write


def test_the_benchmark_scores_a_recording(write_recording, capsys):
    # Weights and two moments are 3 x 256 MiB and the input 128. Each layer keeps two activations
    # of 128 and a mask of 32. The logits give way to their log-softmax and two
    # gradients, and cuBLAS takes 16.
    allocated = (768 + 128 + 4 * 288 + 2 * 128 + 16) * MIB
    write_recording(
        MLP_SHAPES, allocated_bytes=allocated, reserved_bytes=10 * allocated, context_bytes=MIB
    )
    assert gpu.main(["invented"]) == 0
    table, summary, _, misses = capsys.readouterr().out.split("\n\n")
    assert "| invented | T4 | mlp | allocated | 2,320 |" in table
    assert "| allocated | 1 |" in summary
    assert "context" not in summary
    assert [line.split(":")[0] for line in misses.splitlines()] == [
        "- invented mlp, reserved",
        "- invented mlp, context",
    ]


def test_a_recording_of_a_setup_that_has_since_changed_is_not_scored(write_recording, capsys):
    write_recording({"params": 1}, allocated_bytes=1, reserved_bytes=1, context_bytes=1)
    assert gpu.main(["invented"]) == 1
    assert "mlp was recorded as {'params': 1}" in capsys.readouterr().out


def test_an_unlisted_card_is_sized_as_the_most_alike_of_its_generation():
    card = {"name": "NVIDIA Unlisted", "capability": [8, 6], "multiprocessors": 30}
    assert recordings.device_for(card) == "RTX 3060 12GB"
    assert recordings.device_for(card | {"capability": [6, 0]}) == "cuda"
