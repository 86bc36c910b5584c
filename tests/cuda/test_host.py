"""What is in host memory leaves the GPU's figure. All sizes are by hand."""

import io

import pandas as pd
import pytest
import torch
from torch import nn

import nbsize
from tests.awkward_models import Net
from tests.support import cell, notes_of, untouched

MIB = 2**20
#: As a script that is run without a GPU would have set it.
DEVICE = "cpu"


def floats(mib):
    return torch.zeros(mib * MIB // 4)


def peaks(model, *inputs, mode="eval", **options):
    """MiB on the GPU and on the host."""
    with untouched(model, inputs):
        frame = nbsize.frame(model, *inputs, device="cuda", mode=mode, **options)
    on_gpu = frame.size_report.peak()["peak_bytes"]["train" if mode == "train" else "inference"]
    return pytest.approx((on_gpu / MIB, frame["host_peak_bytes"].sum() / MIB), abs=0.1)


@pytest.mark.parametrize(
    ("run", "on_gpu", "on_host"),
    [
        (lambda m, x: x.cpu().repeat(5), 4, 4 + 20),
        (lambda m, x: x.to("cpu", torch.half).repeat(5).cuda(), 4 + 10, 2 + 10),
        (lambda m, x: [(x + n).cpu() for n in range(5)], 4 + 4, 20),
        (lambda m, x: torch.ones(5 * len(x)).sum() * x, 4 + 4, 20),
        (lambda m, x: torch.empty(len(x)).copy_(x), 4, 4),
        (lambda m, x: x.new_zeros(len(x), device="cpu"), 4, 4),
        (lambda m, x: x[torch.arange(len(x))], 4 + 4, 8),
        (lambda m, x: x.to(DEVICE).repeat(5), 4 + 20, 0),
        (lambda m, x: (x.to(DEVICE) if DEVICE == "cpu" else x).repeat(5), 4 + 20, 0),
        (lambda m, x: x.to("cpu").to(DEVICE).repeat(5), 4 + 4 + 20, 4),
        (lambda m, x: x.to(DEVICE).repeat(5).to(torch.device("cpu")), 4 + 20, 20),
        (lambda m, x: torch.ones(len(x)).type_as(x).repeat(5), 4 + 4 + 20, 4),
        (lambda m, x: torch.ones(len(x)).type(x.type()).repeat(5), 4 + 4 + 20, 4),
        (lambda m, x: x.new_tensor(torch.ones(len(x))).repeat(5), 4 + 4 + 20, 4),
        (lambda m, x: torch.cuda.FloatTensor(len(x)).type(torch.cuda.HalfTensor), 4 + 4 + 2, 0),
        # A real GPU would refuse this, so the ones and their product were on it too.
        (lambda m, x: x + (torch.ones(5, len(x)) * 2).sum(0), 4 + 20 + 20, 0),
    ],
)
def test_moves_and_factories(run, on_gpu, on_host):
    assert peaks(Net(run), floats(4)) == (on_gpu, on_host)


@pytest.mark.parametrize(
    ("run", "note"),
    [
        (lambda m, x: x.to(DEVICE), "remembers as"),
        (lambda m, x: x + torch.ones(len(x)), "a real GPU would refuse"),
    ],
)
def test_a_device_that_was_reinterpreted_is_noted(run, note):
    assert note in notes_of(nbsize.frame(Net(run), floats(4), device="cuda"))["assumptions"]


def test_on_the_cpu_there_is_one_memory():
    frame = nbsize.frame(Net(lambda m, x: x.cuda().cpu().repeat(5)), floats(4), mode="eval")
    assert frame.size_report.peak()["peak_bytes"]["inference"] == 24 * MIB
    assert "host_peak_bytes" not in frame


@pytest.mark.parametrize("pinned", [False, True])
def test_save_on_cpu(pinned):
    def run(m, x):
        with torch.autograd.graph.save_on_cpu(pin_memory=pinned):
            x = x + m.shift
            for _ in range(10):
                x = x.tanh()
        return x

    model = Net(run, shift=nn.Parameter(torch.zeros(())))
    # In backward: the input, the output, a gradient, one result that has come back, and the next
    # gradient. Without the host, all ten results would be there.
    assert peaks(model, floats(4), mode="train", loss="sum") == (5 * 4, 10 * 4)


def looked_up_on_the_host(m, ids):
    return m.table(ids.cpu()).to(ids.device) * m.gain


def test_a_table_that_is_looked_up_on_the_host_is_trained_there():
    table = nn.Embedding(2**16, 64)
    model = Net(looked_up_on_the_host, table=table, gain=nn.Parameter(torch.ones(64)))
    ids = torch.zeros(8, dtype=torch.long)
    assert peaks(model, ids) == (0, 16)
    # The table, its gradient, two moments, and one temporary of the optimizer's.
    assert peaks(model, ids, mode="train") == (0, 5 * 16)
    frame = nbsize.frame(model, ids, device="T4")
    assert "table of table is assumed to be in host" in notes_of(frame)["assumptions"]
    saved = pd.read_csv(io.StringIO(frame.to_csv()))
    assert cell(saved, "table", "host_peak_bytes") == pytest.approx(5 * 16 * MIB, rel=0.001)


def test_a_table_that_the_gpu_reads_too_stays_on_it():
    def run(m, ids):
        return m.table(ids.cpu()).cuda()[:1] @ m.table.weight.T

    model = Net(run, table=nn.Embedding(2**16, 64))
    assert peaks(model, torch.zeros(8, dtype=torch.long)) == (16.25, 0)


def test_positions_made_without_a_device_do_not_move_their_table():
    model = Net(lambda m, x: m.table(torch.arange(8)) + x, table=nn.Embedding(2**16, 64))
    assert peaks(model, torch.zeros(64)) == (16, 0)


@pytest.mark.parametrize(
    ("run", "on_gpu", "on_host"),
    [
        (lambda m, x: m.table[:8].to(x.device) + x, 0, 16),
        (lambda m, x: m.table[x.long().cpu()].cuda(), 0, 16),
        (lambda m, x: m.table[:8] + x, 16, 0),
        (lambda m, x: m.table[:8].copy_(x), 16, 0),
        (lambda m, x: x, 16, 0),
    ],
)
def test_an_attribute_is_on_the_host_only_where_the_code_shows_it(run, on_gpu, on_host):
    assert peaks(Net(run, table=floats(16)), torch.zeros(8)) == (on_gpu, on_host)


def test_an_attribute_that_may_have_been_meant_for_the_gpu_is_in_the_margin():
    model = Net(lambda m, x: m.table[:8].to(x.device) + x, table=floats(16))
    frame = nbsize.frame(model, torch.zeros(1, 8), device="cuda", mode="eval")
    required = frame.size_report.peak()["required_bytes"]["inference"]
    verdict = frame.size_report.verdict(int(required) + 15 * 2**20).loc["inference"]
    assert (verdict["outcome"], verdict["margin_bytes"] // 2**20) == ("may fit", 16)
    assert "16.0 MiB of tensors that are on the CPU" in verdict["reason"]


def test_a_layer_that_is_sent_to_the_host_frees_the_gpu():
    def run(m, x):
        hidden = m.encoder(x)
        m.encoder.to("cpu")
        result = hidden.repeat(2048, 1).sum()
        m.encoder.cuda()
        return result

    model = Net(run, encoder=nn.Linear(1024, 1024, bias=False))
    assert peaks(model, torch.zeros(1, 1024)) == (8, 4)


def test_results_that_pile_up_on_the_host_are_no_leak_of_the_gpus():
    def step(model, x):
        model.kept.append(model(x).cpu())

    model = Net(lambda m, x: x + 1, kept=[])
    frame = nbsize.frame(model, floats(4), step=step, mode="eval", device="cuda")
    assert frame["growth_bytes"].sum() == 0
    assert frame["host_peak_bytes"].sum() == 3 * 4 * MIB
