"""The decoder of Stanford's CS336, whose attention, softmax and loss are written out in ops.

Which tensors have a name, and so stay alive, follows the course's code.
"""

import math
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.gpu_evidence.cases import (
    MIB,
    Case,
    Source,
    bfloat16_autocast,
    floats,
    integers,
    predict,
)

WEDSONLIN = Source(
    "wedsonlin",
    "cuda",
    "github.com/Wedsonlin/assignment2-systems@8630bcf results/medium_*_memory_snapshot.pickle",
)
BRAVEBETER = Source(
    "bravebeter",
    "RTX 4090",
    "github.com/BraveBeter/assignment2-systems@5890454 student_scripts/a2k",
)
SUBHA = Source(
    "subha-v",
    "B200",
    "github.com/subha-v/assignment2-systems@e2355fa checkpointing_peak_memory.json",
)
VOCABULARY = 10_000
#: Width, layers and heads.
MEDIUM, XL = (1024, 24, 16), (2560, 32, 32)


class Projection(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.weight = nn.Parameter(floats(n_out, n_in))

    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(floats(width))

    def forward(self, x):
        scale = (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()
        return self.weight * (x * scale)


def rotate(x, angles):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles
    return torch.cat([cos * even - sin * odd, sin * even + cos * odd], -1)


def silu(x):
    return x * x.sigmoid()


def softmax(scores):
    shifted = scores - scores.max(-1, keepdim=True).values
    powers = shifted.exp()
    return powers / powers.sum(-1, keepdim=True)


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdim=True).values
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def cross_entropy(logits, targets):
    return (-log_softmax(logits)).gather(-1, targets[..., None]).mean()


def attention(q, k, v, allowed):
    scores = torch.einsum("...qd,...kd->...qk", q, k) / math.sqrt(q.shape[-1])
    scores = torch.where(allowed, scores, -math.inf)
    return torch.einsum("...qk,...kd->...qd", softmax(scores), v)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (Projection(width, width) for _ in range(4))
        self.gate, self.down = Projection(width, 4 * width), Projection(4 * width, width)
        self.up = Projection(width, 4 * width)
        self.first, self.second = Norm(width), Norm(width)

    def attend(self, x, angles):
        q, k, v = (
            projection(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        q = rotate(q, angles)
        k = rotate(k, angles)
        places = torch.arange(x.shape[1], device=x.device)
        allowed = places[:, None] >= places
        mixed = attention(q, k, v, allowed)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.o(mixed)

    def feed(self, x):
        return self.down(silu(self.gate(x)) * self.up(x))

    def forward(self, x, angles):
        attended = self.attend(self.first(x), angles)
        middle = x + attended
        fed = self.feed(self.second(middle))
        return middle + fed


class Decoder(nn.Module):
    """``group`` is the number of blocks to a checkpoint."""

    def __init__(self, size, length, group=None):
        super().__init__()
        width, layers, heads = size
        self.table = nn.Parameter(floats(VOCABULARY, width))
        for name in ("cos", "sin"):
            self.register_buffer(name, floats(length, width // heads // 2))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = Norm(width), Projection(width, VOCABULARY)
        self.group = group

    def run_group(self, x, start):
        for block in self.blocks[start : start + self.group]:
            x = block(x, (self.cos, self.sin))
        return x

    def forward(self, ids):
        x = _embedded = self.table[ids]
        if self.group:
            for start in range(0, len(self.blocks), self.group):
                x = checkpoint(self.run_group, x, start, use_reentrant=False)
        else:
            for block in self.blocks:
                x = block(x, (self.cos, self.sin))
        x = self.norm(x)
        return self.head(x)


class OutOfPlaceAdamW(torch.optim.Optimizer):
    """Like the course's: one parameter at a time, and new moments on every step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, grad = self.state[weight], weight.grad
            weight -= 1e-5 * weight
            old_mean = state.get("mean", torch.zeros_like(grad))
            old_square = state.get("square", torch.zeros_like(grad))
            mean = 0.9 * old_mean + 0.1 * grad
            square = 0.999 * old_square + 0.001 * grad.square()
            weight -= 1e-3 * mean / (square.sqrt() + 1e-8)
            state.update(mean=mean, square=square)


def wedsonlin(length, mode, mixed, device):
    model, ids = Decoder(MEDIUM, length), integers(4, length)
    optimizer = OutOfPlaceAdamW(model.parameters())

    def train(model, ids):
        with bfloat16_autocast(mixed):
            logits = model(ids)
            loss = cross_entropy(logits, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def infer(model, ids):
        with torch.inference_mode(), bfloat16_autocast(mixed):
            model(ids)

    return predict(model, ids, step=train if mode == "train" else infer, mode=mode, device=device)


def bravebeter(group, device):
    model = Decoder(MEDIUM, 2048, group)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, ids):
        optimizer.zero_grad()
        with bfloat16_autocast():
            loss = cross_entropy(model(ids), ids)
        loss.backward()
        optimizer.step()

    return predict(model, integers(1, 2048), step=step, device=device)


def subha(group, device):
    model = Decoder(XL, 2048, group)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, ids):
        optimizer.zero_grad()
        logits = model(ids)
        logits.sum().backward()
        optimizer.step()

    return predict(model, integers(4, 2048), step=step, device=device)


CASES = [
    # Read from the snapshots. Autocast was a flag, and their traces show where it was on.
    *(
        Case(
            WEDSONLIN,
            f"423M 4x{length} {mode}{' bf16-mixed' * mixed}",
            partial(wedsonlin, length, mode, mixed),
            {"allocated": allocated, "reserved": reserved},
        )
        for length, mode, mixed, allocated, reserved in [
            (128, "train", False, 7026606592, 7235174400),
            (512, "train", True, 12434494464, 12660506624),
            (128, "eval", False, 1738928128, 1763704832),
            (512, "eval", True, 1951309824, 1981808640),
            (1024, "eval", False, 2879401984, 3204448256),
        ]
    ),
    *(
        Case(
            BRAVEBETER,
            f"423M 1x2048 bf16-mixed{' checkpointed' * bool(group)}",
            partial(bravebeter, group),
            {"allocated": allocated * MIB, "reserved": reserved * MIB},
        )
        for group, allocated, reserved in [(None, 19623.67, 19936), (1, 8094.93, 9398)]
    ),
    *(
        Case(
            SUBHA,
            f"3.4B 4x2048 checkpointed by {group}",
            partial(subha, group),
            {"allocated": allocated},
        )
        for group, allocated in [(1, 68861282816), (2, 74866600960), (4, 87552363520)]
    ),
]
