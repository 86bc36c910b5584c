import pytest
import torch
from torch import nn

import nbsize
from tests.quantization.models import linear, row, sizes, torchao, torchao_qat, totals

library = pytest.importorskip("torchao.quantization")
qat = pytest.importorskip("torchao.quantization.qat")

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS, BIAS, GROUPS = 16_384, 256, 512


def intx(dtype, mapping="SYMMETRIC"):
    mapping = library.MappingType[mapping]
    return library.IntxWeightOnlyConfig(dtype, library.PerGroup(32), mapping_type=mapping)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int2, 2), (torch.int3, 3), (torch.int8, 8)])
def test_zero_points_take_the_width_of_the_weights(dtype, bits):
    model = torchao(lambda _: intx(dtype, "ASYMMETRIC"))(linear())
    scales = 4 * GROUPS + GROUPS * bits // 8
    assert sizes(model)[2:] == (WEIGHTS * bits // 8 + BIAS + scales, scales)


def test_bytes_are_split_by_stored_dtype():
    layer = row(nbsize.frame(torchao(lambda _: intx(torch.int4))(linear())), "0")
    assert (layer.bytes_int8, layer.bytes_float32) == (WEIGHTS + GROUPS, 4 * GROUPS + BIAS)


@pytest.mark.parametrize("symmetric", [True, False])
def test_training_packs_to_what_conversion_gives(symmetric):
    converted = torchao(lambda _: intx(torch.int4, "SYMMETRIC" if symmetric else "ASYMMETRIC"))
    prepared = torchao_qat(is_symmetric=symmetric)
    expected = WEIGHTS // 2 + BIAS + 4 * GROUPS + (0 if symmetric else GROUPS // 2)
    assert sizes(prepared(linear()))[2] == sizes(converted(linear()))[2] == expected


def test_learned_ranges_train_on_their_layer():
    model = torchao_qat(is_dynamic=False, range_learning=True, zero_point_precision=torch.float32)(
        linear()
    )
    qat.initialize_fake_quantizers(model, (torch.randn(2, 256),))
    layer = row(nbsize.frame(model), "0")
    assert layer.params == WEIGHTS + 64
    assert layer.param_bytes == layer.grad_bytes == 4 * WEIGHTS + BIAS + 4 * GROUPS


@pytest.mark.parametrize(
    ("config", "bits", "scales"),
    [
        (lambda: qat.Float8FakeQuantizeConfig(), 8, 4 * 64),
        (
            lambda: qat.fake_quantize_config.Int4WeightFakeQuantizeConfig(128, torch.bfloat16),
            4,
            8 * 128,
        ),
    ],
)
def test_other_fake_quantizers(config, bits, scales):
    model = qat.FakeQuantizedLinear(256, 64, bias=True, weight_config=config())
    assert sizes(model)[2:] == (WEIGHTS * bits // 8 + BIAS + scales, scales)


def test_microscaling():
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    model = nn.Linear(256, 64, bias=False)
    weight = formats.MXTensor.to_mx(model.weight.detach(), torch.float4_e2m1fn_x2, 32)
    model.weight = nn.Parameter(weight, requires_grad=False)
    held = WEIGHTS // 2 + GROUPS
    assert sizes(model) == (WEIGHTS, held, held, GROUPS)


def test_the_older_int4_layer_keeps_its_weights_in_buffers():
    modules = pytest.importorskip("torchao.quantization.linear_quant_modules")
    model = modules.Int8DynActInt4WeightLinear(256, 64, bias=False, groupsize=32)
    assert sizes(model) == (WEIGHTS, WEIGHTS + 8 * GROUPS, WEIGHTS // 2 + 8 * GROUPS, 8 * GROUPS)


def test_a_quantized_weight_in_two_layers_counts_once():
    first = torchao(lambda q: q.Int8WeightOnlyConfig())(nn.Sequential(nn.Linear(8, 8, bias=False)))[
        0
    ]
    second = nn.Linear(8, 8, bias=False)
    second.weight = first.weight
    frame = nbsize.frame(nn.Sequential(first, second))
    assert totals(frame, "params", "weight_bytes", "packed_bytes") == (64, 64 + 5 * 8, 64 + 4 * 8)
    assert row(frame, "1").shared_with == "0"


def test_a_float_embedding_tied_to_a_fake_quantized_head_packs_apart_from_it():
    model = nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 64, bias=False))
    model[1].weight = model[0].weight
    params, held, packed, _ = sizes(torchao_qat()(model))
    assert (params, held, packed) == (WEIGHTS, 4 * WEIGHTS, 4 * WEIGHTS + WEIGHTS // 2 + 4 * GROUPS)


def test_an_exported_graph_is_unknown_before_and_after_conversion():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
    x = torch.randn(2, 256)
    exported = torch.export.export(linear(), (x,)).module()
    prepared = pt2e.prepare_qat_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    if not any(hasattr(module, "fake_quant_enabled") for module in prepared.modules()):
        pytest.skip("with this torch, torchao leaves the graph without quantizers")
    prepared(x)
    assert sizes(prepared)[2] is None
    assert sizes(pt2e.convert_pt2e(prepared))[2] is None
