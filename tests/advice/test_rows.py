"""A row's code is run on a model from ``from_pretrained``, and torch's allocator measures it."""

import importlib.util
import re
import shlex
import sys

import pytest
import torch
from torch import nn

import nbsize
from nbsize.advice import snippets
from tests.advice.test_code import advised, backward, run
from tests.parallel.models import llama
from tests.plain_loop import allocator_peak, held_bytes
from tests.slow_cases import quick_first

pytestmark = pytest.mark.usefixtures("without_native_bfloat16")

TOKENS = torch.arange(2 * 16).view(2, 16)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """With so few tokens, the weights, the adapters and their state decide the peak."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    model = llama(**sizes, num_attention_heads=2, num_key_value_heads=2, num_hidden_layers=2)
    model.save_pretrained(folder)
    return lambda dtype, **settings: type(model).from_pretrained(folder, dtype=dtype, **settings)


def weight_bytes(model):
    tensors = [*model.parameters(), *model.buffers()]
    for parameter in model.parameters():
        if state := getattr(parameter, "quant_state", None):
            tensors += [state.absmax, state.code]
    # Each on its own, since loaded weights may be views of one mapped file.
    return sum(held_bytes(item.detach().clone()) for item in tensors)


def real_peak(code, model, *, trains, mixed=None):
    script = run(code, model)
    model = script["model"].train(trains)
    for layer in model.modules():
        # With AVX512-BF16, bitsandbytes would repack the weights for a kernel of its own.
        layer.support_avx512bf16_for_cpu = False
    if mixed and snippets.WITHOUT_MIXED_PRECISION not in code:
        model.forward = torch.autocast("cpu", mixed)(model.forward)

    def train():
        trained = [item for item in model.parameters() if item.requires_grad]
        optimizer = script.get("optimizer") or torch.optim.AdamW(trained)
        for _ in range(2):
            outputs = backward(script, TOKENS)
            optimizer.step()
            optimizer.zero_grad()
            del outputs

    def infer():
        with torch.no_grad():
            model(TOKENS)

    return weight_bytes(model) + allocator_peak(train if trains else infer)


def row_and_real_peak(load, dtype, kinds, **given):
    pytest.importorskip("peft")
    if "quantize" in kinds or "optimizer:1" in kinds:
        pytest.importorskip("bitsandbytes")
    given = {"mode": "train", **given}
    trains, precision = given["mode"] == "train", given.get("precision", "")
    options, code = advised(load(dtype), kinds, TOKENS, **given)
    frame = nbsize.frame(load(dtype), TOKENS, **given | options)
    row = frame["train_peak_bytes" if trains else "inference_peak_bytes"].sum(skipna=False)
    # The script as it was before the advice.
    model = load(torch.bfloat16 if precision == "bf16-true" else dtype)
    mixed = torch.bfloat16 if precision == "bf16-mixed" else None
    return row, real_peak(code, model, trains=trains, mixed=mixed)


@pytest.fixture(autouse=True)
def own_overrides(monkeypatch):
    """The code for 8-bit AdamW leaves its overrides in a singleton."""
    if importlib.util.find_spec("bitsandbytes"):
        monkeypatch.setattr("bitsandbytes.optim.GlobalOptimManager._instance", None)


@quick_first(
    1,
    ("dtype", "kinds", "given"),
    [
        ("bfloat16", "quantize", {}),
        ("bfloat16", "quantize checkpointing loss batch optimizer", {}),
        ("bfloat16", "quantize", {"precision": "bf16-mixed"}),
        ("float16", "quantize", {}),
        ("float32", "quantize precision:0", {}),
        ("float32", "quantize precision:1", {}),
        ("float32", "lora", {"precision": "bf16-true"}),
        ("bfloat16", "lora", {}),
        ("float32", "optimizer:1 precision:1 batch", {}),
        ("float32", "precision", {"precision": "bf16-mixed"}),
        ("float32", "quantize:1 precision", {"mode": "eval"}),
    ],
)
def test_the_row_has_the_peak_of_its_code(load, dtype, kinds, given):
    row, real = row_and_real_peak(load, getattr(torch, dtype), kinds, **given)
    assert row == pytest.approx(real, rel=0.02)


def test_loading_again_keeps_the_attention_and_the_checkpointing(load):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    model = load(torch.bfloat16, attn_implementation="eager")
    model.activation_checkpointing_enable()
    loaded = run(advised(model, "quantize", TOKENS)[1], model)["model"]
    assert loaded.config._attn_implementation == "eager"
    assert loaded.is_activation_checkpointing


@pytest.mark.slow
def test_adapters_of_the_users_own_are_kept_in_the_rows_dtype(load):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    for dtype, kinds in [(torch.bfloat16, "quantize"), (torch.float32, "precision:1")]:
        options, code = advised(load(dtype), kinds, TOKENS, lora=4)
        assert options["precision"] == "bf16-true"
        assert "autocast_adapter_dtype=False" in code


def test_accumulating_brings_one_part_at_a_time_to_the_device():
    """The row has only a part's inputs on the GPU. The meta device stands for one."""
    batch, seen = torch.ones(8, 4), []
    _, code = advised(nn.Linear(4, 4), "batch", batch, level=2, device="T4")
    model = nn.Linear(4, 4, device="meta")

    def loss(part):
        seen.append((part.device.type, part.untyped_storage().nbytes()))
        return model(part).mean()

    run(code, model)["accumulate"](loss, batch)
    assert seen == [("meta", 2 * 4 * 4)] * 4


@pytest.mark.parametrize(
    ("group", "gpus", "machines", "each"),
    [(2, 8, 1, 8), (8, 16, 2, 8), (2, 12, 2, 6), (4, 12, 3, 4), (1, 1024, 128, 8)],
)
def test_torchrun_starts_as_many_ranks_and_they_meet(group, gpus, machines, each, monkeypatch):
    from torch.distributed import run as torchrun

    # torchrun would set it for the whole process.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    line = re.search("torchrun (.*)", snippets.tensor_parallel_size(group, gpus))[1]
    config, _, _ = torchrun.config_from_args(torchrun.parse_args(shlex.split(line)))
    assert (config.min_nodes, config.max_nodes, config.nproc_per_node) == (machines, machines, each)
    if machines > 1:
        assert (config.rdzv_backend, config.rdzv_endpoint) == ("c10d", "HOST:29400")


def test_on_windows_nothing_rests_on_expandable_segments(monkeypatch):
    from nbsize.advice import single_device
    from nbsize.hardware import allocator_settings

    class Windows:
        platform = "win32"

    model, expandable = nn.Linear(4, 4), "expandable_segments:True"
    if sys.platform != "win32":
        assert advised(model, "allocator", device="T4")[0] == {"allocator": expandable}
    monkeypatch.setattr(single_device, "sys", Windows)
    monkeypatch.setattr(allocator_settings, "sys", Windows)
    with pytest.raises(IndexError):
        advised(model, "allocator", device="T4")
    frame = nbsize.frame(model, device="T4", allocator=expandable)
    assert frame.attrs["nbsize"]["allocator"] == "expandable_segments:False"
