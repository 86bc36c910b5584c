"""The blocks are alike, but other code of the step singles some of them out."""

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.stacks import models
from tests.stacks.comparing import Outcome, assert_same

X = torch.rand(1, 4, models.WIDTH)
MIDDLE = models.DEPTH // 2


class Then(models.Stack):
    """``after(model, output)`` follows the stack."""

    def __init__(self, after, **options):
        super().__init__(**options)
        self.after, self.outputs = after, {}

    def forward(self, x):
        return self.after(self, super().forward(x))


def tapped(after, hooked, kept):
    def hook(block, args, output):
        if block.index in kept:
            model.outputs[block.index] = output

    model = Then(after)
    for index in hooked:
        model.blocks[index].register_forward_hook(hook)
    return model


def adds_the_middle(model, output):
    return output + model.outputs.pop(MIDDLE)


def needs_more_before_letting_go(model, output):
    output = output.repeat(100, 1, 1)
    model.outputs.clear()
    return output


EVERY_BLOCK = range(models.DEPTH)
TAPS = {
    "a hook on the middle block": (adds_the_middle, [MIDDLE], [MIDDLE]),
    "a hook on each traced block": (needs_more_before_letting_go, [0, 1, MIDDLE, 8], EVERY_BLOCK),
    "the middle output kept": (needs_more_before_letting_go, EVERY_BLOCK, [MIDDLE]),
    "all kept, and the middle one read": (adds_the_middle, EVERY_BLOCK, EVERY_BLOCK),
    "the loss on the middle alone": (
        lambda model, _: model.outputs[MIDDLE] * 2,
        *[EVERY_BLOCK] * 2,
    ),
}


@pytest.mark.parametrize("tap", TAPS)
def test_a_tap_on_the_middle_block_is_not_moved_to_the_last_but_one(tap):
    assert not assert_same(tapped(*TAPS[tap]), X).errors


def test_a_tensor_that_is_dropped_after_the_middle_block_is_freed_there():
    def between(block, x, shared):
        if not block.index:
            shared["wide"] = x.detach().repeat(100, 1, 1)
        x = block(x, shared)
        if block.index == MIDDLE:
            del shared["wide"]
        return x

    assert assert_same(models.Stack(between=between), X, mode="eval").doubts


def test_the_first_block_of_a_looped_stack_reads_the_last():
    class Looped(models.Stack):
        def forward(self, x):
            x = self.stem(x)
            for block in [*self.blocks] * 2:
                x = block(x, {})
            return x

    assert assert_same(Looped(), X, mode="eval") == Outcome(shortened=1)


def test_a_value_that_each_block_changes_is_read_in_full():
    class Counting(models.Block):
        def forward(self, x, length):
            return super().forward(x, {}), length + 2

    class Repeats(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Counting(index, models.usual) for index in EVERY_BLOCK)

        def forward(self, x):
            length = torch.ones((), dtype=torch.long)
            for block in self.blocks:
                x, length = block(x, length)
            return x.repeat(int(length), 1, 1)

    assert assert_same(Repeats(), X, mode="eval") == Outcome()


def test_a_buffer_that_a_left_out_block_would_write_is_read_in_full():
    def counts(block, hidden, shared):
        block.seen += 50
        return hidden.sin()

    model = Then(lambda model, x: x.repeat(1 + model.blocks[2].seen.item(), 1, 1), inner=counts)
    for block in model.blocks:
        block.register_buffer("seen", torch.zeros((), dtype=torch.long))
    assert assert_same(model, X, mode="eval").doubts


def test_the_memory_in_use_counts_every_block():
    model = Then(lambda model, x: x.repeat(1 + torch.cuda.memory_allocated() // 100, 1, 1))
    assert assert_same(model, X, mode="train", device="H100").doubts


def joins_gradients(parameters):
    torch.cat([item.grad.flatten() for item in parameters if item.grad is not None])


def test_code_that_skips_missing_gradients_sees_them_all():
    model = models.Stack()
    model.stem.register_full_backward_hook(lambda *_: joins_gradients(model.parameters()))
    assert assert_same(model, X.clone().requires_grad_(), mode="train").doubts


def test_a_hook_on_all_optimizers_sees_the_state_of_every_block():
    def joins_state(optimizer, args, kwargs):
        torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])

    with register_optimizer_step_post_hook(joins_state):
        assert assert_same(models.Stack(), X, mode="train").doubts


def weights(*modules):
    return [item for module in modules for item in module.parameters()]


UNEVEN_OPTIMIZERS = {
    "only the top blocks": lambda blocks: optim.AdamW(weights(blocks[-3:])),
    "one block omitted": lambda blocks: optim.AdamW(weights(blocks[:2], blocks[3:])),
    "two groups": lambda blocks: optim.AdamW(
        [{"params": weights(blocks[:-3]), "lr": 1e-5}, {"params": weights(blocks[-3:])}]
    ),
    "momentum in one block's group": lambda blocks: optim.SGD(
        [{"params": weights(block), "momentum": 0.9 * (block.index == 2)} for block in blocks]
    ),
    "a scalar for each parameter": lambda blocks: optim.ASGD(weights(blocks)),
    "counts of steps on the GPU": lambda blocks: optim.AdamW(weights(blocks), capturable=True),
}


@pytest.mark.parametrize("kind", UNEVEN_OPTIMIZERS)
def test_an_optimizer_that_four_blocks_do_not_show_is_traced_in_full(kind):
    model = models.Stack()
    optimizer = UNEVEN_OPTIMIZERS[kind](model.blocks)
    assert assert_same(model, X, optimizer=optimizer, mode="train", device="H100").doubts


def test_each_block_may_have_its_own_learning_rate():
    model = models.Stack()
    groups = [{"params": weights(block), "lr": 0.9**block.index} for block in model.blocks]
    outcome = assert_same(model, X, optimizer=optim.AdamW(groups), mode="train", device="H100")
    assert outcome == Outcome(shortened=1)
