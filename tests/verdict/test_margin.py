"""What goes into the margin: the error for a kind of job, doubts, and the host's memory."""

import json

import pytest
import torch
from torch import nn

import nbsize
from tests.awkward_models import Net
from tests.parallel import real_job
from tests.verdict.test_routes import GIB, MIB, embedded, through_csv


def verdict(model, *inputs, memory=None, **options):
    found = nbsize.frame(model, *inputs, **options).size_report.verdict(memory)
    return found.loc["inference" if options.get("mode") == "eval" else "train"]


def blocks(count, width):
    with torch.device("meta"):
        layers = (nn.Linear(width, width, bias=False) for _ in range(count))
        return nn.Sequential(*map(nn.Sequential, layers))


@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 0.01), ({"precision": "16-mixed"}, 0.055), ({"parallel": "ddp=2"}, 0.09)],
)
def test_the_error_is_a_share_of_all_but_the_context(options, share):
    job = {"input_size": (8, 1024), "device": "T4", "mode": "train", **options}
    found = verdict(blocks(2, 1024), **job)
    assert found["margin_bytes"] == int((found["required_bytes"] - 263 * MIB) * share)


def two_heads():
    return Net(
        lambda m, x: m.used(x), used=nn.Linear(256, 256, False), idle=nn.Linear(256, 64, False)
    )


def test_an_unused_head_adds_what_training_it_would_take():
    """That is a gradient, two moments and a temporary. Inference has its weights already."""
    frame = nbsize.frame(two_heads(), torch.rand(4, 256), device="cpu")
    found = frame.size_report.verdict("1GiB")
    assert found["margin_bytes"].tolist() == [4 * 256 * 64 * 4, 0]
    assert found["outcome"].tolist() == ["fits", "fits"]


def test_a_search_leaves_room_for_a_doubt_that_grows_with_the_batch():
    """On a made-up input the idle head is allowed a quarter of the other's activations."""
    weights, per_sample = 256 * (256 + 64) * 4, 256 * 4 * (1 + 1 + 1 / 4)
    budget = int(weights + 1000 * per_sample)
    job = {"mode": "eval", "device": "cpu"}
    assert nbsize.max_batch_size(two_heads(), memory=budget + 1, **job) == 1000
    assert nbsize.max_batch_size(two_heads(), memory=budget - 1, **job) == 999


def test_a_made_up_input_gets_a_yes_that_names_it():
    frame = through_csv(nbsize.frame(nn.Embedding(9, 64), device="T4"))
    assert "Assumed input int64 (1, 128)" in frame.size_report.verdict()["reason"]["train"]
    with pytest.warns(nbsize.AssumptionWarning, match="assumed a batch of 1"):
        assert frame.size_report.fits()


def test_a_config_that_names_no_class_gets_a_yes():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64)
    assert verdict(config, input_size=(2, 16), device="T4", mode="train")["outcome"] == "fits"


@pytest.mark.slow
def test_advice_on_four_gpus_leaves_room_for_the_margin():
    job = {"input_size": (4, 4096), "device": "T4", "mode": "train", "parallel": "fsdp=4"}
    frame = nbsize.frame(blocks(4, 4096), **job)
    budget = int(frame.size_report.peak()["required_bytes"]["train"] + 12.8 * MIB)
    advice = nbsize.advise(blocks(4, 4096), memory=budget, **job)
    page = embedded(frame.size_report.to_html(memory=budget, advice=advice))
    assert page["state"]["_verdicts"][0]["outcome"] == "may fit"
    assert "{}" not in advice["options"].tolist()
    for row in advice.query("outcome == 'fits'").to_dict("records"):
        found = verdict(blocks(4, 4096), memory=budget, **job | json.loads(row["options"]))
        assert (found["outcome"], found["spare_bytes"]) == ("fits", row["spare_bytes"])
        assert budget - row["required_bytes"] > 0.09 * (row["required_bytes"] - 263 * MIB) - 1


OFFLOADED = {"input_size": (1, 16384), "parallel": "fsdp=2", "device": "T4", "loss": "sum"}


@pytest.mark.parametrize(("count", "outcome"), [(4, "fits"), (32, "may fit")])
def test_offload_is_held_against_an_ordinary_machine(count, outcome):
    """A block is 1 GiB, and a rank has half of that four times. A T4 is allowed 58 GiB."""
    frame = through_csv(nbsize.frame(blocks(count, 16384), offload=True, **OFFLOADED))
    found = frame.size_report.verdict()
    assert found["outcome"].tolist() == [outcome, "fits"]
    assert ("of host memory" in found["reason"]["train"]) == (outcome != "fits")


def test_a_search_stops_where_the_host_is_full():
    """Each sample sends 1 GiB to the host, of which a T4 is allowed four times its 14.56."""
    model = Net(lambda m, x: x.cpu().expand(-1, GIB // 4).contiguous())
    assert nbsize.max_batch_size(model, torch.rand(1, 1), device="T4", mode="eval") == 58


@pytest.mark.parametrize(("host_bytes", "is_offered"), [(GIB, True), (256 * MIB, False)])
@pytest.mark.slow
def test_advice_offloads_only_what_the_host_can_hold(monkeypatch, host_bytes, is_offered):
    """Each of two ranks has half of six blocks of 32 MiB, four times: 384 MiB."""
    monkeypatch.setattr("nbsize.analysis.verdict._MOST_HOST_BYTES_PER_GPU", host_bytes)
    monkeypatch.setattr("nbsize.advice.advisor.single_device_changes", lambda job: [])
    job = {"input_size": (1, 2896), "parallel": "fsdp=2", "device": "T4", "loss": "sum"}
    advice = nbsize.advise(blocks(6, 2896), memory="1200MiB", **job)
    assert (
        '{"offload": true}' in advice.query("outcome == 'fits'")["options"].tolist()
    ) is is_offered


def test_a_communication_hook_is_allowed_two_copies_of_the_gradients():
    with real_job.fake_job(2):
        replica = real_job.ddp(nn.Linear(64, 64, bias=False))
        found = nbsize.frame(replica, torch.rand(2, 64)).size_report.verdict("1GiB")
    assert found["margin_bytes"].tolist() == [2 * 64 * 64 * 4, 0]
