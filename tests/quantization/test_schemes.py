"""What must hold for every scheme: sizes, activations, and a model that is left as it was."""

from itertools import product

import pytest
import torch

import nbsize
from nbsize.records import notes
from tests.quantization import oracle
from tests.quantization.models import INPUTS, SCHEMES, linear, mlp, row, totals

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS, ROWS, BIAS = 16_384, 64, 256
#: Scheme: bits, bytes held besides the bias, packed bytes of scales and zero points.
EXPECTED = {
    "ao dynamic": (8, WEIGHTS, 8),
    "ao dynamic float16": (16, 2 * WEIGHTS, 0),
    # Double scales and int64 zero points by row; the stub and the layer each scale an output.
    "ao static": (8, WEIGHTS + 16 * ROWS + 12, 8 * ROWS + 2 * 5),
    "torchao int8": (8, WEIGHTS + 5 * ROWS, 4 * ROWS),
    "torchao float8": (8, WEIGHTS + 4 * ROWS, 4 * ROWS),
    # A byte for each value, and a scale and a zero point for each of 512 groups.
    "torchao int4": (4, WEIGHTS + 5 * 512, 4 * 512),
    # 256 int8 scales, their mean and two factors, and a table of 16.
    "torchao nf4": (4, WEIGHTS // 2 + 332, 256 + 4 + 8 + 64),
    "torchao qat": (4, 4 * WEIGHTS, 4 * 512),
    # 256 one-byte scales, their own scale and offset, and tables of 16 and 256.
    "bnb nf4": (4, WEIGHTS // 2 + 1352, 256 + 4 + 4 + 64 + 1024),
    "bnb fp4": (4, WEIGHTS // 2 + 1088, 4 * 256 + 64),
    "bnb int8": (8, WEIGHTS + 4 * ROWS, 4 * ROWS),
    "quanto int8 unfrozen": (8, 4 * WEIGHTS + 8, 4 * ROWS + 8),
    "quanto int8": (8, WEIGHTS + 4 * ROWS + 8, 4 * ROWS + 8),
    "quanto int4 unfrozen": (4, 4 * WEIGHTS + 8, 8 * 128 + 8),
    "quanto int4": (4, WEIGHTS // 2 + 8 * 128 + 8, 8 * 128 + 8),
    "compressed-tensors": (4, WEIGHTS // 2 + 4 * 128 + 16, 4 * 128),
    "compressed-tensors uncompressed": (4, 4 * WEIGHTS + 5 * 128, 4 * 128),
}
CANNOT_TRAIN = {"ao dynamic", "ao dynamic float16", "ao static", "compressed-tensors"}

every_scheme = pytest.mark.parametrize("name", SCHEMES, indirect=True)
#: `make test` runs the costlier checks on one scheme of each library.
ONE_OF_EACH = {
    "ao static",
    "torchao int4",
    "bnb nf4",
    "quanto int8",
    "brevitas",
    "compressed-tensors",
}


def case(name, *more):
    return pytest.param(name, *more, marks=() if name in ONE_OF_EACH else pytest.mark.slow)


every_scheme_mostly_slow = pytest.mark.parametrize(
    "name", [case(name) for name in SCHEMES], indirect=True
)


@pytest.fixture
def name(request):
    if request.param.startswith("quanto"):
        request.getfixturevalue("quanto_without_compiler")
    return request.param


@pytest.mark.parametrize("scheme", EXPECTED)
def test_sizes_of_one_linear_layer(scheme):
    bits, held, scales = EXPECTED[scheme]
    frame = nbsize.frame(SCHEMES[scheme](linear()), mode="weights")
    layer = frame[frame.params > 0].squeeze()
    assert (layer.params, layer.bits) == (WEIGHTS + ROWS, bits)
    assert (layer.weight_shape, layer.bias_shape) == ("(64, 256)", "(64,)")
    assert totals(frame, "weight_bytes", "packed_bytes", "scale_bytes") == (
        held + BIAS,
        WEIGHTS * bits // 8 + scales + BIAS,
        scales,
    )
    assert frame.filter(like="bytes_").sum().sum() == held + BIAS
    assert not notes.reasons(frame)


@every_scheme
def test_internals_are_not_layers(name):
    frame = nbsize.frame(SCHEMES[name](mlp()), mode="weights")
    assert frame.depth.max() == 1
    assert frame.params.sum() == 256 * 128 + 128 + 128 * 64 + 64


@every_scheme_mostly_slow
def test_the_model_is_left_as_it_was(name):
    model, untouched, x = SCHEMES[name](mlp()), SCHEMES[name](mlp()), torch.randn(4, INPUTS)
    before = oracle.fingerprint(model)
    nbsize.frame(model, x)
    nbsize.frame(model, precision="bf16-mixed")
    nbsize.tensors(model)
    assert oracle.fingerprint(model) == before
    assert (model(x) - untouched(x)).abs().max() == 0


@every_scheme
def test_sizes_survive_a_real_forward(name):
    model = SCHEMES[name](mlp())
    before = nbsize.frame(model, mode="weights")
    model(torch.randn(4, INPUTS))
    after = nbsize.frame(model, mode="weights")
    assert totals(after, "params", "packed_bytes") == totals(before, "params", "packed_bytes")


@pytest.mark.parametrize(
    ("name", "batch"),
    # The case that is left out is a known miss, and has the next test to itself.
    [case(*item) for item in product(SCHEMES, [8, 1024]) if item != ("quanto int4 unfrozen", 8)],
    indirect=["name"],
)
def test_inference_peak_matches_the_allocator(name, batch):
    model, x = SCHEMES[name](mlp()), torch.randn(batch, INPUTS)
    peak, weights = totals(
        nbsize.frame(model, x, mode="eval"), "inference_peak_bytes", "weight_bytes"
    )
    assert peak - weights == pytest.approx(oracle.inference_peak(model, x), rel=0.02)


def test_the_weight_that_unfrozen_quanto_packs_in_each_call_is_missed(quanto_without_compiler):
    """quanto packs only a plain ``torch.Tensor``, which a weightless tensor is not."""
    model, x = SCHEMES["quanto int4 unfrozen"](mlp()), torch.randn(8, INPUTS)
    peak, weights = totals(
        nbsize.frame(model, x, mode="eval"), "inference_peak_bytes", "weight_bytes"
    )
    assert oracle.inference_peak(model, x) - (peak - weights) == INPUTS * 128 // 2


@every_scheme_mostly_slow
def test_training_peak_matches_the_allocator(name):
    model, x = SCHEMES[name](mlp()), torch.randn(1024, INPUTS)
    frame = nbsize.frame(model, x, loss="sum")
    peak, weights = totals(frame, "train_peak_bytes", "weight_bytes")
    if name in CANNOT_TRAIN:
        assert peak is None
        assert "requires grad" in notes.reasons(frame)["training"]
    else:
        assert peak - weights == pytest.approx(oracle.training_peak(model, x), rel=0.02)


@every_scheme_mostly_slow
def test_a_batch_far_larger_than_memory(name):
    batch = 2**28
    frame = nbsize.frame(SCHEMES[name](mlp()), batch_size=batch, mode="eval")
    assert row(frame, "(model)").output_shape == f"({batch}, 64)"
    assert frame.inference_peak_bytes.sum() > batch * INPUTS * 4


@pytest.mark.parametrize("scheme", ["torchao nf4", "quanto int8", "bnb int8", "bnb nf4"])
def test_measuring_runs_a_copy(scheme):
    model = SCHEMES[scheme](mlp())
    before = oracle.fingerprint(model)
    assert nbsize.measure(model, batch_size=1024).ratio.tolist() == pytest.approx([1, 1], abs=0.02)
    assert oracle.fingerprint(model) == before
