"""Models that are easy to size wrongly, or to damage by measuring."""

import functools
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import nbsize
from tests.awkward_models import CASES, Net
from tests.support import cell, notes_of, untouched

F32 = 4
#: By hand: the elements that each op of an inference pass allocates.
ACTIVATION_BYTES = {
    "tied_weights": (3 * 4 + 3 * 11) * F32,
    "flat_storage_views": 2 * 4 * F32,
    "reused_module": 5 * (2 * 6 + 2 * 6) * F32,
    "parameter_list": (2 * 4 + 2 * 3 + 2 * 3 + 2 * 2) * F32,
    "parameter_on_container": (2 * 5 * 8 + 2 * 5 * 4) * F32,
    "data_dependent_branch": (1 + 2 * 4) * F32,
    "pruned": (4 * 8 + 2 * 4) * F32,
    "mixed_precision": 2 * 4 * 2 + (2 * 4 + 2 * 2) * F32,
    "quantized_subclass": (4 * 8 + 2 * 4) * F32,
    "meta_device": 3 * 2 * 4096 * F32,
    "non_tensor_inputs": (2 * 4 + 6 * 4) * F32,
    "nested_output": (2 * 4 + 2 * 4) * F32,
    "inplace_ops": 2 * 4 * F32,
    "functional_ops": (64 * 4 + 64 * 64 + 64 * 64 + 64 * 4) * F32,
    "torchscript": (2 * 4 + 2 * 4 + 2 * 2 + 2 * 3) * F32,
    "compiled": (2 * 4 + 2 * 4 + 2 * 2) * F32,
    "batchnorm_statistics": (3 * 4 + 3 * 4) * F32,
    "eval_rewrites_weights": 2 * 4 * F32,
}


def frame_of(name):
    case = CASES[name]()
    return nbsize.frame(case.model, *case.args, kwargs=case.kwargs)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CASES)
def test_totals_are_right_and_nothing_is_touched(name, device):
    case = CASES[name]()
    with untouched(case.model, case.args, case.kwargs):
        frame = nbsize.frame(case.model, *case.args, kwargs=case.kwargs, device=device)
    totals = frame[["params", "trainable_params", "weight_bytes"]].sum(skipna=False)
    assert totals.tolist() == [case.params, case.trainable, case.weight_bytes]
    assert frame["activation_bytes"].sum(skipna=False) > 0
    assert frame["grad_bytes"].sum(skipna=False) > 0
    if name in ACTIVATION_BYTES:
        assert frame["activation_bytes"].sum() == ACTIVATION_BYTES[name]


@pytest.mark.parametrize("name", CASES)
def test_the_tensor_frame_agrees(name):
    case = CASES[name]()
    tensors = nbsize.tensors(case.model, *case.args, kwargs=case.kwargs)
    weights = tensors[tensors["role"].isin(["parameter", "buffer"])]
    assert (weights["params"].sum(), weights["bytes"].sum()) == (case.params, case.weight_bytes)


def test_shared_memory_belongs_to_its_first_owner():
    frame = frame_of("tied_weights")
    assert (cell(frame, "0", "params"), cell(frame, "1", "params")) == (44, 11)
    assert cell(frame, "1", "shared_with") == "0"
    assert (cell(frame, "0", "grad_bytes"), cell(frame, "1", "grad_bytes")) == (44 * F32, 11 * F32)


def test_calls_are_counted():
    assert cell(frame_of("reused_module"), "step", "calls") == 5
    branch = frame_of("data_dependent_branch")
    assert (cell(branch, "wide", "calls"), cell(branch, "narrow", "calls")) == (1, 0)
    assert frame_of("torchscript").set_index("layer").loc[["0.0", "0.2"], "calls"].isna().all()


def test_experts_get_the_tokens_that_the_real_router_sends():
    case = CASES["moe_routing"]()
    tokens = case.model.router(*case.args).argmax(-1).bincount(minlength=4)
    frame = nbsize.frame(case.model, *case.args)
    outputs = [cell(frame, f"experts.{k}", "output_bytes") for k in range(4)]
    assert outputs == (tokens * 6 * F32).tolist()


def test_without_weights_experts_are_loaded_evenly_and_the_frame_says_so():
    frame = nbsize.frame(CASES["moe_routing"]().model.to("meta"), input_size=(4000, 6))
    tokens = [cell(frame, f"experts.{k}", "output_elements") // 6 for k in range(4)]
    assert sum(tokens) == 4000
    assert all(900 < count < 1100 for count in tokens)
    assert "random numbers stood in" in notes_of(frame)["assumptions"]


def test_values_are_computed_without_moving_batch_norm_statistics():
    model = Net(lambda m, x: x * 2 if m.norm(x).max() > 0 else x, norm=nn.BatchNorm1d(4))
    with untouched(model):
        frame = nbsize.frame(model, input_size=(8, 4))
    assert "run for real" in notes_of(frame)["assumptions"]


def test_a_mask_needs_no_values_of_what_it_indexes():
    model = Net(lambda m, x, keep: m.fc(x)[keep], fc=nn.Linear(4, 2**28, device="meta"))
    frame = nbsize.frame(model, torch.rand(4, 4), torch.tensor([True, False, True, True]))
    assert cell(frame, "(model)", "output_shape") == f"(3, {2**28})"


def test_values_reach_python_by_every_road():
    def run(m, x, lengths):
        first, second = lengths.tolist()
        assert (lengths.numpy() == [first, second]).all()
        assert f"{lengths[0]:d}" == "3"
        return m.fc(x[: first + second]), *x.tensor_split(lengths)

    frame = nbsize.frame(Net(run, fc=nn.Linear(2, 1)), torch.rand(9, 2), torch.tensor([3, 5]))
    assert cell(frame, "(model)", "output_shape") == "(8, 1), (3, 2), (2, 2), (4, 2)"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sequences_packed_inside_the_forward(device):
    def run(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0])[0]

    inputs = torch.rand(9, 3, 2), torch.tensor([2, 7, 4])
    frame = nbsize.frame(Net(run, rnn=nn.GRU(2, 5)), *inputs, device=device)
    assert cell(frame, "(model)", "output_shape") == "(7, 3, 5)"
    assert frame["grad_bytes"].sum() == 3 * 5 * (2 + 5 + 2) * F32


@pytest.mark.parametrize(
    ("views", "params", "nbytes"),
    [
        (lambda base: (base, base), 24, 96),
        (lambda base: (base[:3], base[2:]), 24, 96),
        (lambda base: (base[:, :2], base[:, 2:]), 24, 96),
        (lambda base: (base.T, base[1]), 24, 96),
        (lambda base: (base[0], base[1]), 12, 96),
        (lambda base: [torch.from_numpy(base.numpy()) for _ in range(2)], 24, 96),
    ],
    ids=["same", "overlapping", "interleaved", "transposed", "with a rest", "two storages"],
)
def test_two_parameters_over_the_same_memory(views, params, nbytes):
    layers = [Net(None, weight=nn.Parameter(view)) for view in views(torch.zeros(4, 6))]
    frame = nbsize.frame(nn.ModuleList(layers), mode="weights")
    assert (frame["params"].sum(), frame["weight_bytes"].sum()) == (params, nbytes)


def test_a_layer_called_through_forward_is_seen():
    frame = nbsize.frame(Net(lambda m, x: m.fc.forward(x), fc=nn.Linear(8, 4)), torch.rand(2, 8))
    assert (cell(frame, "fc", "calls"), cell(frame, "fc", "activation_bytes")) == (1, 2 * 4 * F32)


def test_vmap_counts_the_whole_batch():
    frame = nbsize.frame(
        Net(lambda m, x: torch.vmap(m.fc)(x), fc=nn.Linear(8, 4)), torch.rand(5, 8)
    )
    assert cell(frame, "fc", "output_bytes") == 5 * 4 * F32
    assert frame["grad_bytes"].sum() == 36 * F32


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: torch.func.grad(lambda y: m.fc(y).tanh().sum())(x),
        lambda m, x: torch.func.jacrev(lambda y: m.fc(y).tanh().sum(1))(x).sum(0),
        lambda m, x: torch.func.jvp(lambda y: m.fc(y).repeat(1, 2), (x,), (x,))[1],
        lambda m, x: torch.func.functional_call(m.fc, {"weight": m.fc.weight * 2}, x).repeat(1, 2),
        lambda m, x: torch.autograd.grad(m.fc(x.requires_grad_()).sum(), x, create_graph=True)[0],
        lambda m, x: torch.utils.checkpoint.checkpoint(
            m.fc, x + m.fc.bias[0], use_reentrant=True
        ).repeat(1, 2),
        lambda m, x: torch.compile(lambda y: m.fc(y).repeat(1, 2), backend="eager")(x),
        lambda m, x: torch.cond(x.sum() > 0, lambda y: m.fc(y), lambda y: -m.fc(y), (x,)).repeat(
            1, 2
        ),
    ],
    ids=["grad", "jacrev", "jvp", "functional_call", "autograd", "reentrant", "compile", "cond"],
)
def test_function_transforms(run):
    model, x = Net(run, fc=nn.Linear(8, 4)), torch.rand(5, 8)
    with untouched(model, x):
        frame = nbsize.frame(model, x)
    assert cell(frame, "(model)", "output_shape") == "(5, 8)"
    assert cell(frame, "fc", "grad_bytes") >= 32 * F32


def test_a_while_loop_runs_as_often_as_it_would():
    def run(m, x):
        return torch.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, m.fc(y)), (torch.tensor(0), x)
        )[1]

    assert cell(nbsize.frame(Net(run, fc=nn.Linear(4, 4)), torch.rand(2, 4)), "fc", "calls") == 3


def test_flex_attention_is_refused_by_name():
    from torch.nn.attention.flex_attention import flex_attention

    with pytest.raises(nbsize.TraceError, match="flex_attention is not modelled"):
        nbsize.frame(Net(lambda m, x: flex_attention(x, x, x)), torch.rand(1, 2, 128, 16))


def test_a_forward_under_inference_mode_is_sized_but_cannot_train():
    frame = nbsize.frame(
        Net(torch.inference_mode()(lambda m, x: m.fc(x)), fc=nn.Linear(8, 4)), torch.rand(2, 8)
    )
    assert frame["activation_bytes"].sum() == 2 * 4 * F32
    assert frame["train_peak_bytes"].isna().all()


def test_complex_and_fp8_weights():
    model = Net(
        lambda m, x: torch.fft.fft(x) * m.phase * m.gain.float(),
        phase=nn.Parameter(torch.ones(8, dtype=torch.complex64)),
        gain=nn.Parameter(torch.ones(8).to(torch.float8_e4m3fn), requires_grad=False),
    )
    frame = nbsize.frame(model, torch.rand(2, 8))
    assert frame[["bytes_complex64", "bytes_float8_e4m3fn"]].sum().tolist() == [64, 8]
    assert (frame["output_bytes"].iloc[0], frame["grad_bytes"].sum()) == (2 * 8 * 8, 64)


def test_an_output_in_an_object_with_slots():
    @dataclass(slots=True)
    class Result:
        scores: torch.Tensor

    frame = nbsize.frame(Net(lambda m, x: Result(m.fc(x)), fc=nn.Linear(8, 4)), torch.rand(2, 8))
    assert cell(frame, "(model)", "output_shape") == "(2, 4)"


COLLECTED = []


def test_hooks_do_not_write_to_the_users_lists():
    model, local = nn.Sequential(nn.Linear(8, 4)), {}
    model[0].register_forward_hook(lambda module, args, output: COLLECTED.append(output))
    model[0].register_forward_hook(lambda module, args, output: local.update(last=output))
    model.register_forward_hook(lambda module, args, output: output.repeat(3, 1))
    frame = nbsize.frame(model, torch.rand(2, 8))
    assert cell(frame, "(model)", "output_shape") == "(6, 4)"
    assert (COLLECTED, local) == ([], {})


@pytest.mark.parametrize(
    "reach",
    [
        lambda norm: lambda x: norm(x),
        lambda norm: norm.forward,
        lambda norm: functools.partial(nn.BatchNorm1d.forward, norm),
        lambda norm: lambda x, ref=weakref.ref(norm): ref()(x),  # noqa: B008
        lambda norm: lambda x, proxy=weakref.proxy(norm): proxy(x),  # noqa: B008
    ],
    ids=["closure", "method", "partial", "weakref", "proxy"],
)
def test_side_roads_lead_to_the_twin_and_not_the_model(reach):
    model = Net(lambda m, x: m.road[0](x), norm=nn.BatchNorm1d(4))
    model.road = [reach(model.norm)]
    with untouched(model):
        frame = nbsize.frame(model, torch.ones(3, 4))
    assert cell(frame, "norm", "grad_bytes") == 8 * F32


def test_state_written_by_the_forward_stays_on_the_twin():
    def run(m, x):
        m.steps += 1
        m.history.append(x)
        m.counts[0] += 1
        torch.manual_seed(1)
        noise = torch.randn(8, generator=m.generator) + np.random.rand()
        return m.fc(x + noise)

    generator = torch.Generator().manual_seed(3)
    model = Net(run, fc=nn.Linear(8, 4), steps=0, history=[], counts=np.zeros(1))
    model.generator, state = generator, generator.get_state()
    with untouched(model):
        nbsize.frame(model, torch.ones(2, 8))
    assert model.counts[0] == 0
    assert torch.equal(generator.get_state(), state)


class UsesAGlobal(nn.Module):
    scale = torch.ones(4, requires_grad=True)

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        return self.fc(x) * self.scale


def test_a_tensor_outside_the_model_gets_no_gradient():
    frame = nbsize.frame(UsesAGlobal(), torch.rand(2, 8))
    assert frame["grad_bytes"].sum() == 36 * F32
    assert UsesAGlobal.scale.grad is None


def test_weights_made_by_a_lazy_layer_are_not_activations():
    assert frame_of("lazy_modules")["activation_bytes"].sum() == (2 * 4 + 2 * 4 + 2 * 2) * F32


def test_weights_that_the_model_does_not_register_are_in_the_peaks():
    model = Net(lambda m, x: m.hidden[0](m.fc(x)), fc=nn.Linear(8, 256, bias=False))
    model.hidden = [nn.Linear(256, 128, bias=False)]
    frame = nbsize.frame(model, torch.rand(1, 8), mode="eval")
    assert frame["weight_bytes"].sum() == 8 * 256 * F32
    assert frame.size_report.peak().loc["inference", "weight_bytes"] == (8 + 128) * 256 * F32
    assert "does not register" in notes_of(frame)["assumptions"]


def test_a_view_of_an_ordinary_tensor_under_inference_mode():
    run = torch.inference_mode()(lambda m, x: x.t()[:4] * m.fc.weight[0, 0])
    frame = nbsize.frame(Net(run, fc=nn.Linear(8, 4)), torch.rand(2, 8), mode="eval")
    assert frame["activation_bytes"].sum() == 4 * 2 * F32
