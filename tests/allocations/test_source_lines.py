"""What is alive at the peak and at each step, with its shape and its line."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbsize
from nbsize.analysis.pass_frames import lifetimes_frame, timeline_frame
from nbsize.analysis.verdict import Need
from nbsize.options.declared import parse_for_one_pass
from nbsize.records.paths import source_texts
from nbsize.run.session import Session
from tests.awkward_models import Net
from tests.plain_loop import allocator_peak, held_bytes
from tests.support import notes_of, untouched

CELLS = """
from ipykernel.compiler import XCachingCompiler
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(compiler_class=XCachingCompiler)
for cell in [
    "import nbsize, torch",
    "class Net(torch.nn.Module):\\n    def forward(self, x):\\n        return x.repeat(9)",
    "print(nbsize.allocations(Net(), torch.rand(4), mode='eval')['source'][0])",
]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def line(function, offset):
    return f"tests/allocations/test_source_lines.py:{inspect.getsourcelines(function)[1] + offset}"


def rows(frame, *columns):
    cells = frame[list(columns)].astype(object)
    return list(cells.where(cells.notna(), None).itertuples(index=False, name=None))


def widen(m, x):
    hidden = m.fc(x)
    return hidden.tanh().double()


def test_the_peak_of_inference_row_by_row():
    model, x = Net(widen, fc=nn.Linear(8, 32)), torch.rand(16, 8)
    with untouched(model, x):
        frame = nbsize.allocations(model, x, mode="eval")
    assert rows(frame, "bytes", "category", "layer", "phase", "shape", "dtype", "source") == [
        (4096, "activation", "(model)", "forward", "(16, 32)", "float64", line(widen, 2)),
        (2048, "activation", "fc", "forward", "(16, 32)", "float32", line(widen, 1)),
        (2048, "activation", "(model)", "forward", "(16, 32)", "float32", line(widen, 2)),
        (1024, "weight", "fc", "start", "(32, 8)", "float32", None),
        (512, "input", "(input)", "start", "(16, 8)", "float32", None),
        (128, "weight", "fc", "start", "(32,)", "float32", None),
    ]
    assert list(frame["op"][:3]) == ["_to_copy", "addmm", "tanh"]
    assert "before the step" in notes_of(frame)["reason_source"]
    with torch.no_grad():
        real = allocator_peak(lambda: model(x)) + held_bytes(*model.parameters(), x)
    assert frame["bytes"].sum() == real


def test_gradients_have_the_forwards_line_and_the_optimizers_state_its_shape():
    model = Net(widen, fc=nn.Linear(64, 32, bias=False))
    frame = nbsize.allocations(model, torch.rand(2, 64))
    assert rows(frame.query("category == 'grad'"), "phase", "shape", "source") == [
        ("backward", "(32, 64)", line(widen, 1))
    ]
    assert list(frame.query("category == 'optimizer'")["shape"]) == ["(32, 64)", "(32, 64)", "()"]


def test_an_own_step_has_lines_for_its_loss_and_its_optimizer():
    model = nn.Linear(64, 32)
    optimizer = torch.optim.Adam(model.parameters())

    def step(model, x):
        model(x).exp().sum().backward()
        optimizer.step()

    timeline = nbsize.timeline(model, torch.rand(2, 64), step=step)
    sources = timeline.dropna(subset="source").groupby("phase")["source"].unique().map(list)
    assert sources.to_dict() == {
        **{phase: [line(step, 1)] for phase in ("forward", "loss", "backward")},
        "optimizer": [line(step, 2)],
    }


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_function_keeps_its_own_lines(reentrant):
    def inner(x):
        y = x.sin()
        return y.exp().tanh()

    model = Net(
        lambda m, x: checkpoint(inner, m.fc(x), use_reentrant=reentrant), fc=nn.Linear(4, 4)
    )
    backward = nbsize.timeline(model, torch.rand(2, 4)).query("phase == 'backward'")
    sources = dict(rows(backward, "op", "source"))
    assert (sources["sin"], sources["cos"]) == (line(inner, 1), line(inner, 1))
    assert (sources["exp"], sources["tanh_backward"]) == (line(inner, 2), line(inner, 2))


def test_memory_that_no_meta_kernel_makes_has_a_shape_too():
    outside = torch.rand(5, 7)

    def run(m, x):
        resized = torch.empty(3, 11)
        resized.untyped_storage().resize_(0)
        resized.untyped_storage().resize_(3 * 11 * 4)
        kept = [resized, torch.tensor([[1, 2]]), torch.arange(13).unique(), outside + m.table[0]]
        return torch.empty(9999), kept

    model = Net(run)
    model.table = torch.rand(2, 7)
    frame = nbsize.allocations(model, torch.rand(1), mode="eval")
    assert {
        ("resize_", "(3, 11)", "float32"),
        ("tensor", "(1, 2)", "int64"),
        ("_unique2", "(13,)", "int64"),
        ("unregistered", "(5, 7)", "float32"),
        ("attributes", "(2, 7)", "float32"),
    } <= set(rows(frame, "op", "shape", "dtype"))


def test_gradients_in_one_buffer_are_one_flat_row():
    frame = nbsize.allocations(nn.LSTM(64, 64), torch.rand(1, 1, 64), device="cuda")
    assert list(frame.query("category == 'grad'")["shape"]) == [f"({4 * 64 * (64 + 64 + 2)},)"]


def test_scratch_has_no_shape_and_says_why():
    frame = nbsize.allocations(Net(lambda m, x: x.logsumexp(0)), torch.rand(99, 2), mode="eval")
    assert rows(frame.query("category == 'temporary'"), "shape", "dtype") == [(None, None)]
    assert "scratch" in notes_of(frame)["reason_shape"]


@pytest.mark.slow
def test_a_notebooks_cell_goes_by_its_number(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", CELLS], text=True, cwd=root)
    assert output.splitlines()[-1] == "Cell In[2]:3"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/tmp/marimo_12/__marimo__cell_Hbol_.py", "Cell Hbol:4"),
        ("/home/me/train.py", "train.py:4"),
    ],
)
def test_other_cells_and_plain_files(path, text):
    assert source_texts([(path, 4)]) == [text]


def leaking():
    kept = []
    model = nn.Linear(8, 8)
    return model, {"input_size": (4, 8), "step": lambda m, x: kept.append(m(x)) or m(x).sum()}


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))
    return model, {"input_size": (2, 3, 16, 16), "accumulation_steps": 2, "device": "T4"}


def generating():
    pytest.importorskip("transformers")
    from tests.architectures import llama

    return llama(), {"input_size": (1, 8), "generate": 30}


@pytest.mark.parametrize("case", [leaking, convolutional, generating])
def test_what_is_alive_at_each_step_adds_up_to_the_timeline(case):
    model, options = case()
    sizing = Session(model).size(parse_for_one_pass(options))
    footprint = sizing.footprints[sizing.required_pass()]
    timeline, lifetimes = timeline_frame(footprint, Need(0)), lifetimes_frame(footprint)
    sizes, first, last = lifetimes[["bytes", "first_step", "last_step"]].to_numpy("int64").T
    alive = [sizes[(first <= step) & (step <= last)].sum() for step in timeline["step"]]
    assert alive == list(timeline["live_bytes"])
    peak = sizing.frame()[f"{sizing.required_pass()}_peak_bytes"].sum()
    assert nbsize.allocations(model, **options)["bytes"].sum() == max(alive) == peak
    assert set(lifetimes["phase"]) <= set(timeline["phase"])


def test_a_pass_that_cannot_run_is_an_error():
    with pytest.raises(nbsize.TraceError, match='pass mode="eval"'):
        nbsize.allocations(nn.ReLU(), torch.rand(2))
    with pytest.raises(ValueError, match="runs nothing"):
        nbsize.allocations(nn.Linear(2, 2), mode="weights")
