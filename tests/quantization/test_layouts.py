"""Layouts that are known without their libraries, and those that are not known at all."""

import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

import nbsize
from nbsize.records import notes
from tests.quantization.models import compressed_tensors, linear, row, sizes, totals

pytestmark = pytest.mark.filterwarnings("ignore")

INPUTS, OUTPUTS, GROUPS = 256, 64, 2
WEIGHTS = INPUTS * OUTPUTS


def module(buffers, **attributes):
    made = nn.Module()
    vars(made).update(attributes)
    for name, (shape, dtype) in buffers.items():
        made.register_buffer(name, torch.zeros(shape, dtype=dtype))
    return made


def companions(bits):
    return {
        "qzeros": ((GROUPS, OUTPUTS * bits // 32), torch.int32),
        "scales": ((GROUPS, OUTPUTS), torch.float16),
        "bias": ((OUTPUTS,), torch.float16),
    }


def gptq(bits, declared_bits=None):
    """The buffers and attributes of AutoGPTQ's ``QuantLinear``."""
    buffers = {
        "qweight": ((INPUTS * bits // 32, OUTPUTS), torch.int32),
        "g_idx": ((INPUTS,), torch.int32),
    }
    return module(
        buffers | companions(bits),
        bits=declared_bits or bits,
        infeatures=INPUTS,
        outfeatures=OUTPUTS,
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits):
    scales = GROUPS * OUTPUTS * (16 + bits) // 8
    held = WEIGHTS * bits // 8 + scales + 2 * OUTPUTS + 4 * INPUTS
    layer = row(nbsize.frame(gptq(bits), mode="weights"), "(model)")
    assert (layer.params, layer.trainable_params, layer.bits) == (WEIGHTS + OUTPUTS, 0, bits)
    assert (layer.weight_bytes, layer.packed_bytes, layer.scale_bytes) == (held, held, scales)
    assert layer.weight_shape == "(64, 256)"


def test_awq():
    buffers = {"qweight": ((INPUTS, OUTPUTS // 8), torch.int32)} | companions(4)
    model = module(buffers, w_bit=4, in_features=INPUTS, out_features=OUTPUTS)
    held = WEIGHTS // 2 + 320 + 2 * OUTPUTS
    assert sizes(model) == (WEIGHTS + OUTPUTS, held, held, 320)


@pytest.mark.parametrize(
    ("preset", "bits", "scales"),
    [
        ("W4A16_ASYM", 4, 4 * 128 + 128 // 2),
        ("W8A8", 8, 4 * 64),
        ("FP8", 8, 4 + 4),
        ("NVFP4A16", 4, 1024 + 4),
    ],
)
@pytest.mark.parametrize("compressed", [False, True])
def test_compressed_tensors(preset, bits, scales, compressed):
    params, _, packed, scale_bytes = sizes(
        compressed_tensors(preset, compressed=compressed)(linear())
    )
    assert (params, packed, scale_bytes) == (
        WEIGHTS + 64,
        WEIGHTS * bits // 8 + 256 + scales,
        scales,
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_scales_of_a_layer_written_by_hand_are_not_params(dtype):
    model = nn.Linear(INPUTS, OUTPUTS, bias=False)
    model.weight = nn.Parameter(torch.zeros(OUTPUTS, INPUTS, dtype=dtype), requires_grad=False)
    model.weight_scale = nn.Parameter(torch.ones(OUTPUTS))
    assert sizes(model) == (WEIGHTS, WEIGHTS + 256, WEIGHTS + 256, 256)


@pytest.mark.parametrize(
    ("model", "held"),
    [
        (gptq(4, declared_bits=8), 8192 + 320 + 128 + 1024),
        (module({"weight": ((64, 128), torch.uint8)}, in_features=256, out_features=64), 8192),
        (module({"W_q": ((32, 256), torch.uint8)}), 8192),
        (module({"codes": ((64, 32), torch.int16), "codebooks": ((16, 8), torch.half)}), 4352),
    ],
)
def test_an_unrecognised_layout_is_unknown(model, held):
    frame = nbsize.frame(nn.Sequential(nn.Linear(2, 2), model), mode="weights")
    layer = row(frame, "1")
    assert layer.weight_bytes == held
    assert layer[["params", "bits", "packed_bytes", "scale_bytes", "weight_shape"]].isna().all()
    assert notes.reasons(frame)["quantization"].startswith("1 (Module): the layout of")
    assert row(frame, "0").packed_bytes == 24


def test_integer_tables_are_not_mistaken_for_weights():
    model = nn.Linear(4, 4)
    model.register_buffer("relative_position_index", torch.zeros(4, 4, dtype=torch.int32))
    model.register_buffer("weight_mask", torch.zeros(4, 4, dtype=torch.uint8))
    model.register_buffer("scale", torch.ones(()))
    assert sizes(model) == (20, 164, 164, 0)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, shape, payload):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)

    def __init__(self, shape, payload):
        self.payload = payload

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return Wrapper(args[0].shape, args[0].payload)


def wrapped(payload):
    model = nn.Linear(INPUTS, OUTPUTS, bias=False)
    model.weight = nn.Parameter(Wrapper((OUTPUTS, INPUTS), payload), requires_grad=False)
    return model


def test_an_unknown_subclass_is_sized_by_its_inner_tensors():
    frame = nbsize.frame(wrapped(torch.zeros(5000, dtype=torch.uint8)), mode="weights")
    assert totals(frame, "params", "weight_bytes", "packed_bytes") == (WEIGHTS, 5000, None)
    assert "Wrapper" in notes.reasons(frame)["quantization"]


def test_a_subclass_around_floats_is_not_quantized():
    assert sizes(wrapped(torch.zeros(OUTPUTS, INPUTS))) == (WEIGHTS, 4 * WEIGHTS, 4 * WEIGHTS, 0)


@pytest.mark.slow
def test_no_quantization_library_is_imported():
    script = (
        "import sys, torch, nbsize; nbsize.frame(torch.nn.Linear(2, 2), mode='weights');"
        "print({'brevitas', 'bitsandbytes', 'torchao', 'optimum', 'compressed_tensors'}"
        " & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == "set()"


def test_constants_that_a_library_caches_during_a_trace_still_work():
    @functools.cache
    def limit():
        return torch.tensor(2.0) ** 3 - 1

    class Clamp(nn.Module):
        def forward(self, x):
            return torch.minimum(x, limit())

    model, x = Clamp(), torch.tensor([5.0, 9.0])
    nbsize.frame(model, x)
    assert model(x).tolist() == [5.0, 7.0]
