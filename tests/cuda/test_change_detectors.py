"""Rules that only a GPU could confirm, restated so that none changes by accident.

These tests are no evidence that a rule is right: the rule and the expected value have one source.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nbsize
from tests.awkward_models import Net
from tests.support import cell, notes_of

FUSED_ATTENTION = {
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
}


def on_cuda(model, *inputs, **options):
    return nbsize.frame(model, *inputs, device="cuda", **options)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "flash"),
        ({"size": 20}, "flash"),
        ({"kv_heads": 2, "enable_gqa": True}, "flash"),
        ({"dtype": torch.float32}, "efficient"),
        ({"masked": True}, "efficient"),
        ({"size": 264}, "efficient"),
        ({"kv_length": 32, "is_causal": True}, "efficient"),
        ({"size": 20, "masked": True}, "math"),
        ({"dtype": torch.float32, "size": 6}, "math"),
        ({"dtype": torch.float64}, "math"),
        ({"kv_batch": 1}, "math"),
        ({"kv_heads": 1}, "flash" if torch.__version__ >= "2.14" else "math"),
        ({"kv_heads": 1, "masked": True}, "efficient" if torch.__version__ >= "2.14" else "math"),
        (
            {"dtype": torch.float32, "kv_heads": 2, "enable_gqa": True},
            "efficient" if torch.__version__ >= "2.14" else "math",
        ),
    ],
)
def test_the_choice_of_attention_kernel(changes, expected):
    assert attention_kernels(**changes) == [expected]


def attention_kernels(
    size=64, dtype=torch.bfloat16, kv_batch=2, kv_heads=8, kv_length=16, masked=False, **flags
):
    def run(m, query, key):
        mask = query.new_zeros(16, kv_length) if masked else None
        return F.scaled_dot_product_attention(query, key, key, mask, **flags)

    query = torch.ones(2, 8, 16, size, dtype=dtype)
    key = torch.ones(kv_batch, kv_heads, kv_length, size, dtype=dtype)
    ops = nbsize.timeline(Net(run), query, key, device="cuda", mode="eval")["op"]
    kernels = FUSED_ATTENTION | {"_safe_softmax": "math"}
    return [kernels[op] for op in ops if op in kernels]


def test_rms_norm_keeps_no_intermediates():
    frame = on_cuda(nn.RMSNorm(64), input_size=(10, 64), loss="sum")
    assert cell(frame, "(model)", "saved_bytes") <= 2 * 10 * 4


@pytest.mark.parametrize(("cell_type", "reserve"), [(nn.LSTM, 736_000_000), (nn.GRU, 864_000_000)])
def test_cudnns_reserve_space_is_what_its_estimate_was_fitted_to(cell_type, reserve):
    frame = on_cuda(cell_type(123, 320, 4, device="meta"), input_size=(1000, 25, 123), loss="sum")
    output, states = 1000 * 25 * 320 * 4, 4 * 25 * 320 * 4 * (1 + (cell_type is nn.LSTM))
    assert cell(frame, "(model)", "saved_bytes") == reserve + output + states
    assert "recurrent layers is an estimate" in notes_of(frame)["assumptions"]


def test_a_cublas_workspace_for_each_thread_that_multiplies():
    workspaces = on_cuda(nn.Linear(8, 4)).size_report.peak()["workspace_bytes"]
    assert workspaces.tolist() == [2 * 8_519_680, 8_519_680]
    without = on_cuda(nn.LayerNorm(8), torch.rand(2, 8)).size_report.peak()["workspace_bytes"]
    assert without.tolist() == [0, 0]


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float16, 0), (torch.bfloat16, 1)])
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_widens_float16_without_a_copy(function, dtype, copies):
    model = Net(lambda m, x: function(x, -1, dtype=torch.float32))
    frame = on_cuda(model, torch.ones(10, 100, dtype=dtype), mode="eval")
    assert frame["activation_bytes"].sum() == (1 + copies) * 10 * 100 * 4


def test_softmaxs_backward_holds_a_product_beside_its_result():
    model = nn.Sequential(nn.Linear(2, 100), nn.Softmax(-1))
    timeline = nbsize.timeline(model, input_size=(10, 2), device="cuda", loss="sum").set_index("op")
    # The loss's own gradient is the other four bytes.
    assert timeline.loc["_softmax_backward_data", "temporary_bytes"] == 2 * 10 * 100 * 4 + 4
