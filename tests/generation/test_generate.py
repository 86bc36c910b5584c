"""``generate=`` against real runs under the CPU's allocator, and by hand."""

import pytest
import torch
from torch import nn

import nbsize
from nbsize.steps.generation import ENDED_EARLY
from tests.generation import models, unusual
from tests.generation.models import transformers
from tests.plain_loop import allocator_peak, held_bytes
from tests.slow_cases import quick_first
from tests.support import cell, notes_of, untouched

KIB = 2**10
TOKENS = 48
FEW = {"max_new_tokens": 12}
KEEPING = {"return_dict_in_generate": True}


def prompt(batch=16, length=8):
    return torch.randint(3, 200, (batch, length))


def real_peak(model, inputs, **keywords):
    model.eval().generation_config.eos_token_id = None
    held = held_bytes(*model.parameters(), *model.buffers(), *inputs.values())
    return held + allocator_peak(lambda: model.generate(**inputs, **keywords))


def inference_peak(frame):
    return frame["inference_peak_bytes"].sum(skipna=False)


@quick_first(
    3,
    ("build", "length", "keywords"),
    [
        (models.llama, 8, {}),
        (models.llama, 8, {"max_new_tokens": 3}),
        (models.llama, 100, {"max_new_tokens": 8}),
        (models.llama, 100, {"max_new_tokens": 8, "prefill_chunk_size": 10}),
        (models.llama, 8, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}),
        (models.llama, 8, {"num_beams": 3}),
        (models.llama, 8, {"cache_implementation": "static"}),
        (models.llama, 8, KEEPING | {"output_scores": True, "output_logits": True}),
        (models.llama, 8, KEEPING | {"output_scores": True, "output_logits": True, "num_beams": 2}),
        (models.llama, 8, KEEPING | {"output_hidden_states": True}),
        (models.llama, 2, KEEPING | {"output_hidden_states": True, "use_cache": False} | FEW),
        (models.llama, 8, {"max_new_tokens": None, "max_length": 40}),
        (models.llama, 8, {"max_new_tokens": 12, "guidance_scale": 2.0}),
        (models.sliding, 4, {}),
        (models.gpt2, 8, {}),
        (models.t5, 8, {}),
        (models.t5, 8, {"num_beams": 2}),
        (models.mamba, 4, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_peak_of_a_real_run(build, length, keywords):
    model, inputs = build(), {"input_ids": prompt(length=length)}
    keywords = {"max_new_tokens": TOKENS} | keywords
    with untouched(model, inputs, vars(model.generation_config)):
        frame = nbsize.frame(model, kwargs=inputs, generate=keywords, mode="eval")
    assert inference_peak(frame) == pytest.approx(real_peak(model, inputs, **keywords), rel=0.02)


@quick_first(
    1,
    ("build", "keywords", "to_the_end"),
    [
        (unusual.whisper, {}, {"max_new_tokens": 16, "min_new_tokens": 16}),
        (unusual.whisper, {"return_token_timestamps": True}, {"max_new_tokens": 16}),
        (unusual.musicgen, {}, {"max_new_tokens": 16}),
        (unusual.musicgen, {"guidance_scale": 3.0}, {"max_new_tokens": 16}),
        (unusual.bark, {}, {"semantic_max_new_tokens": 16, "semantic_min_new_tokens": 16}),
        (unusual.speecht5, {"maxlenratio": 8.0}, {"minlenratio": 8.0}),
        (unusual.hybrid, {}, {"max_new_tokens": 16}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_the_peak_of_an_unusual_decoder(build, keywords, to_the_end):
    """``to_the_end`` has the keywords with which a real run is as long as it can be."""
    torch.manual_seed(0)
    model, inputs = build()
    frame = nbsize.frame(
        model, kwargs=inputs, generate={"max_new_tokens": 16} | keywords, mode="eval"
    )
    wanted = real_peak(model, inputs, **keywords, **to_the_end)
    assert inference_peak(frame) == pytest.approx(wanted, rel=0.02)
    assert "stopped early" not in notes_of(frame)["assumptions"]


class Captioner(nn.Module):
    """It is told to stop at any token at all, and then allocates a MiB."""

    def __init__(self):
        super().__init__()
        self.language = models.llama()

    def generate(self, ids, max_new_tokens):
        stops = {"eos_token_id": list(range(200)), "pad_token_id": 0}
        text = self.language.generate(ids, max_new_tokens=max_new_tokens, **stops)
        return text, torch.zeros(2**18)


def test_a_model_inside_another_runs_to_its_end_and_then_frees_its_cache():
    model = Captioner()
    frame = nbsize.frame(model, prompt(2), generate=10, mode="eval")
    assert frame["kv_cache_bytes"].sum() == pytest.approx(2 * (8 + 9) * 2 * KIB, abs=16)
    held = held_bytes(*model.parameters(), *model.buffers())
    assert inference_peak(frame) == held + 2 * (8 + 18) * 8 + 2**20


def test_a_loop_that_stops_by_itself_is_not_taken_for_the_whole_run():
    class Terse(Repeater):
        def generate(self, x, max_new_tokens):
            return super().generate(x, 3)

    frame = nbsize.frame(Terse(8, 8), torch.rand(1, 8), generate=100, mode="eval")
    assert ENDED_EARLY.format(3, 100) in notes_of(frame)["assumptions"]
    assert frame.size_report.verdict("1GiB")["outcome"]["inference"] == "may fit"


@pytest.mark.slow
def test_assisted_decoding_is_refused_wherever_it_is_set():
    model = models.llama()
    model.generation_config.prompt_lookup_num_tokens = 3
    with pytest.raises(nbsize.TraceError, match="Assisted decoding cannot be sized"):
        nbsize.frame(model, prompt(1), generate=10, mode="eval")


def test_a_padded_batch():
    mask = torch.ones(16, 8, dtype=torch.long)
    mask[1:, :3] = 0
    model, inputs = models.llama(num_key_value_heads=1), {"input_ids": prompt()}
    inputs["attention_mask"] = mask
    frame = nbsize.frame(model, kwargs=inputs, generate=TOKENS, mode="eval")
    wanted = real_peak(model, inputs, max_new_tokens=TOKENS)
    assert inference_peak(frame) == pytest.approx(wanted, rel=0.02)


def qwen3_8b(layers=36):
    config = transformers.Qwen3Config(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=layers, head_dim=128,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=40960,
    )  # fmt: skip
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.slow
def test_qwen3s_cache_takes_144_kib_a_token():
    frame = nbsize.frame(qwen3_8b(), input_size=(1, 100), generate=30_000, mode="eval")
    # The last token is never fed back, so it is not in the cache.
    assert frame["kv_cache_bytes"].sum() == (100 + 30_000 - 1) * 144 * KIB
    assert "Only the prompt and the last token" in notes_of(frame)["assumptions"]
    peak = frame.size_report.peak().loc["inference"]
    assert peak.isna()[["reserved_bytes", "required_bytes"]].tolist() == [True, False]


def test_an_offloaded_cache_is_on_the_host():
    keywords = {"max_new_tokens": 1_000, "cache_implementation": "offloaded"}
    model = models.llama(num_hidden_layers=8)
    frame = nbsize.frame(model, prompt(1), generate=keywords, mode="eval", device="T4")
    # A layer's keys and values have 1 KiB a token. At most two layers are on the GPU at a time.
    assert 6 <= frame["host_peak_bytes"].sum() / (1_007 * KIB) <= 8
    assert frame["kv_cache_bytes"].sum() <= 2 * 1_007 * KIB


def test_a_sliding_cache_stops_growing():
    frame = nbsize.frame(models.sliding(), prompt(2), generate=5_000, mode="eval")
    # Keys and values of two layers, for two rows of 24 tokens of 128 floats.
    assert frame["kv_cache_bytes"].sum() == pytest.approx(2 * 2 * 2 * 24 * 128 * 4, abs=16)


def test_the_timeline_has_the_prompt_and_the_last_token():
    steps = nbsize.timeline(models.llama(), prompt(1, 50), generate=2_000)
    assert list(dict.fromkeys(steps["phase"])) == ["start", "prefill", "decode", "end"]
    highest = steps.groupby("phase")["activation_bytes"].max()
    assert highest["prefill"] < 2_000 * 2 * KIB < highest["decode"]
    decoding = steps.query("phase == 'decode'")["activation_bytes"]
    assert decoding.min() >= 50 * 2 * KIB
    assert steps.size_report.chart().to_dict()


def test_the_other_columns_are_those_of_the_prompt():
    frame = nbsize.frame(models.llama(), prompt(2, 10), generate=100)
    assert cell(frame, "model.embed_tokens", "output_shape") == "(2, 10, 128)"
    assert cell(frame, "model.embed_tokens", "calls") == 1
    assert frame["train_peak_bytes"].notna().all()
    assert notes_of(frame)["generate"] == "max_new_tokens=100"


@pytest.mark.slow
def test_how_many_sequences_fit():
    model, budget = models.llama(), 6 * 2**20
    batch = nbsize.max_batch_size(model, prompt(1), generate=TOKENS, memory=budget)
    used = real_peak(model, {"input_ids": prompt(batch)}, max_new_tokens=TOKENS)
    assert 0.95 < used / budget <= 1


def test_a_sweep_and_a_real_measurement():
    swept = nbsize.sweep(models.llama(), prompt(1), generate=[10, 1_000], mode="eval")
    assert swept["kv_cache_bytes"].tolist() == [17 * 2 * KIB, 1_007 * 2 * KIB]
    measured = nbsize.measure(models.llama(), prompt(), generate=20, mode="eval")
    assert measured["ratio"]["inference"] == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_tokens_past_the_position_table_fail_as_they_would():
    with pytest.raises(nbsize.TraceError, match="outside an embedding of 128 rows"):
        nbsize.frame(models.gpt2(), prompt(), generate=500, mode="eval")


class Repeater(nn.Linear):
    def generate(self, x, max_new_tokens):
        for _ in range(max_new_tokens):
            x = torch.cat([x, self(x[-1:])])
        return x


def test_any_model_with_a_generate_method():
    frame = nbsize.frame(Repeater(8, 8), torch.rand(1, 8), generate=10, mode="eval")
    # The weights, the input, ten rows, the new row and all eleven.
    assert inference_peak(frame) == 4 * 8 * (9 + 1 + 10 + 1 + 11)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"generate": 0}, ValueError, "at least 1"),
        ({"generate": True}, TypeError, "a number of new tokens"),
        ({"generate": {"num_beams": 2}}, ValueError, "needs max_new_tokens"),
        ({"generate": {"max_length": 9, "custom_generate": "a/b"}}, ValueError, "code from"),
        ({"generate": 8, "mode": "train"}, ValueError, "describes inference"),
        ({"generate": 8, "step": print}, ValueError, "generate does not apply"),
        ({"generate": 8}, TypeError, "Linear has none"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        nbsize.frame(nn.Linear(2, 2), **options)
