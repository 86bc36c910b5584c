"""Stacks of blocks that look alike, of which one may differ in some way."""

import contextlib
import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

#: Blocks 0, 1, 4 and 8 are traced.
DEPTH, ODD, WIDTH = 9, 2, 8


class Block(nn.Module):
    """``inner(block, hidden, shared)`` stands between its two linear layers."""

    def __init__(self, index, inner):
        super().__init__()
        self.index, self.inner = index, inner
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, shared):
        return x + self.down(self.inner(self, self.up(x), shared))


def usual(block, hidden, shared):
    return hidden.sin()


class Stack(nn.Module):
    """``between(block, x, shared)`` calls each block. ``shared["losses"]`` joins the output."""

    def __init__(self, inner=usual, between=nn.Module.__call__, depth=DEPTH):
        super().__init__()
        self.between = between
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(index, inner) for index in range(depth))

    def forward(self, x):
        x, shared = self.stem(x), {"losses": [], "counter": itertools.count()}
        shared["blocks"] = self.blocks
        for block in self.blocks:
            x = self.between(block, x, shared)
        return sum((item.sum() for item in shared["losses"]), x)


def in_one_block(odd, others=usual):
    def inner(block, hidden, shared):
        return (odd if block.index == ODD else others)(block, hidden, shared)

    return Stack(inner)


def around_one_block(odd):
    def between(block, x, shared):
        return odd(block, x, shared) if block.index == ODD else block(x, shared)

    return Stack(between=between)


def altered(alter):
    model = Stack()
    alter(model.blocks[ODD], model)
    return model


class Hungry(torch.autograd.Function):
    """Runs no op in forward, and needs much in backward."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return hungry(gradient)


def hungry(gradient):
    return gradient.repeat(100, 1, 1).sum(0, keepdim=True) * gradient


def sine(hidden):
    return hidden.sin()


def on_one_line(change):
    """Each block makes the same call from the same line, and only its circumstances differ."""

    def inner(block, hidden, shared):
        return change(block, hidden, shared) if block.index == ODD else sine(hidden)

    return Stack(inner)


def kept(block, hidden, shared):
    shared["kept", block.index] = hidden
    return sine(hidden)


def as_loss(block, hidden, shared):
    shared["losses"].append(hidden)
    return sine(hidden)


def hooked(block, hidden, shared):
    if hidden.requires_grad:
        hidden.register_hook(hungry)
    return sine(hidden)


def without_grad(block, hidden, shared):
    with torch.no_grad():
        return sine(hidden)


def remembered(block, hidden, shared):
    block.last = hidden.detach()
    return hidden.sin()


def counted(block, hidden, shared):
    return hidden.repeat(1 + (next(shared["counter"]) == ODD), 1, 1).sum(0, keepdim=True)


def by_position(block, hidden, shared):
    """The argument is a tensor of the same shape, but another one in the graph."""
    choices = hidden, hidden.detach()
    return choices[block.index == ODD].sin()


def attention(block, hidden, shared):
    heads = hidden[None]
    kernel = SDPBackend.MATH if block.index == ODD else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel([kernel, SDPBackend.EFFICIENT_ATTENTION][: 1 + (block.index != ODD)]):
        return functional.scaled_dot_product_attention(heads, heads, heads)[0]


def written_to_a_buffer(block, hidden, shared):
    """Each block fills a tensor that it is given, which so becomes part of the graph."""
    shared["rows"][block.index][:] = hidden
    return hidden.sin()


def with_a_buffer(block, x, shared):
    if not block.index:
        shared["rows"] = [x.new_zeros(1, 4, 4 * WIDTH) for _ in range(DEPTH)]
        shared["losses"].append(shared["rows"][ODD])
    return block(x, shared)


def forgiving(block, hidden, shared):
    with contextlib.suppress(BaseException):
        if block.index == ODD:
            hidden.repeat(100, 1, 1)
    return hidden.sin()


def later_use(block, x, shared):
    """Every block leaves a tensor behind, and only one of those is used."""
    x = block(x, shared)
    if block.index == DEPTH - 1:
        shared["losses"].append(shared["kept", ODD])
    return x


def watched_afterwards(watch):
    """As Grad-CAM does: every block leaves a tensor behind, and one's gradient is asked for."""

    def between(block, x, shared):
        x, block.left = block(x, shared), shared["kept", block.index]
        if block.index == ODD:
            watch(block, block.left)
        return x

    return Stack(kept, between)


def input_used_again(block, x, shared):
    output = block(x, shared)
    shared["losses"].append(x)
    return output


def weight_used_before(block, x, shared):
    shared["losses"].append(block.up.weight.square())
    return block(x, shared)


def weight_used_after(block, x, shared):
    output = block(x, shared)
    shared["losses"].append(block.up.weight.square())
    return output


def gradient_kept(block, x, shared):
    output = block(x, shared)
    if output.requires_grad:
        output.register_hook(lambda gradient: vars(block).update(gradient=gradient))
    return output


def output_hooked(block, x, shared):
    output = block(x, shared)
    if output.requires_grad:
        output.register_hook(hungry)
    return output


def cut_off(block, x, shared):
    return block(x, shared).detach().requires_grad_(x.requires_grad)


def recomputed(block, x, shared):
    return checkpoint(block, x, shared, use_reentrant=False)


def dropped_at_random(block, x, shared):
    return x if block.training and torch.rand(()) < 0.5 else block(x, shared)


def tied(block, model):
    block.up = model.blocks[ODD - 1 if ODD == DEPTH - 1 else ODD + 1].up


def _hook_on_weight(block, x, shared):
    block.up.weight.register_hook(lambda gradient: hungry(gradient[None])[0])
    return block(x, shared)


def freed_late(block, hidden, shared):
    """The same calls from the same lines, but one block holds a temporary for longer."""
    wide = hidden.detach().repeat(100, 1, 1)
    wide = wide if block.index == ODD else None
    return hidden.repeat(50, 1, 1).sum(0, keepdim=True)


def output_kept(block, x, shared):
    output = shared["kept", block.index] = block(x, shared)
    return output


def outputs_of_the_traced_kept(block, x, shared):
    return (output_kept if block.index in (1, DEPTH // 2) else nn.Module.__call__)(block, x, shared)


def outlives_the_other_outputs(block, x, shared):
    output = output_kept(block, x, shared)
    if block.index == ODD:
        block.left = output
    return output


def widens_by_a_table(block, hidden, shared):
    copies = [1 + (index == ODD) for index in range(DEPTH)][block.index]
    return hidden.repeat(copies, 1, 1).sum(0, keepdim=True)


def by_its_own_value(block, hidden, shared):
    return hidden.repeat(int(block.copies), 1, 1).sum(0, keepdim=True)


def with_values():
    model = Stack(by_its_own_value)
    for block in model.blocks:
        block.register_buffer("copies", torch.tensor(9 if block.index == ODD else 1))
    return model


def counts_in_a_tensor(block, hidden, shared):
    shared["count"].add_(1)
    return hidden.sin()


def reads_the_count(block, x, shared):
    if not block.index:
        shared["count"] = torch.zeros(())
    x = block(x, shared)
    if block.index == DEPTH - 1:
        shared["losses"].append(x.repeat(int(shared["count"]), 1, 1))
    return x


def reads_the_result(block, x, shared):
    x = block(x, shared)
    if block.index == DEPTH - 1:
        shared["losses"].append(x[x > 0.5])
    return x


def ends_early(block, x, shared):
    return block(x, shared) if block.index <= ODD else x


def under_autocast(block, hidden, shared):
    with torch.autocast("cpu", enabled=block.index == ODD):
        return (hidden @ hidden.mT @ hidden).float()


def accumulator_hooked(block, x, shared):
    if not block.index and torch.is_grad_enabled():
        shared["node"] = torch.autograd.graph.get_gradient_edge(
            shared["blocks"][ODD].up.weight
        ).node
        shared["node"].register_prehook(lambda gradients: (hungry(gradients[0][None])[0],))
    return block(x, shared)


def regularised(block, x, shared):
    if not block.index:
        shared["losses"] += [item.up.weight.square() for item in shared["blocks"]]
    return block(x, shared)


def kept_until_the_next_block_ends(block, hidden, shared):
    wide = hidden.detach().repeat(100, 1, 1)
    hidden = hidden.repeat(50, 1, 1).sum(0, keepdim=True)
    shared["blocks"][0].last = wide
    return hidden


class TwoOutputs(Block):
    """As attention's weights are returned, and held while the next block runs."""

    def forward(self, x):
        return super().forward(x, {}), x.detach().repeat(100, 1, 1)


class HoldsOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(TwoOutputs(index, usual) for index in range(DEPTH))

    def forward(self, x):
        outputs = x, x.repeat(100, 1, 1)
        for block in self.blocks:
            outputs = block(outputs[0])
        return outputs[0]


class StackingOptimizer(torch.optim.SGD):
    def step(self):
        weights = self.param_groups[0]["params"]
        torch.cat([item.grad.flatten() for item in weights if item.grad is not None])


#: In none of these may the odd block be taken for one of the others.
DIFFERING = {
    "a branch on the index": lambda: in_one_block(lambda block, hidden, shared: hidden.exp().sin()),
    "a table by index": lambda: Stack(widens_by_a_table),
    "a buffer's value": with_values,
    "a temporary freed late": lambda: Stack(freed_late),
    "an output kept": lambda: around_one_block(output_kept),
    "the traced blocks' outputs kept": lambda: Stack(between=outputs_of_the_traced_kept),
    "an output kept for longer": lambda: Stack(between=outlives_the_other_outputs),
    "a count in a tensor": lambda: Stack(counts_in_a_tensor, reads_the_count),
    "a result read": lambda: Stack(between=reads_the_result),
    "an early exit": lambda: Stack(between=ends_early),
    "autocast": lambda: Stack(under_autocast),
    "a hook on an accumulator": lambda: Stack(between=accumulator_hooked),
    "a penalty on all weights": lambda: Stack(between=regularised),
    "a tensor kept into the next block": lambda: Stack(kept_until_the_next_block_ends),
    "a counter outside": lambda: Stack(counted),
    "another operand": lambda: Stack(by_position),
    "another attention kernel": lambda: Stack(attention),
    "no_grad": lambda: on_one_line(without_grad),
    "a custom function": lambda: on_one_line(lambda block, hidden, _: sine(Hungry.apply(hidden))),
    "a checkpoint inside": lambda: on_one_line(
        lambda block, hidden, shared: checkpoint(sine, hidden, use_reentrant=False)
    ),
    "a tensor kept": lambda: on_one_line(kept),
    "an auxiliary loss": lambda: on_one_line(as_loss),
    "a hook on an activation": lambda: on_one_line(hooked),
    "a buffer in the graph": lambda: Stack(written_to_a_buffer, with_a_buffer),
    "a bare except": lambda: Stack(forgiving),
    "a hook put on afterwards": lambda: watched_afterwards(
        lambda block, hidden: hidden.register_hook(lambda seen: vars(block).update(seen=seen))
    ),
    "a gradient retained": lambda: watched_afterwards(lambda block, hidden: hidden.retain_grad()),
    "a shared cache": lambda: Stack(kept, later_use),
    "an attribute that each block sets": lambda: Stack(remembered),
    "a skip connection": lambda: around_one_block(input_used_again),
    "a weight used before": lambda: around_one_block(weight_used_before),
    "a weight used after": lambda: around_one_block(weight_used_after),
    "a hook on a weight": lambda: around_one_block(_hook_on_weight),
    "a hook on the output": lambda: around_one_block(output_hooked),
    "a gradient kept": lambda: around_one_block(gradient_kept),
    "a graph cut off": lambda: around_one_block(cut_off),
    "a checkpoint around": lambda: around_one_block(recomputed),
    "a block called twice": lambda: around_one_block(lambda block, x, s: block(block(x, s), s)),
    "random depth": lambda: Stack(between=dropped_at_random),
    "a tied layer": lambda: altered(tied),
    "a frozen block": lambda: altered(lambda block, model: block.requires_grad_(False)),
    "a forward hook": lambda: altered(
        lambda block, model: block.up.register_forward_hook(lambda layer, args, out: out * 2)
    ),
    "a backward hook": lambda: altered(
        lambda block, model: block.up.register_full_backward_hook(
            lambda layer, inputs, outputs: (hungry(inputs[0]),)
        )
    ),
}
