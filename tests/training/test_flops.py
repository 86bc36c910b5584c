"""FLOPs against torch's counter, torchvision's tables and hand arithmetic."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import nbsize
from nbsize.options.declared import parse_options
from nbsize.run.session import Session
from tests.awkward_models import Net
from tests.slow_cases import quick_first
from tests.support import cell, notes_of

DEVICES = ["cpu", "T4", "A100"]


def totals(model, *inputs, **options):
    frame = nbsize.frame(model, *inputs, **options)
    return tuple(frame[name].sum(skipna=False) for name in ("flops", "train_flops"))


def forward_flops(model, *inputs, **options):
    return totals(model, *inputs, mode="eval", **options)[0]


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


#: Of `mlp` on 4 samples. The first layer's input needs no gradient.
FIRST, LAST = 2 * 4 * 8 * 16, 2 * 4 * 16 * 2
STEP = 2 * FIRST + 3 * LAST


@pytest.mark.parametrize("mode", ["both", "train"])
def test_each_layer_has_its_own(mode):
    frame = nbsize.frame(mlp(), torch.rand(4, 8), mode=mode)
    assert list(frame["flops"]) == [0, 0, FIRST, 0, LAST, 0]
    assert list(frame["train_flops"]) == [0, 0, 2 * FIRST, 0, 3 * LAST, 0]
    assert frame["flops"].dtype == "Float64"


def test_passes_that_did_not_run_have_none():
    assert totals(mlp(), torch.rand(4, 8), mode="eval")[1] is pd.NA
    assert nbsize.frame(mlp(), mode="weights")["flops"].isna().all()


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "vit_b_32", "swin_t"])
def test_torchvisions_published_multiply_adds(name):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model = models.get_model(name)
    published = 2e9 * models.get_model_weights(name).IMAGENET1K_V1.meta["_ops"]
    found = forward_flops(model, input_size=(1, 3, 224, 224), device="cpu")
    assert found == pytest.approx(published, rel=0.01)


def test_convolutions_agree_with_torchs_counter():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 2, 3, 2))
    x = torch.rand(2, 4, 9, 9)
    expected = counted(lambda: model(x)), counted(lambda: model(x).sum().backward())
    assert totals(model, x) == totals(model, x, device="cuda") == expected


@pytest.mark.parametrize("groups", [2, 8])
@pytest.mark.parametrize(
    ("kind", "shape", "positions"),
    [
        (nn.Conv1d, [9], 4),
        (nn.Conv2d, [9, 9], 4 * 4),
        (nn.ConvTranspose2d, [9, 9], 9 * 9),
        (nn.ConvTranspose3d, [3, 3, 3], 3 * 3 * 3),
    ],
)
def test_each_gradient_of_a_grouped_convolution_costs_one_forward(kind, shape, positions, groups):
    model, x = kind(8, 16, 3, stride=2, groups=groups), torch.rand(2, 8, *shape)
    forward = 2 * 2 * positions * 8 * 16 * 3 ** len(shape) // groups
    assert totals(model, x) == (forward, 2 * forward)
    assert totals(model, x.requires_grad_(), device="cuda") == (forward, 3 * forward)


@pytest.mark.parametrize("device", DEVICES)
def test_a_transformer_is_the_same_on_its_fast_path(device):
    model, x = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), torch.rand(2, 10, 32)
    with sdpa_kernel(SDPBackend.MATH):
        forward, step = counted(lambda: model(x)), counted(lambda: model(x).sum().backward())
    scores_again = 2 * 2 * 10 * 10 * 32
    assert totals(model, x, device=device) == (forward, step + scores_again)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_with_fewer_heads_for_keys(device):
    model = Net(lambda m, q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True))
    inputs = torch.rand(2, 8, 5, 16).half(), torch.rand(2, 2, 7, 16).half()
    assert forward_flops(model, *inputs, device=device) == 2 * 2 * (2 * 8 * 5 * 7 * 16)


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    model, x = Net(lambda m, x: flex_attention(x, x, x)), torch.rand(2, 4, 32, 16).half()
    one_product = 2 * (2 * 4 * 32 * 32 * 16)
    assert totals(model, x.requires_grad_(), device="A100")[0] == 2 * one_product


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@quick_first(
    1,
    ("kind", "settings"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"bias": False}),
        (nn.LSTM, {"proj_size": 4}),
        (nn.GRU, {"num_layers": 2}),
        (nn.RNN, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_count_as_their_plain_products(kind, settings, device, monkeypatch):
    model, x = kind(6, 16, **settings), torch.rand(40, 40, 6, requires_grad=True)
    found = totals(Net(lambda m, x: m.rnn(x)[0], rnn=model), x, device=device)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    forward, step = counted(lambda: model(x)), counted(lambda: model(x)[0].sum().backward())
    # A fused kernel also computes the gradient of the first state.
    assert found == (forward, pytest.approx(step, rel=0.01))


@pytest.mark.parametrize(
    ("run", "shapes", "multiply_adds"),
    [
        (torch.mv, [(3, 5), (5,)], 15),
        (torch.dot, [(5,), (5,)], 5),
        (torch.addbmm, [(3, 7), (2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7),
        (torch.Tensor.addmm_, [(3, 7), (3, 5), (5, 7)], 3 * 5 * 7),
        (F.bilinear, [(2, 3), (2, 5), (7, 3, 5)], 2 * 3 * 5 * 7),
        (torch.cdist, [(30, 5), (40, 5)], 30 * 40 * 5),
        (lambda x: F.interpolate(x, scale_factor=2, mode="linear").cummax(0), [(1, 2, 3)], 0),
        (lambda x: x.lgamma().mvlgamma(1), [(2, 3)], 0),
    ],
)
def test_products_that_torchs_counter_lacks(run, shapes, multiply_adds):
    model = Net(lambda m, *tensors: run(*tensors))
    assert forward_flops(model, *map(torch.rand, shapes)) == 2 * multiply_adds


def test_experts_multiply_each_token_once():
    def run(m, x):
        return torch._grouped_mm(x, m.experts.mT, torch.tensor([8, 16, 32], dtype=torch.int32))

    model = Net(run)
    model.experts = nn.Parameter(torch.rand(3, 64, 16).bfloat16())
    x = torch.rand(32, 16).bfloat16().requires_grad_()
    found = totals(model, x, device="H100", loss=lambda y: (y * y).sum())
    assert found == (2 * 32 * 16 * 64, 3 * 2 * 32 * 16 * 64)


@pytest.mark.parametrize("device", ["cpu", "T4"])
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_bitsandbytes_counts_as_the_weights_that_it_stands_for(quantize, device):
    pytest.importorskip("bitsandbytes")
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 2))
    frame = nbsize.frame(model, torch.rand(8, 64), quantize=quantize, device=device, mode="eval")
    assert cell(frame, "0", "bits") < 16
    assert frame["flops"].sum(skipna=False) == 2 * 8 * (2 * 64 * 128 + 64 * 2)


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantized_layers():
    quantization = pytest.importorskip("torch.ao.quantization")
    layers = {"rnn": nn.LSTM(6, 16, 2, bidirectional=True), "fc": nn.Linear(32, 3)}
    model = quantization.quantize_dynamic(Net(lambda m, x: m.fc(m.rnn(x)[0]), **layers))
    per_token = 2 * 4 * 16 * ((6 + 16) + (32 + 16)) + 32 * 3
    assert forward_flops(model, torch.rand(5, 7, 6)) == 2 * 5 * 7 * per_token

    quantized = torch.ao.nn.quantized
    model = nn.Sequential(
        quantized.Quantize(0.1, 0, torch.quint8), quantized.Conv2d(4, 8, 3, groups=2)
    )
    assert forward_flops(model, torch.rand(5, 4, 9, 9)) == 2 * (5 * 8 * 7 * 7) * (2 * 3 * 3)


def test_an_op_without_a_formula_is_unknown_until_it_gets_one():
    @torch.library.custom_op("flop_test::mix", mutates_args=())
    def mix(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight

    mix.register_fake(lambda x, weight: x.new_empty(len(x), weight.shape[1]))
    model = nn.Sequential(nn.Linear(8, 16), Net(lambda m, x: mix(x, x.T)))
    frame = nbsize.frame(model, torch.rand(4, 8), mode="eval")
    assert (cell(frame, "0", "flops"), cell(frame, "1", "flops") is pd.NA) == (FIRST, True)
    assert "flop_test::mix" in notes_of(frame)["reason_flops"]
    sizing = Session(model, (torch.rand(4, 8),)).size(parse_options({"mode": "eval"}))
    assert sizing.footprints["inference"].flops is None

    register_flop_formula(torch.ops.flop_test.mix)(lambda *shapes, out_shape: 77)
    assert forward_flops(model, torch.rand(4, 8)) == FIRST + 77


def test_one_of_torchs_products_without_a_formula_is_unknown():
    model = Net(lambda m, x: torch.conv_tbc(x, torch.ones(3, 4, 5), torch.ones(5)))
    assert forward_flops(model, torch.rand(6, 2, 4)) is pd.NA


def test_recomputation_costs_a_forward():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    swept = nbsize.sweep(model, torch.rand(4, 8), checkpointing=[False, True])
    one = 2 * 4 * 8 * 8
    assert list(swept["flops"]) == [3 * one] * 2
    assert list(swept["train_flops"]) == [8 * one, 11 * one]


def test_a_figure_is_for_one_batch_however_many_were_traced():
    model, x = mlp(), torch.rand(4, 8)
    optimizer, calls, kept = torch.optim.Adam(model.parameters()), [], []

    def leaks_and_accumulates(model, x):
        kept.append(model(x).sum())
        kept[-1].backward()
        calls.append(None)
        if len(calls) % 3 == 0:
            optimizer.step()

    for options in ({"accumulation_steps": 4}, {"step": leaks_and_accumulates}):
        assert totals(model, x, **options) == (FIRST + LAST, STEP)
        assert Session(model, (x,)).size(parse_options(options)).footprints["train"].flops == STEP


def test_the_loss_and_the_optimizer_count_only_in_training():
    model, x = nn.Linear(8, 16, bias=False), torch.rand(4, 8)

    def loss(y):
        return (y @ y.T).sum()

    def step(model):
        loss(model(x)).backward()
        torch.optim.Muon(model.parameters()).step()

    frame = nbsize.frame(model, x, loss=loss, optimizer="muon", mode="train")
    assert frame["flops"].sum() == FIRST
    assert cell(frame, "(loss)", "train_flops") == 3 * 2 * 4 * 16 * 4
    assert frame["train_flops"].sum() == counted(lambda: step(copy.deepcopy(model)))


@pytest.mark.slow
def test_generation_counts_every_token_or_none():
    pytest.importorskip("transformers")
    from tests.architectures import llama

    model, ids = llama().eval(), torch.ones(1, 8, dtype=torch.long)
    with sdpa_kernel(SDPBackend.MATH):
        expected = counted(lambda: model.generate(ids, min_new_tokens=4, max_new_tokens=4))
    assert forward_flops(model, ids, generate=4) == expected
    long = nbsize.frame(model, ids, generate=100)
    assert long["flops"].isna().all()
    assert "last token" in notes_of(long)["reason_flops"]


def test_a_count_beyond_64_bits():
    with torch.device("meta"):
        model = nn.Linear(2**20, 2**20, bias=False)
    assert forward_flops(model, input_size=(2**24, 2**20)) == 2.0**65
