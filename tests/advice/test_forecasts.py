"""Forecasts stand in for traces while ``advise`` searches, and must lead it to the same rows."""

import pytest
import torch
from torch import nn

import nbsize
from nbsize.advice import search
from nbsize.advice.budget import Budget
from nbsize.advice.change import options_of
from nbsize.advice.forecast import Forecaster
from nbsize.advice.job import Job
from nbsize.advice.multi_gpu import multi_gpu_changes
from nbsize.advice.single_device import single_device_changes
from nbsize.advice.usage import UsageCache
from nbsize.options.declared import parse_for_one_pass
from nbsize.run.session import Session
from tests.advice.test_advise import MIB, blocks, changes
from tests.parallel.models import llama
from tests.slow_cases import quick_first


def language_model(layers=4):
    with torch.device("meta"):
        return llama(vocab_size=16000, hidden_size=768, num_hidden_layers=layers)


class Trial:
    """Traces or forecasts a combination, which is written as a level for each kind of change."""

    def __init__(self, model, **given):
        options, session = parse_for_one_pass(given), Session(model)
        job = Job(session.source, session.size(options))
        self.offered = [*single_device_changes(job), *multi_gpu_changes(job)]
        self.changes = {change.kind: change for change in self.offered}
        self.cache = UsageCache(session, given, Budget(None, None, options), job, lambda _: None)
        self.forecaster = Forecaster(job, self.cache.baseline)

    def combination(self, levels):
        return {self.changes[kind]: level for kind, level in levels.items()}

    def trace(self, **levels):
        combination = self.combination(levels)
        self.forecaster.learn(combination, usage := self.cache(options_of(combination)))
        return usage

    def forecast(self, **levels):
        return self.forecaster(self.combination(levels))


def test_each_checkpointed_block_is_forecast_to_save_its_inner_activations():
    job = Trial(blocks(), input_size=(64, 128, 256), device="H100")
    whole = job.trace().allocated
    # Two results of 64 x 128 x 1,024 floats. Level 8 is one block, and level 6 is three.
    assert whole - job.forecast(checkpointing=8).allocated == 64 * MIB
    assert whole - job.forecast(checkpointing=6).allocated == 3 * 64 * MIB


@quick_first(
    1,
    "levels",
    [{"batch": 2}, {"checkpointing": 3}, {"loss": 1}, {"batch": 2, "checkpointing": 1, "loss": 1}],
    ids=str,
)
def test_a_forecast_is_near_the_trace(levels):
    job = Trial(language_model(), input_size=(8, 1024), device="H100")
    job.trace()
    forecast = job.forecast(**levels)
    assert forecast.allocated == pytest.approx(job.trace(**levels).allocated, rel=0.02)


@quick_first(1, ("precision", "saved"), [("32-true", 12 - 2 * 4), ("bf16-true", 12 - 2 * 2)])
def test_a_loss_in_chunks_is_forecast_to_keep_two_gradients_of_the_logits(precision, saved):
    job = Trial(language_model(), input_size=(8, 1024), device="H100", precision=precision)
    # Whole, it holds the log-probabilities and two gradients: 12 bytes for each logit.
    difference = job.trace().allocated - job.forecast(loss=1).allocated
    assert difference == pytest.approx(saved * 8 * 1024 * 16000, rel=0.01)


def test_a_loss_that_is_as_traced_adds_no_doubt_to_a_forecast():
    job = Trial(language_model(), input_size=(8, 1024), device="H100")
    job.trace()
    # The peak is in the loss. Each of the four blocks then keeps 8 x 1,024 x 768 floats. The two
    # cuBLAS workspaces, of 32 MiB each, are not in the trace either.
    assert job.forecast(checkpointing=1).extrapolated_bytes == (4 * 24 + 2 * 32) * MIB


def test_a_fused_optimizer_is_forecast_to_save_a_copy_of_the_weights():
    job = Trial(blocks(2, 2048), input_size=(1, 2048), device="H100")
    job.changes["optimizer"] = job.offered[1]
    whole, fused = job.trace(), job.forecast(optimizer=1)
    # Foreach holds the root of the second moments: 256 MiB, as much as the weights.
    assert whole.fixed_bytes - fused.fixed_bytes == pytest.approx(256 * MIB, rel=0.01)
    assert fused.allocated == pytest.approx(job.trace(optimizer=1).allocated, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "width"), [("eager", 256), ("sdpa", 256), ("sdpa", 4096)])
def test_a_shorter_sequence_is_forecast_with_attention_that_grows_with_its_square(attention, width):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = llama(
            num_hidden_layers=2, hidden_size=width, **heads, attn_implementation=attention
        )
    job = Trial(model, input_size=(32, 4096), device="H100")
    job.trace()
    forecast = job.forecast(length=4)
    assert forecast.allocated == pytest.approx(job.trace(length=4).allocated, rel=0.03)


@quick_first(1, "kind", ["lora", "optimizer", "gpus"])
def test_a_bound_is_below_the_trace_and_not_far(kind):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    job = Trial(blocks(), input_size=(8, 1024, 256), device="H100")
    levels = {kind: job.changes[kind].levels}
    least, traced = job.forecaster.least_bytes(job.combination(levels)), job.trace(**levels)
    assert 0.6 * traced.allocated < least < traced.allocated


def test_lora_has_no_bound_on_the_activations_before_its_first_adapter():
    pytest.importorskip("peft")
    with torch.device("meta"):
        stem = [nn.Sequential(nn.Conv1d(256, 256, 1), nn.Tanh()) for _ in range(8)]
    job = Trial(nn.Sequential(*stem, *blocks(1)), input_size=(64, 256, 256), device="H100")
    # Each Tanh keeps 16 MiB, but only while the convolutions are trained. The input is 16 MiB.
    assert job.forecaster.least_bytes(job.combination({"lora": 1})) < 32 * MIB


def test_more_shards_are_forecast_from_fewer():
    job = Trial(blocks(8, 2048), input_size=(1, 2048), device="H100")
    on_two = job.changes["gpus"].levels
    job.trace()
    assert job.forecast(gpus=on_two) is None
    job.trace(gpus=on_two)
    forecast = job.forecast(gpus=on_two - 2)
    # An eighth of 1 GiB of weights, as much of gradients, and twice that of Adam's state.
    assert forecast.state_bytes == pytest.approx(512 * MIB, rel=0.01)
    assert forecast.allocated == pytest.approx(job.trace(gpus=on_two - 2).allocated, rel=0.05)


def test_a_trace_says_nothing_of_a_pass_that_holds_more():
    job = Trial(blocks(), input_size=(4, 256), device="H100")
    job.trace(checkpointing=1)
    assert job.forecast(checkpointing=2) is None


@pytest.fixture
def traces(monkeypatch):
    seen, size = [], Session.size

    def counted(session, options):
        seen.append(options)
        return size(session, options)

    monkeypatch.setattr(Session, "size", counted)
    return seen


@pytest.mark.slow
def test_forecasts_give_the_rows_of_a_search_by_traces_alone_from_half_as_many(traces, monkeypatch):
    given = {"input_size": (6, 2048, 2048), "device": "H100", "memory": 2650 * MIB}
    steered, count = nbsize.advise(blocks(4, 2048), **given), len(traces)
    monkeypatch.setattr(search, "_MOST_WRONG_FORECASTS", 0)
    assert changes(nbsize.advise(blocks(4, 2048), **given)) == changes(steered)
    assert 2 * count <= len(traces) - count


@pytest.mark.slow
def test_changes_that_a_bound_rules_out_are_not_traced(traces):
    # Each block keeps 9 GiB, so half the batch takes 18 GiB and a quarter of it 9.
    given = {"input_size": (16, 2**16, 256), "device": "H100", "compile": False}
    advice = nbsize.advise(blocks(4), memory="15GiB", **given)
    assert [str(options.parallel) for options in traces if options.parallel] == ["fsdp=4"]
    assert changes(advice)[-1]["parallel"] == "fsdp=4"
    assert not any(options.lora or "8bit" in str(options.optimizer) for options in traces)


@pytest.mark.slow
def test_forecasts_start_from_one_text_where_two_would_not_fit(traces):
    nbsize.advise(language_model(2), input_size=(4, 8192), device="H100", memory="2.5GiB")
    in_bfloat16 = [options for options in traces if options.weight_dtype]
    assert (in_bfloat16[0].batch_size, in_bfloat16[0].accumulation_steps) == (1, 1)


@quick_first(1, ("memory", "is_traced"), [("1.7GiB", False), ("2.5GiB", True)])
def test_a_change_whose_weights_cannot_fit_is_not_traced(traces, memory, is_traced):
    pytest.importorskip("bitsandbytes")
    # In bfloat16, the weights, the gradients and 8-bit state are 0.5 GiB each, and the context 0.8.
    nbsize.advise(blocks(2, 4096), input_size=(1, 4096), device="H100", memory=memory)
    optimizers = {options.facts(trained=True)["optimizer"] for options in traces}
    assert any("8bit" in str(name) for name in optimizers) == is_traced
