"""What a trace records, and that any step is divided into phases by watching it."""

import copy
import inspect

import pytest
import torch
from torch import nn

import nbsize
from nbsize.analysis.classify import classify
from nbsize.examples.example import Example
from nbsize.hardware.device import CPU
from nbsize.models.model_set import ModelSet
from nbsize.options.declared import parse_options
from nbsize.readers.module import read_layers
from nbsize.readers.tree import layer_tree
from nbsize.records.trace import Allocation, OpRecord
from nbsize.run.phantom_backend import PhantomBackend
from nbsize.run.real_backend import RealBackend
from nbsize.run.runner import run_workload
from nbsize.run.session import Session
from nbsize.steps.workload import Workload
from tests.awkward_models import Net
from tests.plain_loop import allocator_peak, held_bytes
from tests.support import cell


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))


def training_trace(model, *inputs, **options):
    sizing = Session(model, inputs).size(parse_options({"mode": "train", **options}))
    return sizing.passes.traced["train"].trace


def events(trace, kind):
    return [event for event in trace.events if isinstance(event, kind)]


def test_weights_are_allocations():
    allocations = events(training_trace(mlp(), torch.rand(3, 8)), Allocation)
    weights = [(item.layer, item.nbytes) for item in allocations if item.use == "weight"]
    assert weights == [("0", 8 * 16 * 4), ("0", 16 * 4), ("2", 16 * 2 * 4), ("2", 2 * 4)]


def test_classifying_only_reads_the_trace():
    trace = training_trace(mlp(), torch.rand(3, 8), accumulation_steps=2)
    before = copy.deepcopy(trace)
    first, second = classify(trace), classify(trace)
    assert trace == before
    assert first.schedule.has_same_timing(second.schedule)


def test_an_op_knows_its_line_and_so_does_its_backward():
    def run(m, x):
        hidden = m.fc(x)
        return hidden.tanh()

    first = inspect.getsourcelines(run)[1]
    ops = events(training_trace(Net(run, fc=nn.Linear(8, 4)), torch.rand(3, 8)), OpRecord)
    lines = {op.short_name: op.source for op in ops}
    assert lines["addmm"] == lines["mm"] == (__file__, first + 1)
    assert lines["tanh"] == lines["tanh_backward"] == (__file__, first + 2)


@pytest.mark.parametrize(("device", "counters"), [("cpu", 0), ("cuda", 4)])
def test_step_counters_are_on_the_host_of_a_gpu(device, counters):
    trace = training_trace(mlp(), torch.rand(3, 8), device=device)
    made_by_optimizer = [trace.events[position] for position in trace.on_host]
    # One for each parameter, and the 1 that is added to them all.
    assert [item.nbytes for item in made_by_optimizer] == [4] * (counters + bool(counters))


def test_a_resized_storage_is_freed_and_allocated_again():
    def run(m, x):
        hidden = m.fc(x)
        hidden.untyped_storage().resize_(0)
        torch.empty(len(x), 512)
        hidden.untyped_storage().resize_(len(x) * 256 * 4)
        return hidden.zero_()

    model, x = Net(run, fc=nn.Linear(8, 256)), torch.rand(64, 8)
    with torch.no_grad():
        real = allocator_peak(lambda: model(x)) + held_bytes(*model.parameters(), x)
    frame = nbsize.frame(model, x, mode="eval")
    assert frame["inference_peak_bytes"].sum() == real == (9 * 256 + 64 * (8 + 512)) * 4


def test_a_weight_that_the_forward_replaces_is_freed():
    class Swaps(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(1000))

        def forward(self, x):
            self.table = self.table + 1
            return x.repeat(3000)

    frame = nbsize.frame(Swaps(), torch.rand(1), mode="eval")
    assert frame["inference_peak_bytes"].sum() == (1000 + 1 + 3000) * 4


def own_step(run):
    """It tells nobody what phase it is in."""
    run.backend.start_step()
    optimizer = run.state
    (run.twin(*run.args).square().mean()).backward()
    nn.utils.clip_grad_norm_(run.twin.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    run.twin[0].weight.detach().abs()


def test_the_phases_of_any_step_are_observed():
    model = mlp()
    workload = Workload("train", own_step, torch.optim.Adam(model.parameters()))
    backend = PhantomBackend(
        parse_options({}), CPU, read_layers(layer_tree(model)), {}, print, print
    )
    run_workload(workload, ModelSet(model), Example((torch.rand(3, 8),)), backend)
    footprint = classify(backend.trace)
    first = {op.short_name: (op.phase, op.layer) for op in reversed(footprint.ops)}
    assert first["gelu"] == ("forward", "1")
    assert first["mean"] == ("loss", "(loss)")
    assert first["gelu_backward"] == ("backward", "1")
    assert first["clamp"][0] == first["addcdiv_"][0] == "optimizer"
    assert first["abs"][0] == "end"
    parameters = (9 * 16 + 17 * 2) * 4
    for category, expected in {"grad": parameters, "optimizer": 2 * parameters + 4 * 4}.items():
        assert sum(i.nbytes for i in footprint.lifetimes if i.category == category) == expected


def test_the_same_workload_runs_on_real_memory():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), torch.rand(512, 256)
    workload = Workload("train", own_step, torch.optim.SGD(model.parameters()))
    backend = RealBackend(parse_options({}), CPU, print, rounds=2)
    run_workload(workload, ModelSet(model), Example((x,)), backend)
    held = held_bytes(*model.parameters(), x)
    assert backend.meter.allocated == held + allocator_peak(
        lambda: model(x).square().mean().backward()
    )


def chain(turns, write):
    def run(m, x):
        whole = m.fc(x).clone()
        rest = whole
        for _ in range(turns):
            rest = rest[1:].t().t()
        if write:
            rest.copy_(m.other(x[turns:]))
            return whole
        return rest

    return Net(run, fc=nn.Linear(64, 64), other=nn.Linear(64, 64))


@pytest.mark.parametrize("write", [False, True])
def test_a_long_chain_of_views_is_still_a_view_of_its_base(write):
    model, x = chain(100, write), torch.rand(1024, 64)
    frame = nbsize.frame(model, x, optimizer="sgd", loss="sum")
    assert cell(frame, "(model)", "activation_bytes") == 1024 * 64 * 4
    assert cell(frame, "other", "grad_bytes") == (65 * 64 * 4 if write else 0)

    def step():
        output = model(x)
        output.sum().backward()

    real = allocator_peak(step) + held_bytes(*model.parameters(), x)
    assert frame["train_peak_bytes"].sum() == pytest.approx(real, rel=0.02)


def test_a_long_chain_of_views_does_not_keep_its_links():
    def run(m, x):
        links = []
        for _ in range(500):
            x = x[1:]
            links.append(torch._C._WeakTensorRef(x))
        return torch.empty(sum(not link.expired() for link in links))

    frame = nbsize.frame(Net(run), torch.rand(1000), mode="eval")
    assert 1 <= cell(frame, "(model)", "output_elements") <= 32


@pytest.mark.parametrize(("device", "lost"), [("cpu", 4), ("T4", 512)])
def test_a_leaked_scalar_costs_a_whole_block_of_the_allocator(device, lost):
    losses = []

    def step(model, batch):
        losses.append((loss := model(batch).sum()).detach())
        return loss

    frame = nbsize.frame(mlp(), torch.rand(3, 8), step=step, device=device)
    assert frame["growth_bytes"].sum() == lost
