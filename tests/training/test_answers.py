"""``peak``, ``timeline``, ``max_batch_size`` and ``sweep``."""

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nbsize
from nbsize.analysis.batch_search import largest_fitting
from nbsize.output import progress
from nbsize.records.units import parse_bytes
from tests import architectures
from tests.awkward_models import Net
from tests.plain_loop import real_inference_peak, real_train_peak
from tests.slow_cases import quick_first
from tests.training.fake_loop import fake_train_peak

WEIGHTS = (100 * 1000 + 1000 * 10) * 4


def wide():
    return nn.Sequential(nn.Linear(100, 1000, False), nn.Tanh(), nn.Linear(1000, 10, False))


def test_the_peaks_are_split_by_what_is_alive():
    peak = nbsize.frame(
        wide(), input_size=(500, 100), optimizer="sgd", loss="sum"
    ).size_report.peak()
    hidden, inputs = 500 * 1000 * 4, 500 * 100 * 4
    # Inference peaks in the Tanh, with its input and output alive.
    assert peak.loc["inference"].tolist()[:7] == [
        *(WEIGHTS, inputs, 2 * hidden, 0, 0, 0),
        WEIGHTS + inputs + 2 * hidden,
    ]
    # Training peaks in the Tanh's backward, with its output, the model's, the loss, the last
    # weight's gradient, and the gradients of the Tanh's output and input and of the loss.
    assert peak.loc["train"].tolist()[:6] == [
        *(WEIGHTS, inputs, hidden + 500 * 10 * 4 + 4),
        *(1000 * 10 * 4, 0, 2 * hidden + 4),
    ]


def test_the_peak_survives_csv(tmp_path):
    frame = nbsize.frame(wide(), device="cuda")
    frame.to_csv(tmp_path / "frame.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "frame.csv").size_report.peak(), frame.size_report.peak()
    )


def test_the_timeline_gives_the_peak_an_address():
    timeline = nbsize.timeline(wide(), input_size=(500, 100), optimizer="sgd", loss="sum")
    highest = timeline.loc[timeline["live_bytes"].idxmax()]
    assert highest[["phase", "layer", "op"]].tolist() == ["backward", "1", "tanh_backward"]
    assert timeline["phase"].unique().tolist() == ["start", "forward", "loss", "backward", "end"]
    assert timeline["live_bytes"].iloc[[0, -1]].tolist() == [WEIGHTS + 500 * 100 * 4] * 2


def test_the_timeline_of_inference():
    timeline = nbsize.timeline(wide(), input_size=(1, 100), mode="eval")
    assert timeline["op"].tolist() == ["start", "mm", "tanh", "mm", "end"]
    assert timeline["activation_bytes"].tolist()[:4] == [0, 4000, 8000, 4040]


def test_a_timeline_of_a_model_that_cannot_train():
    with pytest.raises(nbsize.TraceError, match='pass mode="eval"'):
        nbsize.timeline(wide().requires_grad_(False))


def test_max_batch_size_by_hand():
    per_sample = (100 + 2 * 1000) * 4
    budget = WEIGHTS + 1234 * per_sample
    assert nbsize.max_batch_size(wide(), memory=budget, mode="eval") == 1234
    assert nbsize.max_batch_size(wide(), memory=budget - 1, mode="eval") == 1233
    assert nbsize.max_batch_size(wide(), memory=WEIGHTS) == 0


@quick_first(
    2,
    ("build", "shape"),
    [
        (wide, (100,)),
        (lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(32, 64, batch_first=True)), (20, 32)),
        (lambda: architectures.UNet((16, 32)), (3, 32, 32)),
        (lambda: nn.Sequential(nn.Linear(64, 4096), nn.BatchNorm1d(4096)), (64,)),
    ],
)
@pytest.mark.parametrize(
    ("mode", "real"), [("train", real_train_peak), ("eval", real_inference_peak)]
)
def test_a_real_step_at_max_batch_size_fills_the_budget(build, shape, mode, real):
    model, budget = build(), 32 * 2**20
    batch = nbsize.max_batch_size(
        model, torch.rand(2, *shape), memory="32MiB", mode=mode, loss="sum"
    )
    assert batch >= 20
    # In training, the margin also allows for the costlier of a convolution's kernels.
    is_uncertain = mode == "train" and isinstance(model, architectures.UNet)
    room = 0.9 * budget if is_uncertain else budget
    assert 0.93 * room < real(model, torch.rand(batch, *shape)) <= budget


def test_max_batch_size_when_memory_does_not_depend_on_it():
    model = Net(lambda m, x: m.fc(m.fc.bias), fc=nn.Linear(2, 2))
    with pytest.raises(ValueError, match="does not grow"):
        nbsize.max_batch_size(model, input_size=(1, 1), memory="1TiB")


def test_max_batch_size_of_a_model_that_fails_on_one_sample():
    model = Net(lambda m, x: m.fc(x).squeeze().softmax(1), fc=nn.Linear(10, 100, bias=False))
    budget = (10 * 100 + 50 * (10 + 100 + 100)) * 4
    assert nbsize.max_batch_size(model, torch.rand(4, 10), memory=budget, mode="eval") == 50


def test_max_batch_size_warns_when_it_would_vary_time():
    with pytest.warns(UserWarning, match="batch_dim=1"):
        nbsize.max_batch_size(nn.LSTM(4, 4), torch.rand(9, 2, 4), memory="100kB", device="cuda")


lines = st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 10**4)), min_size=1, max_size=3)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(lines, st.integers(1, 10**7))
def test_the_search_is_exact_in_a_handful_of_tries(parts, budget):
    tried = []

    def need(batch):
        tried.append(batch)
        return max(fixed + batch * each for fixed, each in parts)

    expected = max(0, min((budget - fixed) // each for fixed, each in parts))
    assert largest_fitting(need, budget) == expected
    assert len(tried) <= 10


def test_the_search_copes_with_an_allocators_steps():
    assert largest_fitting(lambda batch: -(-batch // 1000) * 1000, 123_456) == 123_000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("24GB", 24 * 10**9),
        ("24 gib", 24 * 2**30),
        ("1.5 GiB", 3 * 2**29),
        ("80G", 80 * 2**30),
        (" 512 mb ", 512 * 10**6),
        ("24e9", 24 * 10**9),
        ("100B", 100),
        (24e9, 24 * 10**9),
    ],
)
def test_memory_as_people_type_it(text, expected):
    assert parse_bytes(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("24", "no unit"),
        (24, "no unit"),
        ("1,500 MB", "ambiguous"),
        ("24Gb", "bits"),
        ("lots", "Cannot read"),
        ("-1GB", "Cannot read"),
        (float("inf"), "finite"),
    ],
)
def test_unclear_memory_gets_a_message(text, message):
    with pytest.raises(ValueError, match=message):
        nbsize.max_batch_size(wide(), memory=text)


def test_a_sweep_has_a_row_per_combination():
    sweep = nbsize.sweep(
        wide(), batch_size=[8, 16], precision=["32-true", "bf16-true"], mode="eval"
    )
    assert sweep[["batch_size", "precision", "activation_bytes"]].to_numpy().tolist() == [
        [8, "32-true", 8 * 2010 * 4],
        [8, "bf16-true", 8 * 2010 * 2],
        [16, "32-true", 16 * 2010 * 4],
        [16, "bf16-true", 16 * 2010 * 2],
    ]
    assert sweep["train_peak_bytes"].isna().all()


def test_a_sweep_over_input_sizes_keeps_the_rows_that_fail():
    sweep = nbsize.sweep(wide(), input_size=[(2, 100), (2, 99), (2, 3, 100)], optimizer="sgd")
    assert sweep["input_size"].tolist() == ["(2, 100)", "(2, 99)", "(2, 3, 100)"]
    assert sweep["activation_bytes"].tolist() == [2 * 2010 * 4, pd.NA, 6 * 2010 * 4]
    assert "float32 (2, 99)" in sweep["reason"][1]


def test_a_bad_value_stops_a_sweep_before_it_starts():
    model = Net(lambda m, x: pytest.fail("the forward ran"), fc=nn.Linear(2, 2))
    with pytest.raises(ValueError, match="Unknown precision"):
        nbsize.sweep(model, precision=["32-true", "half"])


@pytest.mark.parametrize(("patience", "is_shown"), [(0, True), (1000, False)])
def test_only_a_slow_sweep_shows_progress(patience, is_shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    nbsize.sweep(wide(), batch_size=range(1, 3))
    assert ("Sweeping" in capsys.readouterr().err) == is_shown


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_on_blocks_of_llama_3_8b_against_a_loop_on_fake_tensors(checkpointing):
    pytest.importorskip("peft")
    with torch.device("meta"):
        model = architectures.llama_3()
        # Fake tensors take over a second for each block.
        del model.model.layers[4:]
        model = architectures.with_lora(model, rank=16)
    model.config.use_cache = False
    ids = torch.ones(1, 2048, dtype=torch.long)
    # Left to itself, transformers would make a mask for fake tensors and none for real ones.
    mask = torch.ones(1, 1, 2048, 2048, dtype=torch.bool).tril()
    kwargs = {"input_ids": ids, "labels": ids.clone(), "attention_mask": mask}
    frame = nbsize.frame(
        model, kwargs=kwargs, checkpointing=checkpointing, mode="train", device="cpu"
    )
    blocks = (type(model.get_decoder().layers[0]),) if checkpointing else ()
    expected = fake_train_peak(model, kwargs, checkpointed=blocks)
    assert frame["train_peak_bytes"].sum() == pytest.approx(expected, rel=0.005)
