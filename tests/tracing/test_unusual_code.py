"""Models in other forms, and forwards that step outside torch's ops."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nbsize
from tests import torchscript
from tests.awkward_models import Net
from tests.support import cell, untouched

X = torch.ones(2, 8)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torchscript.trace(model, X),
        lambda model: torchscript.freeze(torchscript.script(model.eval())),
        lambda model: torch.export.export(model, (X,)).module(),
        lambda model: nn.Sequential(torch.export.export(model, (X,)).module()),
        torch.fx.symbolic_trace,
    ],
    ids=["traced", "frozen", "exported", "exported child", "fx"],
)
def test_a_converted_model(convert):
    frame = nbsize.frame(convert(nn.Sequential(nn.Linear(8, 4), nn.ReLU())), X)
    assert frame[["params", "weight_bytes", "activation_bytes"]].sum().tolist() == [36, 144, 64]
    assert frame["inference_peak_bytes"].sum() == 144 + 64 + 64


def test_a_tensor_built_from_scalar_tensors():
    def run(m, x, mask):
        lengths = torch.LongTensor([row.sum() for row in mask])
        return m.fc(x)[:, : lengths.max()] * torch.tensor([x.sum(), x.max()]).sum()

    mask = torch.tensor([[True, True, False], [True, True, True]])
    frame = nbsize.frame(Net(run, fc=nn.Linear(8, 4)), X, mask)
    assert cell(frame, "(model)", "output_shape") == "(2, 3)"


def test_ctc_loss_with_lengths_as_lists():
    def run(m, x):
        return F.ctc_loss(m.fc(x).log_softmax(-1), torch.ones(2, 3).long(), [9, 9], [3, 2])

    frame = nbsize.frame(Net(run, fc=nn.Linear(8, 4)), torch.rand(9, 2, 8))
    assert frame["grad_bytes"].sum() == 144


def test_a_copy_of_an_array_counts_once():
    model = Net(lambda m, x: torch.tensor(np.zeros(100, "float32")))
    assert nbsize.frame(model, X)["activation_bytes"].sum() == 400


def test_an_array_that_the_forward_overwrites_is_a_copy():
    def run(m, array):
        array /= 255
        return m.fc(torch.from_numpy(array))

    array = np.ones((100_000, 8), "float32")
    nbsize.frame(Net(run, fc=nn.Linear(8, 4)), array)
    assert array.min() == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs(layout):
    rows = torch.nested.nested_tensor([torch.rand(3, 8), torch.rand(2, 8)], layout=layout)
    frame = nbsize.frame(nn.Linear(8, 4), rows, mode="eval")
    assert cell(frame, "(model)", "output_bytes") == 5 * 4 * 4


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.fc(x.cuda()) + x.pin_memory()[:, :4],
        lambda m, x: m.fc(x.to("cuda:0")) + torch.tensor(1.0).to(device="cuda"),
        lambda m, x: m.fc(x) + torch.zeros((), device="cuda"),
    ],
)
def test_a_forward_that_names_cuda(run):
    frame = nbsize.frame(Net(run, fc=nn.Linear(8, 4)), X, device="cuda")
    assert 2 * 32 <= frame["activation_bytes"].sum() <= 2 * 32 + 4
    assert frame["grad_bytes"].sum() == 144


@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_a_models_own_cuda_autocast(precision):
    def run(m, x):
        with torch.autocast("cuda", torch.bfloat16):
            return m.softmax(m.fc(x))

    original = torch.autocast.__init__
    model = Net(run, fc=nn.Linear(8, 4), softmax=nn.Softmax(-1))
    frame = nbsize.frame(model, X, device="cuda", precision=precision)
    assert (cell(frame, "fc", "output_bytes"), cell(frame, "softmax", "output_bytes")) == (16, 32)
    assert torch.autocast.__init__ is original


FEATURES = {}
LATEST = None


class Remembers(nn.Linear):
    scale = None

    def forward(self, x):
        global LATEST
        LATEST = FEATURES["last"] = result = super().forward(x)
        if Remembers.scale is None:
            Remembers.scale = result.detach().std()
        return result / Remembers.scale


def test_no_weightless_tensor_is_left_in_a_global_or_a_class():
    assert nbsize.frame(Remembers(8, 4), X)["grad_bytes"].sum() == 144
    assert (FEATURES, LATEST, Remembers.scale) == ({}, None, None)


class Store:
    def record(self, module, args, output):
        FEATURES["by method"] = output


STORE = Store()


def test_hooks_do_not_write_to_global_objects():
    model = nn.Linear(8, 4)
    model.register_forward_hook(Store().record)
    model.register_forward_hook(lambda module, args, output: setattr(STORE, "last", output))
    nbsize.frame(model, X)
    assert (FEATURES, vars(STORE)) == ({}, {})


MODEL = nn.Linear(8, 4)


def make_optimizer():
    return torch.optim.Adam(MODEL.parameters())


def test_an_optimizer_factory_that_names_the_model_steps_the_twin():
    MODEL(X).sum().backward()
    with untouched(MODEL):
        frame = nbsize.frame(MODEL, X, optimizer=lambda parameters: make_optimizer())
    assert frame["optimizer_bytes"].sum() == 2 * 144 + 2 * 4


def test_what_a_trace_replaces_in_torch_still_acts_as_the_original():
    def step(model):
        assert isinstance(torch.Generator, type)
        scratch = torch.frombuffer(bytearray(8), dtype=torch.float32)
        scratch.data = torch.zeros(2)
        return model(torch.rand(3, 4, generator=torch.Generator())).sum()

    assert nbsize.frame(nn.Linear(4, 2), step=step)["output_shape"][0] == "(3, 2)"
