"""``fits``, ``assert_fits`` and the command's ``--memory``."""

import io
import re
import warnings

import pandas as pd
import pytest
import torch
from torch import nn

import nbsize
from nbsize.cli import main
from tests.plain_loop import real_train_peak

MIB = 2**20
TARGET = "tests.advice.test_fits:layer"


def layer():
    return nn.Linear(1024, 1024, bias=False)


def sized(model=None, **options):
    options = {"optimizer": "sgd", "loss": torch.sum, "device": "cpu"} | options
    return nbsize.frame(model or layer(), input_size=(1, 1024), **options)


def through_csv(frame):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)))


@pytest.mark.parametrize("carry", [lambda frame: frame, through_csv])
def test_it_fits_from_exactly_its_peak(carry):
    peak = real_train_peak(layer(), torch.ones(1, 1024), torch.optim.SGD)
    report = carry(sized()).size_report
    assert report.fits(peak) is True
    assert report.fits(peak - 1) is False
    assert report.fits("5MiB", mode="eval")
    report.assert_fits(peak)
    with pytest.raises(AssertionError, match=r"Training does not fit: it needs 8\.01 MiB of 6\.00"):
        report.assert_fits("6MiB")


def test_a_frame_for_inference_is_judged_on_that():
    assert sized(mode="eval").size_report.fits("5MiB")
    assert through_csv(sized(mode="eval")).size_report.fits("5MiB")
    with pytest.raises(ValueError, match="Cannot tell whether training fits"):
        sized(mode="eval").size_report.fits("1GiB", mode="train")


def test_unknown_figures_raise():
    frozen = sized(layer().requires_grad_(False))
    with pytest.raises(ValueError, match=r'requires grad.*pass mode="eval"'):
        frozen.size_report.fits("1GiB")
    with pytest.raises(ValueError, match="Cannot tell"):
        sized(mode="weights").size_report.assert_fits("1GiB")
    with pytest.raises(ValueError, match="needs a layer frame"):
        nbsize.tensors(layer()).size_report.fits("1GiB")


@pytest.mark.parametrize("carry", [lambda frame: frame, through_csv])
@pytest.mark.parametrize("dropped", [[], ["rows_inside"]])
def test_part_of_a_model_raises(carry, dropped):
    model = nn.Sequential(nn.Sequential(layer(), nn.Tanh()), layer())
    frame = sized(model).drop(columns=dropped)
    assert carry(frame).size_report.fits("1GiB")
    for part in (frame[frame["depth"] <= 1], frame[frame["type"] == "Linear"]):
        assert carry(part).size_report.peak()["required_bytes"].isna().all()
        with pytest.raises(ValueError, match="only some of the model's layers"):
            carry(part).size_report.fits("1GiB")


def test_a_step_that_leaks_does_not_fit():
    kept = []

    def step(model, x):
        kept.append(torch.ones(MIB, dtype=torch.uint8))
        return model(x).sum()

    report = sized(step=step, loss=None).size_report
    assert not report.fits("100MiB")
    with pytest.raises(AssertionError, match="runs out of memory after 88 steps"):
        report.assert_fits("100MiB")


def test_it_agrees_with_max_batch_size_where_a_margin_is_kept():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
    given = {"input_size": (1, 3, 16, 16), "device": "cpu", "loss": torch.sum}
    batch = nbsize.max_batch_size(model, memory="32MiB", **given)
    verdicts = [
        nbsize.frame(model, batch_size=size, **given).size_report.fits("32MiB")
        for size in (batch, batch + 1)
    ]
    assert verdicts == [True, False]


def test_a_card():
    with torch.device("meta"):
        # 9 GiB of weights, and as much again of gradients.
        large = nn.Linear(1024, 9 * 2**18, bias=False)
    assert not sized(large, device="T4").size_report.fits()
    assert sized(large, device="cuda").size_report.fits("RTX 4090")
    assert not sized(large, device="H100").size_report.fits("RTX 3060")
    for device in ("cpu", "cuda"):
        with pytest.raises(ValueError, match='again with device="T4"'):
            sized(device=device).size_report.fits("T4")
    with pytest.raises(TypeError, match="Pass a budget"):
        sized(device="cuda").size_report.fits()
    with pytest.raises(ValueError, match="nearest cards"):
        sized(device="cuda").size_report.fits("RTX 4091")


def test_the_peak_is_plain_numbers_and_the_verdict_has_its_phase():
    report = sized(optimizer="adamw").size_report
    assert report.verdict("1GiB")["phase"].to_dict() == {
        "train": "optimizer",
        "inference": "forward",
    }
    assert type(report.peak()) is pd.DataFrame
    assert (report.peak() / MIB).loc["inference", "weight_bytes"] == 4


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--memory", "9MiB"], 0, "Training fits"),
        (["--memory", "8MiB"], 3, "Training does not fit"),
        (["--memory", "8MiB", "--mode", "eval"], 0, "Inference fits"),
        (["--memory", "T4"], 0, "of 14.6 GiB"),
        (["--memory", "1GiB", "--mode", "weights"], 1, "Cannot tell"),
    ],
)
def test_the_command(flags, status, said, capsys):
    assert main([TARGET, "--optimizer", "sgd", "-q", *flags]) == status
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_still_writes_its_files_when_it_does_not_fit(tmp_path):
    files = ["--csv", str(tmp_path / "a.csv"), "--html", str(tmp_path / "a.html")]
    assert main([TARGET, "--memory", "1MiB", "-q", *files]) == 3
    assert "does not fit" in (tmp_path / "a.html").read_text().split("<script")[0].lower()
    assert pd.read_csv(tmp_path / "a.csv")["weight_bytes"].sum() == 4 * MIB


def test_the_command_cannot_pass_a_file_of_weights(tmp_path, capsys):
    torch.save(layer().state_dict(), tmp_path / "a.pt")
    assert main([str(tmp_path / "a.pt"), "--memory", "1GiB"]) == 1
    assert "checkpoint" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([TARGET, "--memory", "24"])


def test_a_yes_for_a_batch_that_was_made_up_warns():
    with pytest.warns(nbsize.AssumptionWarning, match="batch of 1"):
        assert nbsize.frame(layer(), device="T4").size_report.fits()
    with warnings.catch_warnings(action="error"):
        assert nbsize.frame(layer(), device="T4", batch_size=1).size_report.fits()


@pytest.mark.slow
@pytest.mark.parametrize("carry", [lambda frame: frame, through_csv])
def test_another_card_has_its_own_allowance_for_nccl(carry):
    def on(device):
        huge = nn.Linear(2**17, 2**17, bias=False, device="meta")
        return nbsize.frame(huge, input_size=(1, 2**17), parallel="ddp=2,fsdp=2", device=device)

    def needed(frame):
        with pytest.raises(AssertionError) as error:
            frame.size_report.assert_fits("A100 80GB")
        return re.search(r"needs (\d+) GiB", str(error.value))[1]

    # Three communicators take 1.5 GiB more on the A100, which shows in whole GiB.
    assert needed(carry(on("RTX 4090"))) == needed(on("A100 80GB"))
