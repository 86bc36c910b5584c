"""The margin for an op that has no rule."""

import itertools

import pytest
import torch
from torch import nn

import nbsize
from nbsize.introspect.tensors import tensors_in
from nbsize.options.declared import parse_options
from nbsize.run.session import Session
from nbsize.tracer.kernels.allowances import SCRATCH_PER_BYTE, working_bytes
from tests.architectures import ARCHITECTURES
from tests.kernels import audit
from tests.kernels.blocks import Block
from tests.kernels.cases import CASES, CONVOLUTIONS, RECURRENT

DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])
#: The result of the layer in `with_op`, for 256 samples.
HIDDEN = 256 * 256 * 4


@torch.library.custom_op("unaudited_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda context, gradient: gradient)


def could_add(model, *args, **options):
    """By the name of each op that is noted as unaudited."""
    sizing = Session(model, args).size(parse_options({"mode": "eval"} | options))
    return {
        text.split()[3]: nbytes
        for text, nbytes in sizing.assumptions.items()
        if "has not been audited" in text
    }


def with_op(run):
    return Block(lambda x, layer: run(layer(x)), nn.Linear(16, 256))


@DEVICES
def test_at_the_peak_it_could_add_eight_times_its_operands_and_results(device):
    found = could_add(with_op(opaque), torch.rand(256, 16), device=device)
    assert found == {"unaudited_test::opaque": 8 * 2 * HIDDEN}


@DEVICES
def test_below_the_peak_only_what_would_pass_the_peak_counts(device):
    def then_repeated(times):
        model = with_op(lambda x: opaque(x).repeat(times, 1))
        return could_add(model, torch.rand(256, 16), device=device)

    assert then_repeated(10) == {"unaudited_test::opaque": (16 - 10) * HIDDEN}
    assert then_repeated(16) == {}


def test_the_optimizers_state_is_there_in_the_first_forward_too():
    model, x = with_op(opaque), torch.rand(256, 16)
    found = [
        could_add(model, x, mode="train", optimizer=name, loss=torch.sum)
        for name in ("sgd", "adam")
    ]
    assert found[0] == pytest.approx(found[1], abs=16)


def test_of_two_kernels_only_the_larger_counts():
    model = with_op(lambda x: (opaque(x), x[:128].take(torch.tensor([0]))))
    found = could_add(model, torch.rand(256, 16))
    assert found == pytest.approx({"unaudited_test::opaque": 16 * HIDDEN, "take": 0}, abs=400)


def test_an_op_that_ran_for_real_has_an_allowance_for_its_operands():
    model = with_op(lambda x: torch.histogram(x, 4))
    assert could_add(model, torch.rand(256, 16))["histogram"] == 8 * (HIDDEN + (4 + 5) * 4)


def test_an_op_on_the_host_adds_nothing_to_a_gpu():
    model = with_op(lambda x: opaque(x.cpu()))
    assert could_add(model, torch.rand(256, 16), device="cuda") == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ResNet-18, bf16-mixed", "ViT-Ti/16 (timm)", "BERT", "Llama"])
def test_ordinary_models_get_no_note(name):
    try:
        with torch.device("meta"):
            setup = ARCHITECTURES[name]()
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    for device in ("cpu", "cuda"):
        options = setup.options | {"kwargs": setup.kwargs, "device": device}
        notes = nbsize.frame(setup.model, *setup.args, **options).size_report.notes()
        assert [note for note in notes if "has not been audited" in note] == []


@pytest.mark.slow
def test_the_allowance_would_have_covered_every_audited_kernel():
    """So it is a fair bound for a kernel that is not. Convolutions unfold, and can take more."""
    cases = [case for name, case in CASES.items() if name not in CONVOLUTIONS | RECURRENT]
    runs = audit.real_calls([(case, audit.Variant()) for case in cases])
    beyond = set()
    for call in (call for calls in runs for call in calls):
        held = [0, *itertools.accumulate(call.events)]
        operands_and_results = working_bytes(tensors_in([call.args, call.kwargs])) + held[-1]
        if max(held) - held[-1] > SCRATCH_PER_BYTE * operands_and_results + audit.SLACK:
            beyond.add(call.name)
    assert beyond == set()
