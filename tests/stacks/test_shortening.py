"""Tracing four blocks of a deep stack must give every event that a full trace gives."""

from unittest import mock

import pytest
import torch
from torch import nn

import nbsize
from nbsize.introspect.private_api import STACKS
from tests.architectures import DECODER, llama, transformer
from tests.stacks import models
from tests.stacks.comparing import Outcome, assert_same, counting, full_traces

X = torch.rand(1, 4, models.WIDTH)
BOTH_SHORTENED = Outcome(shortened=2)


@pytest.mark.parametrize("device", ["cpu", "H100", "mps"])
def test_blocks_that_are_alike_are_left_out(device):
    assert assert_same(models.Stack(), X, device=device) == BOTH_SHORTENED


def test_a_shortened_trace_has_every_block_by_hand_arithmetic():
    with counting() as outcome:
        frame = nbsize.frame(models.Stack(depth=20), X, mode="train").set_index("layer")
    assert outcome.shortened
    weights = 4 * (8 * 32 + 32)
    for block in range(20):
        up = frame.loc[f"blocks.{block}.up"]
        assert up["grad_bytes"] == weights
        # Two moments, and a count of steps each for the weight and the bias.
        assert up["optimizer_bytes"] == 2 * weights + 2 * 4
        assert up["activation_bytes"] == 4 * 32 * 4


@pytest.mark.parametrize("difference", models.DIFFERING)
def test_a_block_that_differs_is_not_taken_for_the_others(difference):
    outcome = assert_same(models.DIFFERING[difference](), X, mode="train")
    assert not outcome.errors


@pytest.mark.slow
@pytest.mark.parametrize("odd", [4, 0, 1, 3, 7, 8])
def test_the_block_that_differs_may_be_a_traced_one(odd):
    with mock.patch.object(models, "ODD", odd):
        for build in models.DIFFERING.values():
            assert not assert_same(build(), X, mode="train").errors


@pytest.mark.parametrize("difference", ["a temporary freed late", "a tensor kept", "autocast"])
def test_inference_sees_a_block_that_differs(difference):
    assert assert_same(models.DIFFERING[difference](), X, mode="eval").doubts


def test_two_kinds_that_take_turns_repeat_as_a_pair():
    model = models.Stack(lambda block, hidden, _: hidden.exp() if block.odd else hidden, depth=15)
    for block in model.blocks:
        block.odd = bool(block.index % 2)
    assert assert_same(model, X) == BOTH_SHORTENED


def test_an_output_that_no_block_reads_is_held_while_the_next_block_runs():
    assert assert_same(models.HoldsOutputs(), X) == BOTH_SHORTENED


def test_each_of_two_stacks_is_shortened():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = models.Stack()
            self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 8)

        def forward(self, x):
            return self.decoder(x * 2, self.encoder(x))

    assert assert_same(Decoder(), X, accumulation_steps=2) == BOTH_SHORTENED


def test_a_rate_of_stochastic_depth_may_differ():
    def dropped(block, hidden, shared):
        kept = 1 - block.index / 100
        return hidden * hidden.new_empty(1, 1, 1).bernoulli_(kept).div_(kept)

    assert assert_same(models.Stack(dropped), X) == BOTH_SHORTENED


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, models.StackingOptimizer])
def test_an_optimizer_that_joins_parameters_sees_them_all(optimizer):
    assert assert_same(models.Stack(), X, optimizer=optimizer, mode="train").doubts


def test_a_backward_that_fails_in_one_block_still_fails():
    def overwrites_its_input(block, x, shared):
        output = block(x, shared)
        x.add_(1)
        return output

    model = models.around_one_block(overwrites_its_input)
    frame = nbsize.frame(model, X)
    assert frame["train_peak_bytes"].isna().all()
    with full_traces():
        assert nbsize.frame(model, X).attrs == frame.attrs


def test_a_model_that_catches_everything_cannot_hide_a_difference():
    def carries_on(block, x, shared):
        try:
            return block(x, shared)
        except BaseException:
            return x

    model = models.DIFFERING["a branch on the index"]()
    model.between = carries_on
    assert assert_same(model, X, mode="eval").doubts


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_under_fsdp_a_block_with_a_hook_of_its_own_is_traced():
    assert assert_same(models.Stack(), X, parallel="fsdp=2", mode="train").shortened
    hooked = models.altered(
        lambda block, model: block.register_forward_hook(lambda layer, args, out: out * 2)
    )
    assert assert_same(hooked, X, parallel="fsdp=2", mode="train") == Outcome()


def test_a_step_of_the_users_is_traced_in_full():
    outcome = assert_same(models.Stack(), X, step=lambda model, x: model(x).sum())
    assert outcome == Outcome()


def test_a_search_tries_the_shortcut_only_once_on_blocks_that_differ():
    with counting() as outcome:
        nbsize.max_batch_size(models.DIFFERING["a branch on the index"](), X, memory="1MiB")
    assert (outcome.shortened, len(outcome.doubts)) == (0, 1)


def test_no_stand_in_is_left_in_a_librarys_cache():
    def uses_a_cache(block, hidden, shared):
        nn.functional.by_block[block.index] = scale = torch.ones(1)
        return hidden * scale

    # A twin has no copy of torch's own globals.
    with mock.patch.object(nn.functional, "by_block", {}, create=True), counting() as outcome:
        nbsize.frame(models.Stack(uses_a_cache), X, mode="eval")
        assert nn.functional.by_block == {}
    assert outcome != Outcome()


def test_a_torch_without_a_private_name_traces_every_block():
    with mock.patch.object(STACKS, "missing", ["torch._C._get_cudnn_enabled"]):
        assert assert_same(models.Stack(), X) == Outcome()


@pytest.mark.slow
def test_a_llama_is_shortened_under_each_option():
    with torch.device("meta"):
        model = llama(num_hidden_layers=8)
    assert assert_same(model, input_size=(2, 16)) == BOTH_SHORTENED
    for options in (
        {"precision": "bf16-mixed", "accumulation_steps": 2},
        {"checkpointing": True, "loss_chunks": 2},
        {"checkpointing": ["*.layers.[0-6]"], "optimizer": "adamw_8bit"},
        {"lora": 4, "quantize": "nf4"},
        {"parallel": "ddp=2,fsdp=2", "precision": "bf16-mixed"},
        {"kernels": "liger"},
    ):
        outcome = assert_same(model, input_size=(2, 16), mode="train", **options)
        assert outcome == Outcome(shortened=1), options


@pytest.mark.slow
def test_sliding_windows_and_a_dense_first_layer():
    windows = ["sliding_attention", "full_attention"] * 7
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    with torch.device("meta"):
        gemma = transformer(
            "Gemma2ForCausalLM",
            **DECODER | {"num_hidden_layers": 14, "layer_types": windows, "sliding_window": 8},
            use_cache=False,
        )
        deepseek = transformer(
            "DeepseekV3ForCausalLM", num_hidden_layers=8, first_k_dense_replace=1, **experts
        )
    for model in (gemma, deepseek.bfloat16()):
        assert assert_same(model, input_size=(2, 16), device="H100") == BOTH_SHORTENED
