"""``step=``, against the same step in a plain loop."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch import nn, optim

import nbsize
from tests.own_loop.loops import BATCH, LOOPS, WIDTH, batch, mlp, squares
from tests.plain_loop import loop_peak
from tests.slow_cases import quick_first
from tests.support import cell, notes_of, untouched

LAYER = (WIDTH + 1) * WIDTH * 4


@pytest.fixture(autouse=True)
def same_kernels_on_every_processor():
    with torch.backends.mkldnn.flags(enabled=False):
        yield


def sized(name, **options):
    model, inputs, step = LOOPS[name]()
    return nbsize.frame(model, *inputs, step=step, **options)


def real_peak(build, steps=3):
    def prepare():
        model, inputs, step = build()
        return functools.partial(step, model, *inputs)

    return loop_peak(prepare, steps)


@quick_first(2, "name", LOOPS)
def test_the_peak_is_that_of_a_plain_loop(name):
    model, inputs, step = LOOPS[name]()
    with untouched(model, inputs):
        frame = nbsize.frame(model, *inputs, step=step)
    real = real_peak(LOOPS[name], 9 if "counter" in name else 3)
    assert frame["train_peak_bytes"].sum(skipna=False) == pytest.approx(real, rel=0.02)
    assert frame["growth_bytes"].sum(skipna=False) == 0
    assert (frame.size_report.peak().loc["train"] >= 0).all()


@quick_first(2, "name", LOOPS)
def test_under_cudas_rules_the_allocator_holds_the_peak(name):
    peak = sized(name, device="cuda").size_report.peak().loc["train"]
    assert peak["peak_bytes"] + peak["workspace_bytes"] <= peak["reserved_bytes"]
    assert peak["optimizer_bytes"] >= 4 * LAYER


@quick_first(1, "name", ["gan_with_a_gradient_penalty", "a_trainer_object"])
def test_measuring_a_step(name):
    model, inputs, step = LOOPS[name]()
    with untouched(model):
        measured = nbsize.measure(model, *inputs, step=step).loc["train", "measured_bytes"]
    assert measured == pytest.approx(real_peak(LOOPS[name]), rel=0.02)


@pytest.mark.parametrize(
    "name",
    [
        "accumulation_with_a_scaler",
        "accumulation_by_a_counter",
        "zero_grad first",
        "zero_grad before backward",
        "gradients kept as zeros",
        "optimizers_in_gradient_hooks",
    ],
)
def test_gradients_and_state_count_once_and_on_their_layer(name):
    frame = sized(name)
    assert cell(frame, "2", "grad_bytes") == LAYER
    assert cell(frame, "2", "optimizer_bytes") == 2 * LAYER + 2 * 4


def test_a_dict_of_models():
    frame = sized("gan_with_a_gradient_penalty")
    assert frame.query("depth == 1")["layer"].tolist() == [
        "(input)",
        "generator",
        "critic",
        "(loss)",
    ]
    assert (
        cell(frame, "critic.0", "grad_bytes") == cell(frame, "generator.0", "grad_bytes") == LAYER
    )
    assert (cell(frame, "critic", "calls"), notes_of(frame)["optimizer"]) == (4, "Adam")
    alone = nbsize.frame({"a": nn.Linear(2, 2), "b": nn.Linear(2, 3)})
    assert alone["params"].sum() == 6 + 9
    assert "Pass step=" in notes_of(alone)["reason_forward"]


def test_other_modules_get_rows_under_their_names():
    tree = sized("distillation_with_an_average").size_report.tree()
    assert tree.loc["teacher", ["weight_bytes", "grad_bytes"]].tolist() == [7 * LAYER, 0]
    assert tree.loc["ema", "weight_bytes"] == 4 * LAYER + 8
    assert cell(sized("a_trainer_object"), "head", "grad_bytes") == (WIDTH + 1) * 2048 * 4


def test_master_weights_are_the_optimizers():
    assert sized("master_weights_in_attributes")["optimizer_bytes"].sum() == 2 * 4 * LAYER


def test_phases():
    model, inputs, step = LOOPS["gan_with_a_gradient_penalty"]()
    phases = (
        nbsize.timeline(model, *inputs, step=step).drop_duplicates("op").set_index("op")["phase"]
    )
    assert phases[
        ["randn_like", "addmm", "linalg_vector_norm", "tanh_backward", "sqrt"]
    ].tolist() == [*("forward", "forward", "loss", "backward", "optimizer")]


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": "sgd", "accumulation_steps": 2}, {"precision": "bf16-mixed"}],
    ids=str,
)
def test_a_step_that_returns_a_loss_is_finished(options):
    model, x = mlp(), batch()
    frame = nbsize.frame(model, x, step=lambda model, x: squares(model(x)), **options)

    def build():
        model = mlp()
        optimizer = (optim.SGD if "optimizer" in options else optim.AdamW)(model.parameters())

        def step(model, x):
            for _ in range(options.get("accumulation_steps", 1)):
                with torch.autocast("cpu", enabled="precision" in options):
                    loss = squares(model(x))
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, [batch()], step

    assert frame["train_peak_bytes"].sum() == pytest.approx(real_peak(build), rel=0.02)


@quick_first(1, "mode", ["eval", "both"])
def test_inference_under_inference_mode(mode):
    @torch.inference_mode()
    def predict(model, x):
        with torch.autocast("cpu"):
            return model(x).topk(5)

    frame = nbsize.frame(mlp(), batch(), step=predict, mode=mode)
    real = real_peak(lambda: (mlp(), [batch()], predict))
    assert frame["inference_peak_bytes"].sum() == pytest.approx(real, rel=0.02)
    assert frame["train_peak_bytes"].isna().all()


@pytest.mark.parametrize(
    ("options", "because"),
    [
        ({"loss": "mse"}, "computes its own loss"),
        ({"target": torch.ones(2)}, "computes its own loss"),
        ({"optimizer": "adamw"}, "calls backward itself"),
        ({"accumulation_steps": 2}, "calls backward itself"),
        ({"precision": "bf16-mixed"}, "Put torch.autocast in the step"),
    ],
)
def test_options_that_the_step_decides(options, because):
    with pytest.raises(ValueError, match=f"{next(iter(options))} does not apply.*{because}"):
        sized("zero_grad last", **options)


def test_options_that_apply_from_outside():
    frame = sized("zero_grad last", precision="bf16-true", batch_size=8)
    assert cell(frame, "2", "optimizer_bytes") == LAYER + 2 * 4
    assert cell(frame, "2", "activation_bytes") == 8 * WIDTH * 2


def test_the_largest_batch_of_a_step_really_fits():
    def build(size):
        model, _, step = LOOPS["distillation_with_an_average"]()
        return model, [torch.rand(size, WIDTH)], step

    model, inputs, step = build(2)
    largest = nbsize.max_batch_size(model, *inputs, step=step, memory="32MiB")
    assert 0.97 < real_peak(lambda: build(largest)) / (32 * 2**20) <= 1


def test_a_step_with_no_input_or_a_guessed_one():
    own_data = nbsize.frame(mlp(), step=lambda model: squares(model(torch.rand(BATCH, WIDTH))))
    assert cell(own_data, "0", "output_shape") == f"({BATCH}, {WIDTH})"
    guessed = nbsize.frame(mlp(), step=lambda model, x: squares(model(x)), batch_size=3)
    assert cell(guessed, "0", "output_shape") == f"(3, {WIDTH})"


def test_a_step_that_fails():
    with pytest.raises(nbsize.TraceError, match="The step failed: KeyError: 'x'"):
        nbsize.frame(mlp(), {}, step=lambda model, batch: model(batch["x"]))
    with pytest.raises(nbsize.TraceError, match=r"Layer 0 \(Linear\) failed on float32 \(2, 3\)"):
        nbsize.frame(mlp(), torch.rand(2, 3), step=lambda model, x: model(x))


def test_an_optimizer_that_never_steps_gives_no_figure():
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters())

    def step(model, x):
        model(x).sum().backward()
        optimizer.zero_grad()

    frame = nbsize.frame(model, torch.rand(1, 2), step=step)
    assert frame["train_peak_bytes"].isna().all()
    assert "Adam, did not step" in notes_of(frame)["reason_training"]


def test_a_step_written_for_a_gpu():
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    with (
        pytest.warns(UserWarning, match="CUDA") if not torch.cuda.is_available() else nullcontext()
    ):
        scaler = torch.amp.GradScaler("cuda")

    def step(model, x):
        with torch.autocast("cuda"):
            loss = squares(model(x.to("cuda") + torch.randn(WIDTH, device="cuda")))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    frame = nbsize.frame(model, batch(), step=step, device="cuda")
    assert cell(frame, "2", "output_bytes") == BATCH * WIDTH * 2
    assert cell(frame, "2", "optimizer_bytes") == 2 * LAYER + 2 * 4


def test_a_step_that_updates_the_weights_by_hand():
    def step(model, x):
        gradients = torch.autograd.grad(squares(model(x)), list(model.parameters()))
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), gradients)

    frame = nbsize.frame(mlp(), batch(), step=step)
    real = real_peak(lambda: (mlp(), [batch()], step))
    assert frame["train_peak_bytes"].sum(skipna=False) == pytest.approx(real, rel=0.02)


def test_what_an_inference_step_does_with_the_output_counts():
    model, x = nn.Linear(8, 8), torch.rand(2, 8)
    frame = nbsize.frame(model, x, step=lambda m, x: m(x).repeat(1000, 1), mode="eval")
    assert frame["inference_peak_bytes"].sum() == 4 * (72 + 16 + 16 + 16_000)


def test_a_sparse_optimizers_temporaries_are_no_leak():
    table = nn.Embedding(1000, 64, sparse=True)
    ids = torch.ones(4, 4, dtype=torch.long)
    frame = nbsize.frame(table, ids, step=lambda model, x: model(x).sum(), optimizer="sparseadam")
    assert frame["growth_bytes"].sum(skipna=False) == 0
