"""``nbsize.advise``: which rows it gives, and that each is what ``frame`` says and just enough."""

import json

import pytest
import torch
from torch import nn

import nbsize
from nbsize.advice.job import Job
from nbsize.options.declared import parse_for_one_pass
from nbsize.run.session import Session
from tests.parallel.models import llama, plan_of
from tests.support import untouched

MIB = 2**20
EFFECTS = ["none", "numerics", "training"]


def blocks(count=8, width=256, middle=nn.GELU):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), middle(), nn.Linear(4 * width, width))

    with torch.device("meta"):
        return nn.Sequential(*(block() for _ in range(count)))


def changes(advice):
    return [json.loads(text) for text in advice["options"]]


def required(model, given, options, name="train"):
    frame = nbsize.frame(model, **given | options)
    return frame.size_report.peak()["required_bytes"][name]


def check(model, advice, given, budget, name="train"):
    """What holds for all advice that has found changes that fit."""
    order = [
        ("parallel" in options, EFFECTS.index(effect))
        for options, effect in zip(changes(advice), advice["effect"], strict=True)
    ]
    assert order == sorted(order)
    assert (
        advice["required_bytes"] + advice["margin_bytes"] + advice["spare_bytes"] == budget
    ).all()
    assert (advice["spare_bytes"] >= 0).all()
    assert advice["options"].is_unique
    for options, figure, code in zip(
        changes(advice), advice["required_bytes"], advice["code"], strict=True
    ):
        assert required(model, given, options, name) == figure
        compile(code, "advice", "exec")


def test_activations_are_cut_by_accumulating_or_by_as_few_checkpoints_as_suffice():
    model, given = blocks(), {"input_size": (16, 128, 256), "device": "cpu", "mode": "train"}
    # Weights and Adam's state are 48 MiB, and each block keeps 18 MiB for backward.
    budget = 150 * MIB
    advice = nbsize.advise(model, memory=budget, **given)
    check(model, advice, given, budget)
    accumulating, recomputing = changes(advice)[:2]
    assert accumulating == {"batch_size": 8, "accumulation_steps": 2}
    names = recomputing["checkpointing"]
    assert names == [str(index) for index in range(len(names))]
    assert required(model, given, {"checkpointing": names[:-1]}) > budget
    assert advice["effect"].tolist()[:2] == ["none", "none"]
    # Backward stops recomputing once it has the second product's input: a sixth of a block's work.
    assert advice["extra_flops"].tolist()[:2] == pytest.approx([0, len(names) / 8 / 6], abs=0.01)
    assert {"precision": "bf16-true"} in changes(advice)


@pytest.mark.slow
def test_a_fused_optimizer_is_first_when_it_is_enough_and_nothing_adds_to_it():
    model, given = blocks(8, 2048), {"input_size": (1, 2048), "device": "H100", "mode": "train"}
    # 1 GiB of weights: five times that with foreach's temporaries, four without, and the context.
    budget = 5500 * MIB
    advice = nbsize.advise(model, memory=budget, **given)
    check(model, advice, given, budget)
    fused, *others, sharded = changes(advice)
    assert fused == {"optimizer": "adamw_fused"}
    assert sharded == {"parallel": "fsdp=2"}
    assert {"precision": "bf16-true"} in others
    assert not any(item.get("optimizer") == "adamw_fused" for item in others)


@pytest.mark.slow
def test_changes_are_combined_when_none_is_enough_alone():
    with torch.device("meta"):
        model = llama(vocab_size=32000, hidden_size=768, num_hidden_layers=4)
    given = {"input_size": (1, 2048), "device": "H100", "mode": "train"}
    given |= {"kernels": "torch", "compile": False}
    budget = 2180 * MIB
    advice = nbsize.advise(model, memory=budget, **given)
    check(model, advice, given, budget)
    best = changes(advice)[0]
    assert "loss_chunks" in best
    assert len(best) > 1
    for name in best.keys() - {"allocator"}:
        assert required(model, given, {k: v for k, v in best.items() if k != name}) > budget


def test_under_batch_norm_a_smaller_batch_changes_the_training():
    model = blocks(middle=lambda: nn.BatchNorm1d(1024))
    advice = nbsize.advise(model, input_size=(2048, 256), device="cpu", memory=150 * MIB)
    smaller = advice[advice["options"].str.contains("batch_size")]
    assert smaller["effect"].tolist() == ["training"]


@pytest.mark.slow
def test_a_card_without_bfloat16_is_offered_float16():
    advice = nbsize.advise(blocks(), input_size=(1, 65536, 256), device="T4", memory="3.5GiB")
    assert {"precision": "16-mixed"} in changes(advice)
    assert not advice["options"].str.contains("bf16").any()


@pytest.mark.slow
def test_a_step_is_offered_only_what_can_be_applied_from_outside():
    model = blocks(8, 2048)
    optimizer = torch.optim.RMSprop(model.parameters())

    def step(model, x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    given = {"input_size": (4, 2048), "device": "H100", "mode": "train", "step": step}
    budget = 4500 * MIB
    with untouched(model, optimizer):
        advice = nbsize.advise(model, memory=budget, **given)
    check(model, advice, given, budget)
    assert changes(advice)[0] == {"optimizer_kernel": "per_tensor"}
    assert not advice["options"].str.contains("accumulation|mixed|8bit").any()
    assert any("calls backward itself" in note for note in advice.size_report.notes())


@pytest.mark.slow
def test_generation_is_offered_what_suits_it():
    with torch.device("meta"):
        model = llama(hidden_size=1536, max_position_embeddings=8192)
    generate = {"max_new_tokens": 4096, "use_cache": True}
    given = {"input_size": (16, 64), "device": "H100", "generate": generate, "mode": "eval"}
    budget = 3200 * MIB
    advice = nbsize.advise(model, memory=budget, **given)
    check(model, advice, given, budget, "inference")
    offered = {name for options in changes(advice) for name in options}
    assert {"batch_size", "precision", "generate"} <= offered
    assert not offered & {"optimizer", "checkpointing", "lora", "accumulation_steps"}


@pytest.mark.slow
def test_example_tensors_can_be_cut_shorter():
    model, ids = llama(), torch.ones(1, 1024, dtype=torch.long)
    advice = nbsize.advise(model, ids, memory=45 * MIB)
    (length,) = (item["sequence_length"] for item in changes(advice) if "sequence_length" in item)
    cut = nbsize.frame(model, ids[:, :length]).size_report.peak()["required_bytes"]["train"]
    assert cut in advice["required_bytes"].tolist()


def test_a_model_that_fits_is_told_so():
    advice = nbsize.advise(blocks(), input_size=(1, 256), device="T4")
    assert advice[["change", "options", "code"]].to_numpy().tolist() == [
        ["No change is needed", "{}", ""]
    ]
    assert advice.size_report.notes()[0].startswith("Training fits")


def test_when_nothing_fits_the_nearest_miss_is_given():
    model, given = blocks(), {"input_size": (4, 256), "device": "cpu", "mode": "train"}
    advice = nbsize.advise(model, memory=MIB, **given)
    assert len(advice) == 1
    assert advice["change"][0].startswith("Nothing fits")
    # A processor with bfloat16 instructions has a margin for their buffers.
    needed = required(model, given, changes(advice)[0]) + advice["margin_bytes"][0]
    assert advice["spare_bytes"][0] == MIB - needed < 0
    # In bfloat16 the weights alone are 8 MiB, and training them whole takes four times that.
    assert advice["required_bytes"][0] < 34 * MIB


def test_there_is_no_advice_without_figures():
    history = []

    def leaking(model, x):
        history.append(loss := model(x).sum())
        history.append(model(x))
        return loss

    with pytest.raises(nbsize.TraceError, match="leak"):
        nbsize.advise(blocks(1), input_size=(1, 256), device="T4", step=leaking)
    with pytest.raises(nbsize.TraceError, match='mode="eval"'):
        nbsize.advise(blocks(1).requires_grad_(False), input_size=(1, 256), device="T4")
    with pytest.raises(TypeError, match="Pass a budget"):
        nbsize.advise(blocks(1), input_size=(1, 256))


def says(advice, words):
    return any(words in note for note in advice.size_report.notes())


@pytest.mark.slow
def test_cutting_a_sequence_that_is_taken_for_the_batch_changes_the_training():
    model = nn.TransformerEncoderLayer(64, 4, 128, device="meta")
    given = {"input_size": (512, 16, 64), "device": "H100", "mode": "train"}
    advice = nbsize.advise(model, memory=required(model, given, {"batch_size": 256}), **given)
    divided = advice[advice["options"].str.contains("batch_size")]
    assert set(divided["effect"]) == {"training"}
    assert says(advice, "pass batch_dim")


@pytest.mark.slow
def test_a_kernel_that_was_asked_for_is_replaced_and_a_larger_batch_is_told():
    model = blocks(8, 2048)
    given = {"input_size": (1, 2048), "device": "H100", "optimizer_kernel": "foreach"}
    advice = nbsize.advise(model, memory=5500 * MIB, **given)
    assert changes(advice)[0] == {"optimizer_kernel": "fused"}
    last = advice.iloc[-1]
    assert last["change"].endswith("1 on each, which raises the total batch from 1 to 2")
    assert last["effect"] == "training"
    assert says(advice, "A total batch of 1 does not divide")


@pytest.mark.slow
def test_fsdps_mixed_precision_in_place_of_autocast_changes_numerics():
    given = {"input_size": (16, 2048), "device": "H100", "precision": "bf16-mixed"}
    advice = nbsize.advise(blocks(8, 2048), memory=4500 * MIB, **given)
    assert set(advice[advice["options"].str.contains("fsdp")]["effect"]) == {"numerics"}


@pytest.mark.slow
def test_a_split_model_is_offered_a_wider_split():
    given = {"input_size": (1, 2048), "device": "H100", "mode": "train", "parallel": "tp=2"}
    given["tp_plan"] = plan_of({"*.0": "colwise", "*.2": "rowwise"})
    # A rank has 512 MiB of weights, and needs four times that. The context and NCCL take 1.7 GiB.
    advice = nbsize.advise(blocks(8, 2048), memory=3200 * MIB, **given)
    check(blocks(8, 2048), advice, given, 3200 * MIB)
    assert changes(advice)[-1]["parallel"] == "tp=4"


def test_a_loss_that_cannot_be_chunked_is_named():
    def loss(logits, labels):
        return nn.functional.cross_entropy(logits, labels)

    given = {"input_size": (512, 8), "loss": loss, "target": torch.zeros(512, dtype=torch.long)}
    advice = nbsize.advise(nn.Linear(8, 8192), memory=40 * MIB, **given)
    assert says(advice, "Computing it in chunks would save")


@pytest.mark.parametrize("search", [nbsize.advise, nbsize.max_batch_size])
def test_a_card_in_place_of_a_budget_is_the_device(search):
    model, given = blocks(1), {"input_size": (1, 2**16, 256)}
    assert str(search(model, memory="T4", **given)) == str(search(model, device="T4", **given))
    with pytest.raises(ValueError, match='Pass device="T4"'):
        search(model, memory="T4", device="H100", **given)


@pytest.mark.parametrize(("norm", "dims"), [(nn.LazyBatchNorm1d, 1), (nn.LazyBatchNorm3d, 3)])
def test_a_lazy_batch_norm_beside_an_instance_norm_is_still_a_batch_norm(norm, dims):
    model = nn.Sequential(getattr(nn, f"InstanceNorm{dims}d")(2, affine=True), norm())
    session = Session(model)
    sizing = session.size(parse_for_one_pass({"input_size": (4, 2, *[3] * dims)}))
    assert Job(session.source, sizing).normalizes_batches


def test_the_notes_name_the_jobs_own_batch_and_not_a_rows():
    advice = nbsize.advise(blocks(2), torch.zeros(8, 64, 256), batch_size=256, memory="150MiB")
    assert any(options.get("batch_size", 256) < 256 for options in changes(advice))
    [resizing] = [note for note in advice.size_report.notes() if "batch size, nbsize" in note]
    assert "to 256 in each input where it was 8" in resizing
