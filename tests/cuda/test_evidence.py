"""CUDA predictions against what can be had without a GPU."""

import pytest
import torch
from torch import nn

import nbsize
from tests import architectures
from tests.architectures import ARCHITECTURES, Setup, language, transformer
from tests.cuda import nanogpt, oracle
from tests.gpu_evidence import nanogpt as nanogpt_case

EAGER = {"attn_implementation": "eager", "num_hidden_layers": 2}


def unfused(name, **config):
    return lambda: language(transformer(name, **EAGER | config), batch=2, tokens=128)


def nanogpt_setup():
    return Setup(nanogpt.Model(2), tuple(torch.zeros(2, 1024, dtype=torch.long) for _ in range(2)))


UNFUSED = {
    **{
        name: ARCHITECTURES[name]
        for name in ("ResNet-50", "MobileNetV3", "EfficientNet-B0", "ConvNeXt-T", "Swin-T", "U-Net")
    },
    "MLP-Mixer": ARCHITECTURES["MLP-Mixer (timm)"],
    "nanoGPT": nanogpt_setup,
    "BERT": unfused("BertForMaskedLM"),
    "GPT-2": unfused("GPT2LMHeadModel"),
    "Llama": unfused("LlamaForCausalLM", **architectures.DECODER),
    "T5": unfused("T5ForConditionalGeneration", decoder_start_token_id=0),
}
QUICK = ("U-Net", "Llama")


@oracle.needs_cuda_build
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in UNFUSED],
)
def test_saved_bytes_under_autocast_match_fake_cuda_tensors(name):
    for library in ("torchvision", "timm", "transformers"):
        pytest.importorskip(library)
    with torch.device("meta"):
        setup = UNFUSED[name]()
    frame = nbsize.frame(
        setup.model, *setup.args, kwargs=setup.kwargs, precision="bf16-mixed", mode="train"
    )
    expected = oracle.saved_bytes(setup.model, setup.args, setup.kwargs)
    assert frame["saved_bytes"].sum() == pytest.approx(expected, rel=0.02)


def test_nanogpt_between_steps_on_an_a100():
    """``tests/gpu_evidence/test_figures.py`` scores the peak that the same source gives."""
    model, options = nanogpt_case.build(), nanogpt_case.OPTIONS
    frame = nbsize.frame(model, **options)
    peak = frame.size_report.peak().loc["train"]
    between_steps = nbsize.timeline(model, **options)["live_bytes"][0] + peak["workspace_bytes"]
    assert frame["params"].sum() == 124_373_760
    assert between_steps == pytest.approx(2_064_403_456, rel=0.01)


def test_no_cuda_tensor_is_made_and_cuda_is_not_initialised(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    model = nn.TransformerEncoderLayer(16, 2, 32, device="meta")
    frame = nbsize.frame(model, precision="16-mixed")
    assert frame.attrs["nbsize"]["device"] == "cuda"
    assert frame["train_peak_bytes"].notna().all()
