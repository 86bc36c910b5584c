"""Vision-language models get one image, and a placeholder token for each of its features."""

import pytest
import torch

from tests import architectures
from tests.assumed_inputs.support import (
    DECODER,
    SMALL,
    assumed,
    real_train_peak,
    train_peak,
    transformer,
)
from tests.slow_cases import quick_first

#: Eight patches on a side.
TOWER = SMALL | {"image_size": 32, "patch_size": 4}
LLAMA = DECODER | {"model_type": "llama"}
QWEN_TEXT = DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
FAMILIES = {
    "Llava": {"text_config": LLAMA, "vision_config": TOWER},
    "LlavaNext": {"text_config": LLAMA, "vision_config": TOWER, "image_grid_pinpoints": [[64, 64]]},
    "Gemma3": {"text_config": DECODER, "vision_config": TOWER, "mm_tokens_per_image": 4},
    "Idefics3": {"text_config": LLAMA, "vision_config": TOWER, "scale_factor": 2},
    "Qwen2VL": {"text_config": QWEN_TEXT, "vision_config": QWEN_TOWER, "vision_start_token_id": 98},
}


def build(family, device="meta"):
    model = transformer(f"{family}ForConditionalGeneration", device, **FAMILIES[family])
    model.config.image_token_id = 99
    return model


@quick_first(
    1,
    ("family", "pixels", "tokens"),
    [
        ("Llava", (2, 3, 32, 32), 8 * 8),
        # A thumbnail, and 16 rows of 16 patches that each end in a newline.
        ("LlavaNext", (2, 5, 3, 32, 32), 8 * 8 + 16 * 17),
        ("Gemma3", (2, 3, 32, 32), 4),
        ("Idefics3", (2, 1, 3, 32, 32), 8 * 8 // 2**2),
        # 32 patches on a side, of 3 channels, 2 frames and 2 by 2 pixels, merged 2 by 2.
        ("Qwen2VL", (2 * 32 * 32, 3 * 2 * 2 * 2), 16 * 16),
    ],
)
def test_the_tower_runs(family, pixels, tokens):
    inputs, assumptions = assumed(build(family), batch_size=2)
    assert inputs.startswith(f"input_ids=int64 (2, {tokens + 512}), pixel_values=float32 {pixels}")
    assert f"one image, as {tokens} of its {tokens + 512} tokens" in assumptions


def test_input_size_is_the_whole_length():
    inputs, _ = assumed(build("Llava"), input_size=(1, 100))
    assert inputs == "input_ids=int64 (1, 100), pixel_values=float32 (1, 3, 32, 32)"


@pytest.mark.parametrize(
    "options",
    [{"input_size": (1, 1)}, {"input_size": (1, 64)}, {"kwargs": {"pixel_values": None}}],
)
def test_text_alone_is_noted(options):
    inputs, assumptions = assumed(build("Llava"), **options)
    assert "pixel_values" not in inputs
    assert "never reaches model.vision_tower" in assumptions


def test_inside_an_adapter():
    pytest.importorskip("peft")
    assert "pixel_values" in assumed(architectures.with_lora(build("Llava", "cpu")))[0]


@pytest.mark.usefixtures("without_onednn")
def test_the_peak_is_that_of_a_real_prompt():
    model = build("Llava", "cpu")
    predicted = train_peak(model, input_size=(1, 200))
    ids = torch.randint(3, 99, (1, 200))
    ids[:, 20:84] = 99
    pixels = torch.rand(1, 3, 32, 32)
    real = real_train_peak(model, input_ids=ids, pixel_values=pixels, labels=ids.clone())
    assert predicted == pytest.approx(real, rel=0.03)
