import pytest
import torch
from torch import nn

import nbsize
from nbsize.records import notes
from tests.quantization import oracle
from tests.quantization.models import row, sizes, totals

qnn = pytest.importorskip("brevitas.nn")
quant = pytest.importorskip("brevitas.quant")
enums = pytest.importorskip("brevitas.inject.enum")
floats = pytest.importorskip("brevitas.quant.float_quant_ocp")
mx = pytest.importorskip("brevitas.quant.mx_quant_ocp")
espcn = pytest.importorskip("brevitas_examples.super_resolution.models.espcn")

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS, BIAS = 16_384, 256


def layer(**settings):
    return qnn.QuantLinear(256, 64, **settings)


@pytest.mark.parametrize(
    "bits", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 8, 16))]
)
def test_quant_espcn(bits):
    frame = nbsize.frame(espcn.QuantESPCN(weight_bit_width=bits, act_bit_width=bits))
    assert totals(frame, "weight_bytes", "packed_bytes", "scale_bytes") == (
        274_892,
        16_440 + 6_912 * bits + 24,
        4 * (161 + 5),
    )
    # Four convolutions, 160 biases, and batch norm's weights and biases.
    assert frame.params.sum() == 55_296 + 12_576 + 160 + 2 * 160
    assert [row(frame, f"conv{i}").bits for i in (1, 2, 3)] == [8, bits, bits]
    assert len(frame) < 20
    assert not notes.reasons(frame)


def test_quant_espcn_is_left_as_it_was():
    model = espcn.QuantESPCN(weight_bit_width=4, act_bit_width=4)
    before = oracle.fingerprint(model)
    nbsize.frame(model, torch.rand(2, 3, 16, 16))
    assert oracle.fingerprint(model) == before


@pytest.mark.parametrize(
    ("settings", "bits", "scales"),
    [
        ({"weight_bit_width": 3}, 3, 4),
        ({"weight_quant": quant.Int8WeightPerChannelFloat}, 8, 4 * 64),
        ({"weight_quant": quant.ShiftedUint8WeightPerChannelFloat, "weight_bit_width": 4}, 4, 288),
        (
            {
                "weight_quant": quant.ShiftedUint8WeightPerChannelFloat,
                "weight_quantize_zero_point": False,
            },
            8,
            512,
        ),
        (
            {
                "weight_quant": quant.shifted_scaled_int.ShiftedUint8WeightGroupQuantFloat,
                "weight_group_size": 32,
            },
            8,
            5 * 512,
        ),
        ({"weight_quant": quant.SignedBinaryWeightPerTensorConst}, 1, 4),
        ({"weight_quant": quant.SignedTernaryWeightPerTensorConst}, 2, 4),
        ({"weight_quant": floats.Fp8e4m3OCPWeightPerChannelFloat}, 8, 4 * 64),
        (
            {
                "weight_quant": mx.MXFloat8e4m3Weight,
                "weight_bit_width": 4,
                "weight_exponent_bit_width": 2,
                "weight_mantissa_bit_width": 1,
            },
            4,
            512,
        ),
        ({"weight_quant": mx.MXInt8Weight}, 8, 512),
        ({"input_quant": quant.Int8ActPerTensorFloat}, 8, 4 + 4),
        ({"output_quant": quant.ShiftedUint8ActPerTensorFloat}, 8, 4 + 5),
        ({"input_quant": mx.MXInt8Act, "input_group_dim": 1}, 8, 4),
        (
            {
                "weight_quant": quant.Int8AccumulatorAwareWeightQuant,
                "input_quant": quant.Int8ActPerTensorFloat,
            },
            8,
            4 * 64 + 4,
        ),
        ({"weight_quant": None}, 32, 0),
    ],
)
def test_weight_and_activation_quantizers(settings, bits, scales):
    frame = nbsize.frame(layer(**settings), torch.randn(2, 256))
    assert row(frame, "(model)").bits == bits
    assert totals(frame, "params", "packed_bytes", "scale_bytes") == (
        WEIGHTS + 64,
        WEIGHTS * bits // 8 + BIAS + scales,
        scales,
    )
    assert not notes.reasons(frame)


def test_a_bias_scaled_by_the_input_has_no_scale_of_its_own():
    model = layer(bias_quant=quant.Int16Bias, input_quant=quant.Int8ActPerTensorFloat)
    assert sizes(model)[2:] == (WEIGHTS + 2 * 64 + 8, 8)


def test_a_bias_with_its_own_scale():
    model = layer(bias_quant=quant.Int8BiasPerTensorFloatInternalScaling)
    assert sizes(model)[2:] == (WEIGHTS + 64 + 8, 8)


def test_a_learned_width_is_the_one_it_has_now():
    model = layer(weight_bit_width_impl_type=enums.BitWidthImplType.PARAMETER)
    offset = model.weight_quant.tensor_quant.msb_clamp_bit_width_impl.bit_width_offset
    offset.data -= 2.9
    assert model.quant_weight().bit_width == 5
    assert row(nbsize.frame(model), "(model)").bits == 5


def test_a_disabled_quantizer_leaves_floats():
    model = layer()
    model.weight_quant.disable_quant = True
    assert sizes(model)[2:] == (4 * WEIGHTS + BIAS, 0)


def test_a_meta_model_has_its_declared_width():
    model = layer(weight_bit_width=4).to("meta")
    assert sizes(model)[2:] == (WEIGHTS // 2 + BIAS + 4, 4)


def test_precision_narrows_the_bias():
    scale = layer().to(torch.bfloat16).quant_weight().scale.nbytes
    assert sizes(layer(), precision="bf16-true")[2:] == (WEIGHTS + 2 * 64 + scale, scale)


def test_a_shared_quantizer_counts_once_and_takes_no_weights():
    first = qnn.QuantLinear(8, 16, bias=False)
    second = qnn.QuantLinear(16, 4, bias=False, weight_quant=first.weight_quant)
    frame = nbsize.frame(nn.Sequential(first, second), torch.randn(2, 8))
    first, second = row(frame, "0"), row(frame, "1")
    assert (first.params, first.packed_bytes, first.grad_bytes) == (128, 128 + 4, 4 * 128)
    assert (second.params, second.packed_bytes, second.grad_bytes) == (64, 64, 4 * 64)


def test_a_learned_scale_trains_on_its_layer_without_being_a_param():
    scaling = {"scaling_impl_type": enums.ScalingImplType.PARAMETER, "scaling_init": 1.0}
    model = nn.Sequential(nn.Linear(8, 8), qnn.QuantReLU(**scaling))
    frame = nbsize.frame(model, torch.randn(2, 8))
    relu = row(frame, "1")
    assert (relu.params, relu.param_bytes, relu.grad_bytes) == (0, 4, 4)
    # Two moments and a step counter.
    assert relu.optimizer_bytes == 12
    assert relu.output_bytes == 2 * 8 * 4
    assert row(frame, "(model)").activation_bytes == 0


def test_a_quant_tensor_is_described_by_its_value():
    model = nn.Sequential(qnn.QuantIdentity(return_quant_tensor=True), layer())
    first = row(nbsize.frame(model, torch.randn(2, 256)), "0")
    assert (first.output_shape, first.output_bytes) == ("(2, 256)", 2 * 256 * 4)


@pytest.mark.slow
def test_a_recurrent_layer_before_and_after_its_first_call():
    model = qnn.QuantLSTM(8, 16, bias_quant=None, weight_bit_width=4)
    weights, biases = 4 * 16 * (8 + 16), 4 * 16
    for _ in range(2):
        frame = nbsize.frame(model, torch.randn(3, 2, 8))
        params, packed, scales = totals(frame, "params", "packed_bytes", "scale_bytes")
        assert (params, packed - scales) == (weights + biases, weights // 2 + 4 * biases)
        model(torch.randn(3, 2, 8))


def test_a_computed_weight_is_unknown():
    model = layer()
    nn.utils.parametrize.register_parametrization(model, "weight", nn.Identity())
    frame = nbsize.frame(model, mode="weights")
    assert totals(frame, "params", "packed_bytes") == (WEIGHTS + 64, None)
    assert "computed from other tensors" in notes.reasons(frame)["quantization"]
