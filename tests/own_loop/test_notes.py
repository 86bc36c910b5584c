"""Leaks, and whatever nbsize makes up: in the notes, or in a warning beside a bare number."""

import warnings

import pytest
import torch
from torch import nn, optim

import nbsize
from tests import architectures
from tests.awkward_models import Net
from tests.own_loop.loops import WIDTH, batch, mlp, squares
from tests.plain_loop import loop_peak
from tests.slow_cases import quick_first
from tests.support import notes_of


def assumptions(model, *inputs, **options):
    return notes_of(nbsize.frame(model, *inputs, **options))["assumptions"]


def growth(frame):
    return frame.query("growth_bytes > 0").set_index("layer")["growth_bytes"].to_dict()


class Centre(nn.Module):
    def __init__(self, detach):
        super().__init__()
        self.detach = detach
        self.register_buffer("spread", torch.ones(256))

    def forward(self, x):
        self.spread = 0.9 * self.spread + 0.1 * (x.detach() if self.detach else x).var(0)
        return x - x.mean(0)


def centred(detach=False):
    return nn.Sequential(nn.Linear(256, 256), Centre(detach), nn.Linear(256, 8))


def test_a_statistic_without_detach_is_a_leak_of_the_layer_that_holds_it():
    frame = nbsize.frame(centred(), torch.rand(2048, 256))
    assert growth(frame) == {"1": pytest.approx(2048 * 256 * 4, rel=0.01)}
    assert frame.size_report.notes()[0].startswith("Memory grows by 2.00 MiB with each step, at 1.")
    assert growth(nbsize.frame(centred(detach=True), torch.rand(2048, 256))) == {}


@pytest.mark.parametrize(
    ("keep", "expected"),
    [(lambda loss, output: loss.item(), 0), (lambda loss, output: loss, 4),
     (lambda loss, output: output.detach(), 512 * WIDTH * 4)],
)  # fmt: skip
def test_what_a_step_appends_to_a_list(keep, expected):
    model, history = mlp(), []
    optimizer = optim.SGD(model.parameters())

    def step(model, x):
        loss = squares(output := model(x))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(keep(loss, output))

    assert nbsize.frame(model, batch(), step=step)["growth_bytes"].sum() == expected
    assert history == []


def test_what_survives_into_the_next_step_counts_in_the_peak():
    def run(m, x):
        m.last = m.fc(x)
        return m.last.mean()

    def prepare():
        model, x = Net(run, fc=nn.Linear(8, 4096).requires_grad_(False)), torch.rand(256, 8)
        return lambda: model(x)

    frame = nbsize.frame(Net(run, fc=nn.Linear(8, 4096)), torch.rand(256, 8), mode="eval")
    assert frame["inference_peak_bytes"].sum() == pytest.approx(loop_peak(prepare), rel=0.001)
    assert growth(frame) == {}


@pytest.mark.slow
def test_a_leak_never_simply_fits():
    with pytest.warns(nbsize.AssumptionWarning, match="Memory grows by"):
        assert nbsize.max_batch_size(centred(), torch.rand(2, 256), memory="64MiB") == 0
    rows = nbsize.sweep(centred(), input_size=(2, 256), batch_size=[1024])
    assert rows["growth_bytes"][0] == pytest.approx(2**20, rel=0.01)
    chart = nbsize.frame(centred(), torch.rand(1024, 256)).size_report.chart("peak", budget="1GiB")
    assert "each step leaves 1.00 MiB behind" in " ".join(chart.title.subtitle)


def test_no_warning_where_nothing_could_move_the_answer():
    with warnings.catch_warnings(action="error"):
        assert nbsize.max_batch_size(mlp(2), memory="24GiB", device="cuda") > 10**6
        assert nbsize.max_batch_size(mlp(2), memory="100MiB") > 10**4


def test_a_budget_that_looks_like_a_cards():
    assert 'pass device="cuda"' in assumptions(mlp())
    assert "CPU's kernels" not in assumptions(mlp(), device="cpu")
    with pytest.warns(nbsize.AssumptionWarning, match="CPU's kernels"):
        nbsize.max_batch_size(mlp(2), memory="24GiB")


def test_a_guessed_length():
    with pytest.warns(nbsize.AssumptionWarning, match=r"Assumed input int64 \(\d+, 128\)"):
        nbsize.max_batch_size(nn.Embedding(9, 64), memory="10MiB", mode="eval")


def test_the_blocks_that_checkpointing_chose():
    note = assumptions(nn.Sequential(mlp(), mlp(), mlp()), checkpointing=True)
    assert "checkpointing=True recomputes 3 Sequential: 0 to 2." in note


def test_checkpointing_takes_a_models_own_switch():
    class Switched(nn.Module):
        is_on = False

        def __init__(self):
            super().__init__()
            self.whole = nn.Sequential(mlp(), mlp())

        def enable_gradient_checkpointing(self):
            self.is_on = True

        def forward(self, x):
            recomputed = torch.utils.checkpoint.checkpoint
            return recomputed(self.whole, x, use_reentrant=False) if self.is_on else self.whole(x)

    model = Switched()
    frame = nbsize.frame(model, batch(), checkpointing=True, loss="sum")
    assert frame["saved_bytes"].sum() == 512 * WIDTH * 4
    assert "recomputes 1 Sequential: whole." in notes_of(frame)["assumptions"]
    assert not model.is_on


def test_a_tower_that_the_input_never_reached():
    model = Net(lambda m, x: m.text(x), text=mlp(), vision=mlp())
    assert "never reaches vision, with 50% of the parameters" in assumptions(model, batch())
    assert "never reaches" not in assumptions(nn.Transformer(16, 2, 1, 1, 16), device="cuda")
    assert "never reaches" not in assumptions(nn.LSTM(4, 4, 2), device="cuda")


@quick_first(
    1,
    ("name", "config"),
    [
        ("LlamaForCausalLM", architectures.DECODER),
        ("T5ForConditionalGeneration", {"num_layers": 1}),
        ("BertForPreTraining", {"num_hidden_layers": 1}),
    ],
)
def test_ids_give_the_same_peak_as_their_size(name, config):
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model = architectures.transformer(name, **config)
    ids = torch.full((4, 128), 5)
    frames = [
        nbsize.frame(model, input_size=(4, 128), kwargs={"attention_mask": None}),
        nbsize.frame(model, ids),
        nbsize.frame(model, kwargs={"input_ids": ids[:1]}, batch_size=4),
    ]
    assert len({frame["train_peak_bytes"].sum(skipna=False) for frame in frames}) == 1
    assert all("made up labels" in notes_of(item)["assumptions"] for item in frames)


def test_a_pretraining_head_trains_as_with_given_labels():
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model = architectures.transformer("BertForPreTraining", num_hidden_layers=1)
    ids = torch.ones(8, 512).long()
    labels = {"labels": ids.clone(), "next_sentence_label": torch.ones(8).long()}
    given = nbsize.frame(model, ids, kwargs=labels)
    assumed = nbsize.frame(model, input_size=(8, 512), kwargs={"attention_mask": None})
    assert assumed["train_peak_bytes"].sum() == given["train_peak_bytes"].sum()


def test_the_blocks_of_a_hugging_face_models_own_switch():
    pytest.importorskip("transformers")
    note = assumptions(architectures.llama(), input_size=(1, 8), checkpointing=True)
    assert "recomputes 4 LlamaDecoderLayer: model.layers.0 to model.layers.3." in note
