"""The training columns, against hand arithmetic and real optimizers."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn, optim

import nbsize
from tests import architectures
from tests.awkward_models import Net
from tests.plain_loop import held_bytes, real_train_peak
from tests.slow_cases import quick_first
from tests.support import cell, notes_of, untouched

PARAMS = (8 * 16 + 16) + (16 * 2 + 2)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))


def test_each_layers_part_of_a_step():
    frame = (
        nbsize.frame(mlp(), torch.rand(3, 8), loss="sum")
        .set_index("layer")
        .loc[["(input)", "0", "1", "2"]]
    )
    # The first Linear keeps the input, the GELU the Linear's result, the last Linear the GELU's.
    assert frame["saved_bytes"].tolist() == [3 * 8 * 4, 3 * 16 * 4, 3 * 16 * 4, 0]
    assert frame["grad_bytes"].tolist() == [0, 576, 0, 136]
    assert frame["optimizer_bytes"].tolist() == [0, 2 * 576 + 2 * 4, 0, 2 * 136 + 2 * 4]
    assert frame["train_bytes"].tolist() == [96, 4 * 576 + 8 + 192, 192, 4 * 136 + 8]


def test_an_output_that_backward_needs_counts_as_saved():
    frame = nbsize.frame(nn.Sequential(nn.Linear(8, 4), nn.Softmax(-1)), torch.rand(3, 8))
    assert (cell(frame, "0", "saved_bytes"), cell(frame, "1", "saved_bytes")) == (0, 3 * 4 * 4)


def test_frozen_layers_need_no_gradients_state_or_saved_input():
    model = mlp()
    model[0].requires_grad_(False)
    totals = nbsize.frame(model, torch.rand(3, 8), loss="sum").size_report.totals()
    assert totals[["saved_bytes", "grad_bytes", "optimizer_bytes"]].tolist() == [192, 136, 280]


def test_a_loss_has_its_own_row():
    targets = torch.tensor([0, 1, 1])
    frame = nbsize.frame(
        mlp(), torch.rand(3, 8), loss=lambda out: nn.functional.cross_entropy(out, targets)
    )
    # The log-probabilities, and the total weight of the targets.
    assert cell(frame, "(loss)", "saved_bytes") == 3 * 2 * 4 + 4


def test_a_loss_that_closes_over_the_model_reaches_the_twin():
    model, x = Net(lambda m, x: m.fc(x), fc=nn.Linear(8, 2), idle=nn.Linear(5, 1)), torch.rand(3, 8)
    with untouched(model):
        frame = nbsize.frame(model, x, loss=lambda out: out.sum() + model.idle.weight.norm())
    assert cell(frame, "idle", "grad_bytes") == 5 * 4


def test_an_outputs_own_loss_is_used():
    model = Net(lambda m, x: {"loss": m.a(x).sum(), "b": m.b(x)}, a=mlp(), b=nn.Linear(8, 2))
    frame = nbsize.frame(model, torch.rand(3, 8))
    assert (frame["grad_bytes"].sum(), cell(frame, "b", "grad_bytes")) == (PARAMS * 4, 0)


@pytest.mark.parametrize(
    ("precision", "weights", "saved_by_last"),
    [
        ("32-true", PARAMS * 4, 0),
        ("bf16-true", PARAMS * 2, 0),
        ("16-true", PARAMS * 2, 0),
        # Autocast's copy of the last weight is needed for the gradient of its input.
        ("bf16-mixed", PARAMS * 4, 16 * 2 * 2),
        ("16-mixed", PARAMS * 4, 16 * 2 * 2),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_precision(precision, weights, saved_by_last, device):
    frame = nbsize.frame(mlp(), torch.rand(3, 8), precision=precision, device=device)
    assert frame["weight_bytes"].sum() == frame["grad_bytes"].sum() == weights
    assert cell(frame, "1", "activation_bytes") == 3 * 16 * (4 if precision == "32-true" else 2)
    assert cell(frame, "2", "saved_bytes") == saved_by_last


def test_precision_applies_without_a_trace_and_keeps_ties_and_devices():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    frame = nbsize.frame(model, mode="weights", precision="bf16-true")
    assert frame["bytes_bfloat16"].tolist() == [0, 80, 0]
    assert cell(frame, "0", "device") == "meta"


OPTIMIZERS = {
    name: cls
    for name, cls in inspect.getmembers(optim, inspect.isclass)
    if optim.Optimizer in cls.__mro__[1:]
}
ORDINARY = sorted(OPTIMIZERS.keys() - {"LBFGS", "SparseAdam"})


def matrices():
    return nn.Sequential(nn.Linear(256, 512, bias=False), nn.Linear(512, 128, bias=False))


@quick_first(6, "name", ORDINARY)
def test_every_optimizer_against_the_real_one(name, without_native_bfloat16):
    model, x = matrices(), torch.rand(4, 256)
    frame = nbsize.frame(model, x, optimizer=name.upper())
    real = OPTIMIZERS[name](model.parameters())
    model(x).sum().backward()
    real.step()
    real.zero_grad()
    state = [
        item for each in real.state.values() for item in each.values() if torch.is_tensor(item)
    ]
    assert frame["optimizer_bytes"].sum() == held_bytes(*state)
    # RAdam rectifies its update only from the sixth step on.
    expected = real_train_peak(model, x, OPTIMIZERS[name], steps=7 if name == "RAdam" else 2)
    assert frame["train_peak_bytes"].sum() == pytest.approx(expected, rel=0.03)


@quick_first(6, "name", ORDINARY)
def test_on_cuda_every_optimizer_peaks_as_its_foreach_form_really_does(name, without_onednn):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))
    x, real = torch.rand(4, 128), OPTIMIZERS[name]
    frame = nbsize.frame(model, x, optimizer=name, device="cuda")
    # Muon has no such form, and Adafactor takes it only when asked to.
    if name not in ("Adafactor", "Muon"):
        real = functools.partial(real, foreach=True)
    expected = real_train_peak(model, x, real)
    assert frame["train_peak_bytes"].sum() == pytest.approx(expected, rel=0.01)


def test_lbfgs_has_a_full_history():
    frame = nbsize.frame(mlp(), optimizer=lambda params: optim.LBFGS(params, history_size=7))
    # Two vectors per remembered step, the direction and the last gradient; then a few scalars.
    assert 0 <= frame["optimizer_bytes"].sum() - (2 * 7 + 2) * PARAMS * 4 <= 64


def test_sparse_adam_takes_the_embedding_and_adamw_the_rest():
    model = nn.Sequential(nn.Embedding(100, 4, sparse=True), nn.Linear(4, 2))
    frame = nbsize.frame(model, torch.tensor([1, 5, 9]), optimizer="sparseadam")
    assert cell(frame, "0", "optimizer_bytes") == 2 * 100 * 4 * 4
    assert cell(frame, "0", "grad_bytes") == 3 * (8 + 4 * 4)
    assert "AdamW steps the other" in notes_of(frame)["assumptions"]


@pytest.mark.parametrize("cls", [optim.Adagrad, optim.RMSprop])
def test_an_optimizer_instance_is_honoured_and_left_alone(cls):
    model, x = mlp(), torch.rand(3, 8)
    optimizer = cls(model[2].parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    model(x).sum().backward()
    optimizer.step()
    before = copy.deepcopy(scheduler.state_dict())
    with untouched(model, optimizer):
        frame = nbsize.frame(model, x, optimizer=optimizer)
    assert frame["optimizer_bytes"].sum() == cell(frame, "2", "optimizer_bytes") == 136 + 2 * 4
    assert scheduler.state_dict() == before


def blocks():
    block = lambda: nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))  # noqa: E731
    return nn.Sequential(block(), block(), block())


@pytest.mark.parametrize(
    ("checkpointing", "saved_elements"),
    [
        (False, 3 * (8 + 32 + 32)),
        (True, 3 * 8),
        (["0", "1"], 2 * 8 + (8 + 32 + 32)),
        ("[01]", 2 * 8 + (8 + 32 + 32)),
        (nn.GELU, 3 * (8 + 32 + 32)),
    ],
)
def test_checkpointing_keeps_only_the_inputs_of_blocks(checkpointing, saved_elements):
    frame = nbsize.frame(
        blocks(), torch.rand(5, 8), checkpointing=checkpointing, mode="train", loss="sum"
    )
    assert frame["saved_bytes"].sum() == 5 * saved_elements * 4
    assert cell(frame, "0.0", "calls") == 1


def test_our_checkpointing_equals_hugging_faces_own():
    pytest.importorskip("transformers")
    model = architectures.llama()
    ours = nbsize.frame(model, input_size=(2, 64), checkpointing=True)
    own = nbsize.frame(architectures.with_own_checkpointing(model), input_size=(2, 64))
    assert ours["train_peak_bytes"].sum() == pytest.approx(own["train_peak_bytes"].sum(), rel=1e-3)
    assert model.config.use_cache


def test_with_accumulation_gradients_are_alive_through_forward():
    forward = "phase == 'forward'"
    assert set(nbsize.timeline(mlp()).query(forward)["grad_bytes"]) == {0}
    accumulating = nbsize.timeline(mlp(), accumulation_steps=4)
    assert set(accumulating.query(forward)["grad_bytes"]) == {PARAMS * 4}


def test_lora_trains_only_its_adapters():
    pytest.importorskip("peft")
    frame = nbsize.frame(architectures.with_lora(architectures.llama()), input_size=(1, 16))
    adapters = 4 * 8 * (2 * (256 + 256) + 2 * (256 + 64))
    assert (frame["trainable_params"].sum(), frame["grad_bytes"].sum()) == (adapters, adapters * 4)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (mlp().requires_grad_(False), "requires grad"),
        (Net(lambda m, x: m.fc(x).argmax(), fc=nn.Linear(8, 2)), "requires grad"),
        (Net(lambda m, x: m.fc(x).exp().add_(1), fc=nn.Linear(8, 2)), "inplace operation"),
        (nn.Sequential(nn.Linear(8, 2), nn.BatchNorm1d(2)), "more than 1 value per channel"),
    ],
    ids=["frozen", "not differentiable", "backward fails", "forward fails in train mode"],
)
def test_where_training_is_impossible_its_columns_are_unknown(model, reason):
    frame = nbsize.frame(model, torch.rand(1, 8))
    assert frame.filter(regex="^(train_|saved|grad|optimizer)").isna().all(axis=None)
    assert frame["inference_peak_bytes"].notna().all()
    assert reason in notes_of(frame)["reason_training"]


def test_checkpointing_reaches_blocks_that_are_called_through_forward():
    model = Net(lambda m, x: m.blocks[1].forward(m.blocks[0].forward(x)), blocks=blocks())
    frame = nbsize.frame(model, torch.rand(5, 8), checkpointing=True, loss="sum")
    assert frame["saved_bytes"].sum() == 2 * 5 * 8 * 4


def test_an_inputs_gradient_is_not_taken_from_the_weights():
    peak = nbsize.frame(
        nn.Linear(256, 4), torch.rand(512, 256, requires_grad=True), loss="sum"
    ).size_report.peak()
    assert peak.loc["train", ["weight_bytes", "input_bytes"]].tolist() == [257 * 16, 512 * 1024]


def test_a_cache_given_as_input():
    pytest.importorskip("transformers")
    model, ids = architectures.llama().eval(), torch.ones(1, 64, dtype=torch.long)
    with torch.no_grad():
        kwargs = {"past_key_values": model(ids).past_key_values}
    frame = nbsize.frame(model, ids[:, :1], kwargs=kwargs, accumulation_steps=2)
    assert frame["kv_cache_bytes"].sum() == 4 * 2 * 2 * 65 * 32 * 4
    assert set(frame.size_report.peak()["weight_bytes"]) == {frame["weight_bytes"].sum()}
    assert kwargs["past_key_values"].get_seq_length() == 64
