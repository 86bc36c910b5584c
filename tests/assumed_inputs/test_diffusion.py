"""Inputs for diffusers' denoisers and autoencoders."""

import pytest
import torch

from nbsize.libraries import declared_inputs
from tests.assumed_inputs.support import assumed, real_train_peak, train_peak
from tests.slow_cases import quick_first

diffusers = pytest.importorskip("diffusers")

UNET = {
    "sample_size": 8,
    "block_out_channels": (32,),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
}
SD = UNET | {"cross_attention_dim": 24}
SDXL = SD | {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 10 + 6 * 4,
}
DIT = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
JOINT = DIT | {"joint_attention_dim": 24, "pooled_projection_dim": 12}
FLUX = JOINT | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4), "guidance_embeds": True}
SD_INPUTS = "sample=(2, 4, 8, 8), timestep=int64 (2,), encoder_hidden_states=(2, 77, 24)"
JOINT_TEXT = "encoder_hidden_states=(2, 512, 24), pooled_projections=(2, 12), timestep=(2,)"


def build(name, config, device="meta"):
    with torch.device(device):
        return getattr(diffusers, name)(**config)


def shapes(model, **options):
    return assumed(model, **options)[0].replace("float32 ", "")


@quick_first(
    2,
    ("name", "config", "expected"),
    [
        ("UNet2DModel", UNET, "sample=(2, 3, 8, 8), timestep=int64 (2,)"),
        ("UNet2DConditionModel", SD, SD_INPUTS),
        (
            "UNet2DConditionModel",
            SDXL,
            f"{SD_INPUTS}, added_cond_kwargs=(2, 10), added_cond_kwargs=(2, 6)",
        ),
        (
            "DiTTransformer2DModel",
            DIT,
            "hidden_states=(2, 4, 32, 32), timestep=(2,), class_labels=int64 (2,)",
        ),
        (
            "SD3Transformer2DModel",
            JOINT | {"caption_projection_dim": 16},
            f"hidden_states=(2, 16, 128, 128), {JOINT_TEXT}",
        ),
        (
            "FluxTransformer2DModel",
            FLUX,
            f"hidden_states=(2, 4096, 64), {JOINT_TEXT}, img_ids=(4096, 3), txt_ids=(512, 3), "
            "guidance=(2,)",
        ),
        ("AutoencoderKL", {"sample_size": 48}, "sample=(2, 3, 48, 48)"),
    ],
)
def test_inputs_follow_from_the_config(name, config, expected):
    assert shapes(build(name, config), batch_size=2) == expected


def test_the_conditions_follow_input_size():
    inputs = shapes(build("FluxTransformer2DModel", FLUX), input_size=(3, 100, 64))
    assert inputs.startswith("hidden_states=(3, 100, 64), encoder_hidden_states=(3, 512, 24)")
    assert "img_ids=(100, 3)" in inputs


@pytest.mark.parametrize(
    ("name", "config", "is_declared"),
    [
        ("UNet2DModel", UNET, True),
        ("UNet2DModel", UNET | {"sample_size": None}, False),
        ("UNet2DConditionModel", SD, False),
    ],
    ids=["all in the config", "no size", "no length of text"],
)
def test_a_size_that_nbsize_chose_is_not_declared(name, config, is_declared):
    example = next(declared_inputs.examples(build(name, config), None, 0, torch.float32))
    assert example.size_is_declared == is_declared


@pytest.mark.slow
def test_the_peak_of_a_unet_is_the_real_one():
    model = build("UNet2DConditionModel", SD, "cpu")
    predicted = train_peak(model, input_size=(4, 4, 32, 32))
    real = real_train_peak(
        model,
        sample=torch.rand(4, 4, 32, 32),
        timestep=torch.randint(1000, (4,)),
        encoder_hidden_states=torch.rand(4, 77, 24),
    )
    assert predicted == pytest.approx(real, rel=0.03)
