"""The note that names a large op outside the audit."""

import pytest
import torch
from torch import nn

import nbsize
from tests.architectures import ARCHITECTURES
from tests.kernels.blocks import Block

DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])


def unaudited(model, *args, **options):
    notes = nbsize.frame(model, *args, **options).size_report.notes()
    return [note.split()[3] for note in notes if "has not been audited" in note]


def with_op(run):
    return Block(lambda x, layer: run(layer(x)), nn.Linear(16, 256))


@DEVICES
@pytest.mark.parametrize(
    ("run", "name"),
    [(lambda x: x.renorm(2, 0, 1), "renorm"), (torch.trace, "trace")],
    ids=["large result", "large operand"],
)
def test_a_large_op_is_named(run, name, device):
    assert unaudited(with_op(run), torch.rand(256, 16), mode="eval", device=device) == [name]


def test_an_op_that_ran_for_real_is_named():
    model = with_op(lambda x: x.unique())
    assert unaudited(model, torch.rand(256, 16), mode="eval") == ["_unique2"]


def test_a_small_op_is_not():
    model = with_op(lambda x: x * x[:4, :4].trace())
    assert unaudited(model, torch.rand(256, 16), mode="eval") == []


def test_the_batch_search_warns():
    model = with_op(lambda x: x.renorm(2, 0, 1))
    with pytest.warns(nbsize.AssumptionWarning, match="renorm has not been audited"):
        nbsize.max_batch_size(model, torch.rand(1, 16), memory="8MiB", mode="eval", device="cpu")


@pytest.mark.parametrize("name", ["ResNet-18, bf16-mixed", "ViT-Ti/16 (timm)", "BERT", "Llama"])
def test_ordinary_models_get_no_note(name):
    try:
        with torch.device("meta"):
            setup = ARCHITECTURES[name]()
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    for device in ("cpu", "cuda"):
        options = setup.options | {"kwargs": setup.kwargs, "device": device}
        assert unaudited(setup.model, *setup.args, **options) == []
