"""A fault in one of nbsize's rules is an error, and never a figure or an ``<NA>``."""

import pytest
import torch
from torch import nn

import nbsize
from nbsize.records.errors import RuleError
from nbsize.tracer.kernels import common, fused_transformer
from nbsize.tracer.kernels.cpu import onednn
from nbsize.tracer.kernels.cuda import single_ops
from tests.awkward_models import Net
from tests.support import untouched


def broken(*args, **kwargs):
    raise KeyError("a slip")


def convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout())


@pytest.mark.parametrize(
    ("table", "name", "device"),
    [
        (common.KERNELS, "convolution", "cpu"),
        (common.KERNELS, "convolution_backward", "cuda"),
        (onednn.SCRATCH, "convolution", "cpu"),
        (single_ops.INTERCEPTORS, "dropout", "cuda"),
    ],
    ids=["kernel", "kernel of backward", "scratch", "interceptor"],
)
@pytest.mark.parametrize("inputs", [(), (torch.rand(2, 3, 8, 8),)], ids=["guessed", "given"])
def test_a_broken_rule(table, name, device, inputs, monkeypatch):
    monkeypatch.setitem(table, name, broken)
    model = convolution()
    with untouched(model), pytest.raises(RuleError, match=f"rule for {name} failed.*a slip"):
        nbsize.frame(model, *inputs, device=device)


def test_a_broken_expansion(monkeypatch):
    monkeypatch.setattr(fused_transformer, "_attention_weights", broken)
    with pytest.raises(RuleError, match="a slip"):
        nbsize.frame(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), mode="eval")


def test_neither_the_model_nor_a_sweep_can_swallow_it(monkeypatch):
    def run(m, x):
        try:
            return m.layers(x)
        except Exception:
            return x + 1

    monkeypatch.setitem(common.KERNELS, "convolution", broken)
    with pytest.raises(RuleError):
        nbsize.sweep(Net(run, layers=convolution()), torch.rand(2, 3, 8, 8), batch_size=[1, 2])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: nn.functional.scaled_dot_product_attention(*[x.flatten()] * 3),
        lambda m, x: nn.functional.conv2d(x, x.flatten()),
        lambda m, x: nn.functional.conv2d(x, x.new_ones(1, 3, 9, 9)),
    ],
)
def test_an_invalid_call_is_the_models_fault(run, device):
    with pytest.raises(nbsize.TraceError, match=r"Layer \(model\)"):
        nbsize.frame(Net(run), torch.rand(2, 3, 8, 8), device=device)
