"""``quantize`` and ``lora`` on plain torch models, in each call, and on bad input."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbsize
from nbsize.records import notes
from tests import torchscript

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
bitsandbytes = pytest.importorskip("bitsandbytes")

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH, CLASSES, RANK = 64, 10, 4
X = torch.ones(32, WIDTH)
QLORA = {"quantize": "nf4", "lora": RANK}
#: The parameters of one square layer's adapter, and the bytes of its weight in 4 bits.
ADAPTER = 2 * RANK * WIDTH
PACKED = WIDTH * WIDTH // 2 + 4 * WIDTH * WIDTH // 64 + 4 * 16
#: The head and both biases.
REST = (WIDTH + 1) * CLASSES + 2 * WIDTH


def mlp():
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
    )


def said(frame):
    return " ".join(notes.assumptions(frame))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Reentrant(Blocks):
    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


class TiedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.outer, self.inner, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.head(self.decode(self.inner(self.outer(x))))

    def decode(self, code):
        return code @ self.outer.weight


def test_weights_names_and_notes():
    model = mlp()
    frame = nbsize.frame(model, X, **QLORA)
    assert frame.weight_bytes.sum() == 2 * PACKED + 4 * (REST + 2 * ADAPTER)
    assert frame.trainable_params.sum() == 2 * ADAPTER
    assert frame.grad_bytes.sum() == 4 * 2 * ADAPTER
    assert set(nbsize.frame(model, mode="weights").layer) <= set(frame.layer)
    assert "computing in bfloat16, without double quantization" in said(frame)
    assert "What is not quantized is in float32" in said(frame)
    assert set(nbsize.tensors(model, **QLORA).device) == {"cpu"}


@pytest.mark.parametrize("options", [{"device": "T4"}, {"device": "H100", "precision": "16-mixed"}])
def test_the_compute_dtype_follows_the_card_and_the_precision(options):
    frame = nbsize.frame(mlp(), mode="weights", quantize="nf4", **options)
    assert "computing in float16," in said(frame)


def test_a_true_precision_casts_the_rest_and_the_adapters():
    frame = nbsize.frame(mlp(), X, precision="bf16-true", device="H100", **QLORA)
    assert frame.weight_bytes.sum() == 2 * PACKED + 2 * (REST + 2 * ADAPTER)
    assert "not widened to float32" in said(frame)


def test_saved_configs():
    quantize = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["2"])
    lora = peft.LoraConfig(
        r=RANK, target_modules=["0"], inference_mode=True, init_lora_weights="pissa"
    )
    frame = nbsize.frame(mlp(), X, quantize=quantize.to_dict(), lora=lora.to_dict())
    assert frame.bytes_int8.sum() == WIDTH * (WIDTH + CLASSES)
    assert frame.trainable_params.sum() == ADAPTER


def test_a_layer_that_is_trained_whole_is_not_quantized():
    lora = {"r": RANK, "target_modules": ["0"], "modules_to_save": ["2"]}
    frame = nbsize.frame(mlp(), X, quantize="nf4", lora=lora)
    assert frame.grad_bytes.sum() == 4 * (ADAPTER + (WIDTH + 1) * WIDTH)


def test_quantized_alone_does_not_train():
    frame = nbsize.frame(mlp(), X, quantize="int8")
    assert frame.train_peak_bytes.isna().all()
    assert frame.inference_peak_bytes.notna().all()
    assert "Pass lora=" in notes.reasons(frame)["training"]


def test_nothing_of_the_users_changes():
    model, config = mlp(), peft.LoraConfig(target_modules="all-linear", modules_to_save=["3"])
    before, config_before = copy.deepcopy(model), copy.deepcopy(config)
    random_state = torch.get_rng_state()
    first, second = (nbsize.frame(model, X, quantize="nf4", lora=config) for _ in range(2))
    assert first.equals(second)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert config == config_before
    assert repr(model) == repr(before)
    assert vars(model).keys() == vars(before).keys()
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert torch.equal(now, then)
        assert now.requires_grad


def test_weights_that_could_never_be_allocated():
    width = 2**20
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(width, width, bias=False), nn.Linear(width, 1))
    frame = nbsize.frame(model, input_size=(1, width), **QLORA)
    assert frame.bytes_uint8.sum() == width * width // 2


def test_a_step_and_its_optimizer_reach_the_adapters():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step(_, x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(model, X)
    for options in {"step": step}, {"optimizer": optimizer}:
        frame = nbsize.frame(model, X, **options, **QLORA)
        assert frame.optimizer_bytes.sum() == frame.grad_bytes.sum() == 4 * 2 * ADAPTER
    assert len(optimizer.param_groups[0]["params"]) == len(optimizer.state) == 6
    frozen = nbsize.frame(model, X, step=step, quantize="nf4")
    assert "Pass lora=" in notes.reasons(frozen)["training"]


def test_checkpointing_behind_a_frozen_embedding():
    ids = torch.zeros(4, 8, dtype=torch.long)
    asked = nbsize.frame(Blocks(), ids, lora=RANK, checkpointing=True)
    assert "recomputes 2 Sequential" in said(asked)
    for frame in asked, nbsize.frame(Reentrant(), ids, lora=RANK):
        assert frame.grad_bytes.sum() == 4 * 4 * ADAPTER


def test_layers_whose_weight_is_read_directly_are_left():
    frame = nbsize.frame(TiedAutoencoder(), X, **QLORA)
    assert list(frame.layer[frame.bits == 4]) == ["inner.base_layer"]
    assert "quantize leaves outer" in said(frame)
    assert "lora leaves outer" in said(frame)


def test_torchs_own_transformer():
    model = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, batch_first=True)
    frame = nbsize.frame(model, X[None], quantize="int8", lora=RANK)
    assert not notes.reasons(frame)
    assert frame.bytes_int8.sum() == 2 * WIDTH * WIDTH
    assert "leaves self_attn.out_proj" in said(frame)


def test_adapters_for_a_model_that_is_already_quantized():
    model = nn.Sequential(bitsandbytes.nn.Linear4bit(WIDTH, WIDTH), nn.Linear(WIDTH, 1)).to("cpu")
    plain, adapted = (nbsize.frame(model, X, lora=rank) for rank in (None, RANK))
    assert adapted.weight_bytes.sum() - plain.weight_bytes.sum() == 4 * ADAPTER
    with pytest.raises(ValueError, match="already quantized"):
        nbsize.frame(model, quantize="nf4")


def test_sweep():
    ranks = [None, RANK, peft.LoraConfig(r=RANK, target_modules=["0"])]
    table = nbsize.sweep(mlp(), X, quantize=[None, "nf4"], lora=ranks, mode="weights")
    assert list(table.weight_bytes) == [
        2 * weight + 4 * (REST + adapters * ADAPTER)
        for weight in (4 * WIDTH * WIDTH, PACKED)
        for adapters in (0, 2, 1)
    ]


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_measure(scheme, without_native_bfloat16):
    table = nbsize.measure(mlp(), torch.ones(512, WIDTH), quantize=scheme, lora=RANK, mode="train")
    assert table.ratio["train"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "nf4"),
        ({"quantize": True}, "BitsAndBytesConfig"),
        ({"quantize": {"quant_method": "gptq"}}, "only bitsandbytes, not gptq"),
        ({"quantize": {"load_in_4bits": True}}, "load_in_4bit'"),
        ({"quantize": {}}, "neither"),
        ({"lora": 0}, "at least 1"),
        ({"lora": True}, "must be a rank"),
        ({"lora": {"rank": 4}}, "not a valid PEFT config"),
        ({"lora": {"target_modules": ["absent"]}}, "not found"),
        ({"lora": {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM"}}, "get_peft_model"),
    ],
)
def test_bad_values(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbsize.frame(mlp(), X, **options)


@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {"lora": RANK}])
def test_models_that_cannot_be_altered(options):
    for model, message in [
        (nn.Conv2d(3, 3, 3), "found no"),
        (torchscript.script(mlp()), "found no"),
        (nn.LazyLinear(3), "lazy"),
        (peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"])), "already has adapters"),
    ]:
        with pytest.raises(ValueError, match=message):
            nbsize.frame(model, **options)


@pytest.mark.parametrize("package", ["bitsandbytes", "peft", "transformers"])
def test_a_missing_library(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"needs {package}"):
        nbsize.frame(mlp(), **QLORA)


def test_a_tensor_as_input_size_is_told_that_a_shape_is_wanted():
    with pytest.raises(TypeError, match="input_size must be a shape"):
        nbsize.frame(nn.Linear(3, 3), input_size=torch.ones(2, 3))
