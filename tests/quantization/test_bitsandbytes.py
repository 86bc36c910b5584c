import pytest
import torch
from torch import nn

import nbsize
from nbsize.records import notes
from tests.quantization import oracle
from tests.quantization.models import bnb, linear, mlp, row, sizes, totals

library = pytest.importorskip("bitsandbytes")

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = [
    ("LinearNF4", {}),
    ("LinearFP4", {"compress_statistics": False}),
    ("LinearNF4", {"quant_storage": torch.bfloat16}),
    ("Linear8bitLt", {"has_fp16_weights": False}),
]


@pytest.mark.parametrize(("name", "settings"), LAYERS)
def test_a_meta_model_is_sized_as_it_will_be_loaded(name, settings):
    columns = "params", "weight_bytes", "packed_bytes", "inference_peak_bytes", "train_peak_bytes"
    loaded = bnb(name, **settings)(mlp())
    unloaded = bnb(name, move=False, **settings)(mlp().to("meta"))
    expected = totals(nbsize.frame(loaded, torch.ones(16, 256)), *columns)
    assert totals(nbsize.frame(unloaded, torch.ones(16, 256), device="cpu"), *columns) == expected
    assert expected[0] == 256 * 128 + 128 + 128 * 64 + 64


def test_a_layer_that_has_not_moved_holds_floats_and_stays_that_way():
    model = bnb("LinearNF4", move=False)(linear())
    before = oracle.fingerprint(model)
    frame = nbsize.frame(model)
    assert totals(frame, "weight_bytes", "packed_bytes") == (65_792, 9_800)
    assert any("moved" in text for text in notes.assumptions(frame))
    nbsize.measure(model)
    assert oracle.fingerprint(model) == before


def test_precision_casts_only_what_is_not_quantized():
    frame = nbsize.frame(bnb("LinearNF4")(linear()), precision="bf16-true")
    assert frame.weight_bytes.sum() == 9_800 - 2 * 64
    assert row(frame, "0").output_bytes == 2 * 64


def test_a_processor_that_repacks_weights_changes_nothing():
    model = bnb("LinearNF4")(linear()).eval()
    model[0].support_avx512bf16_for_cpu = True
    before = oracle.fingerprint(model)
    assert row(nbsize.frame(model, mode="eval"), "0").output_shape == "(1, 64)"
    assert oracle.fingerprint(model) == before


@pytest.mark.parametrize(
    ("capability", "highest"),
    [
        # The product in int32 and in float32, its scales, and the scaled result.
        ("AVX512", 4 * 4 * 64 * 4),
        # Float32 copies of the rows and the weight, and their product.
        ("AVX2", (4 * 256 + 64 * 256 + 4 * 64) * 4),
    ],
)
def test_the_8bit_product_follows_the_processor(capability, highest, monkeypatch):
    model = bnb("Linear8bitLt", has_fp16_weights=False)(linear())
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    timeline = nbsize.timeline(model, torch.ones(4, 256), mode="eval").set_index("op")
    assert timeline.loc["int8_scaled_mm", "temporary_bytes"] == highest - 4 * 64 * 4


def test_8bit_scales_count_after_a_forward_has_moved_them():
    model = bnb("Linear8bitLt", has_fp16_weights=False)(linear())
    model(torch.randn(2, 256))
    assert model[0].weight.SCB is None
    frame = nbsize.frame(model, mode="weights")
    assert totals(frame, "weight_bytes", "other_bytes") == (16_896, 0)


def test_8bit_training_weights_stay_float_beside_a_cache():
    model = bnb("Linear8bitLt", has_fp16_weights=True)(linear())
    model(torch.randn(2, 256))
    frame = nbsize.frame(model, mode="weights")
    assert totals(frame, "weight_bytes", "packed_bytes", "other_bytes") == (65_792, 16_896, 16_640)


@pytest.mark.parametrize(
    ("name", "held"), [("EmbeddingNF4", 3200 + 400 + 64), ("Embedding8bit", 6800)]
)
def test_embeddings(name, held):
    frame = nbsize.frame(getattr(library.nn, name)(100, 64).to("cpu"), input_size=(2, 5))
    assert totals(frame, "params", "weight_bytes", "packed_bytes") == (6400, held, held)
    assert row(frame, "(model)").output_shape == "(2, 5, 64)"


def test_a_parametrized_weight():
    parametrize = pytest.importorskip("bitsandbytes.nn.parametrize")
    model = nn.Linear(256, 64)
    parametrize.replace_parameter_4bit(model, "weight")
    assert sizes(model) == (16_448, 9_536, 9_536, 1_088)


def test_the_state_of_an_8bit_optimizer():
    model = nn.Linear(256, 64, bias=False)
    frame = nbsize.frame(model, optimizer=library.optim.AdamW8bit)
    # Two moments, each with a byte per weight, a scale per 256 weights and a table of 256.
    assert frame.optimizer_bytes.sum() == 2 * (16_384 + 4 * 64 + 4 * 256)
