"""Searches share one session, hardware is a record, and ``measure`` shares the runner."""

import io
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.nn import functional as F

import nbsize
from nbsize.hardware import cards
from nbsize.hardware.device import Hardware
from nbsize.options.declared import parse_options
from nbsize.run import passes
from nbsize.run.real_backend import CudaMeter
from nbsize.run.session import Session
from tests.awkward_models import Net

MIB = 2**20


@pytest.fixture
def traced_shapes(monkeypatch):
    """The shape of the first input of each trace."""
    shapes, run_workload = [], passes.run_workload

    def counted(workload, model, example, *rest):
        shapes.append(tuple(example.args[0].shape))
        return run_workload(workload, model, example, *rest)

    monkeypatch.setattr(passes, "run_workload", counted)
    return shapes


def flattening():
    return nn.Sequential(nn.Conv1d(2, 4, 5), nn.Flatten(), nn.Linear(4 * 183, 3))


@pytest.mark.slow
def test_a_sweep_searches_for_its_input_once(traced_shapes):
    nbsize.sweep(flattening(), batch_size=[1, 4, 187], mode="eval")
    assert traced_shapes[-3:] == [(1, 2, 187), (4, 2, 187), (187, 2, 187)]
    assert {shape[0] for shape in traced_shapes[:-2]} == {1}


def test_a_sweep_does_not_fall_back_on_a_smaller_input():
    def run(m, ids):
        assert ids.numel() <= 256, "too many tokens"
        return m.embed(ids)

    rows = nbsize.sweep(Net(run, embed=nn.Embedding(9, 4)), batch_size=[2, 4], mode="eval")
    assert rows["activation_bytes"].tolist() == [2 * 128 * 4 * 4, pd.NA]
    assert "too many tokens" in rows["reason"][1]


def required(model, batch, **options):
    frame = nbsize.frame(model, input_size=(batch, 256), mode="train", **options)
    return frame.size_report.verdict(0).loc["train", ["required_bytes", "margin_bytes"]].sum()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.fc(x).relu(),
        lambda m, x: m.fc(x) @ m.fc(x).T,
        lambda m, x: F.pad(m.fc(x), (0, 0, 0, -len(x) % 7)).exp(),
        lambda m, x: m.fc(x).repeat(1, 2 if len(x) > 100 else 1),
    ],
    ids=["linear", "quadratic", "padded", "branching"],
)
def test_the_next_batch_is_the_first_not_to_fit(run, device):
    model, budget = Net(run, fc=nn.Linear(256, 4096, device="meta")), 1000 * MIB
    batch = nbsize.max_batch_size(model, input_size=(1, 256), memory=budget, device=device)
    assert (
        required(model, batch, device=device) <= budget < required(model, batch + 1, device=device)
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_that_grows_linearly_is_traced_three_times(device, traced_shapes):
    model = nn.Sequential(nn.Linear(256, 4096, bias=False), nn.Tanh())
    assert nbsize.max_batch_size(model, input_size=(1, 256), memory="8GiB", device=device) > 10_000
    assert len(traced_shapes) == 3


def test_scratch_that_grows_in_steps_takes_a_few_more_traces(traced_shapes):
    """On CUDA the sum for a bias's gradient has a buffer that grows with every 1,024 rows."""
    model = nn.Sequential(nn.Linear(256, 4096), nn.Tanh())
    assert nbsize.max_batch_size(model, input_size=(1, 256), memory="8GiB", device="cuda") > 10_000
    assert len(traced_shapes) <= 10


def test_a_new_card_is_one_record(monkeypatch):
    card = Hardware("old", (7, 5), context_bytes=100 * MIB, multiprocessors=40)
    monkeypatch.setitem(cards.DEVICES, "old", card)
    model = Net(lambda m, x: F.scaled_dot_product_attention(*[m.fc(x)] * 3), fc=nn.Linear(64, 64))
    options = {"input_size": (1, 2, 128, 64), "precision": "bf16-true"}
    assert "_safe_softmax" in set(nbsize.timeline(model, device="old", **options)["op"])
    frame = nbsize.frame(model, device="old", **options)
    assert frame.attrs["nbsize"]["device"] == "old"
    peak = pd.read_csv(io.StringIO(frame.to_csv())).size_report.peak().loc["train"]
    assert peak[["workspace_bytes", "context_bytes"]].tolist() == [16.25 * MIB, 100 * MIB]
    assert nbsize.max_batch_size(model, device="old", memory="200MiB", **options) > 0
    assert "old" in nbsize.show(model, **options).controls.device.options


def test_a_devices_number_is_no_card():
    assert nbsize.frame(nn.Linear(2, 2), device="cuda:1").attrs["nbsize"]["device"] == "cuda"
    with pytest.raises(ValueError, match="Unknown device 'cuda:h100'"):
        nbsize.frame(nn.Linear(2, 2), device="cuda:h100")


def test_measuring_an_exported_model():
    x = torch.rand(64, 256)
    model = torch.export.export(nn.Linear(256, 512), (x,)).module()
    measured = nbsize.measure(model, x, mode="eval").loc["inference", "measured_bytes"]
    assert measured == (257 * 512 + 64 * 256 + 64 * 512) * 4


def test_the_gpu_meter_leaves_out_what_was_there_before_and_the_setup(monkeypatch):
    now, highest = {"allocated": 100, "reserved": 1000}, {"allocated": 9999, "reserved": 9999}
    for name in now:
        monkeypatch.setattr(torch.cuda, f"memory_{name}", lambda name=name: now[name])
        monkeypatch.setattr(torch.cuda, f"max_memory_{name}", lambda name=name: highest[name])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: highest.update(now))
    monkeypatch.setattr(torch.cuda, "empty_cache", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", nullcontext, raising=False)
    meter = CudaMeter()
    with meter.counting():
        now.update(allocated=130, reserved=1200)
        meter.start()
    assert (meter.allocated, meter.reserved) == (30, 200)


def test_the_rank_that_is_traced_is_a_parameter():
    """Tensor parallelism gives the first of two ranks three of the five rows, and the last two."""
    session = Session(nn.Sequential(nn.Linear(8, 5, bias=False)), (torch.rand(2, 8),))
    plan = {"0": ColwiseParallel()}
    options = parse_options({"parallel": "tp=2", "tp_plan": plan, "mode": "train"})
    frames = [session.size(options, rank).frame() for rank in (0, 1)]
    assert [frame["grad_bytes"].sum() for frame in frames] == [3 * 8 * 4, 2 * 8 * 4]
