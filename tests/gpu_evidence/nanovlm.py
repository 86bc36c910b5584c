"""nanoVLM on an H100: a SigLIP tower feeding SmolLM2-135M, under autocast with AdamW."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.gpu_evidence.cases import (
    MIB,
    Case,
    Source,
    bfloat16_autocast,
    floats,
    integers,
    predict,
)

SOURCE = Source("nanovlm", "H100", "github.com/huggingface/nanoVLM@91a3b93 README.md")
TOWER, WIDTH, HEAD, VOCABULARY, TOKENS, IMAGE_TOKENS = 768, 576, 64, 49153, 128, 64


def split_heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def join_heads(x):
    return x.transpose(1, 2).contiguous().flatten(2)


def projection(n_in, n_out):
    return nn.Linear(n_in, n_out, bias=False)


class TowerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LayerNorm(TOWER)
        self.qkv, self.out = nn.Linear(TOWER, 3 * TOWER), nn.Linear(TOWER, TOWER)
        self.mlp = nn.Sequential(
            nn.LayerNorm(TOWER),
            nn.Linear(TOWER, 4 * TOWER),
            nn.GELU("tanh"),
            nn.Linear(4 * TOWER, TOWER),
        )

    def forward(self, x):
        q, k, v = map(split_heads, self.qkv(self.first(x)).chunk(3, -1))
        x = x + self.out(join_heads(F.scaled_dot_product_attention(q, k, v)))
        return x + self.mlp(x)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, TOWER, 16, stride=16)
        self.positions = nn.Parameter(floats(1, 256, TOWER))
        self.blocks = nn.Sequential(*(TowerBlock() for _ in range(12)), nn.LayerNorm(TOWER))
        self.to_tokens = projection(4 * TOWER, WIDTH)

    def forward(self, images):
        x = self.blocks(self.patches(images).flatten(2).mT + self.positions)
        # Each square of four patches becomes one token.
        squares = x.view(-1, 8, 2, 8, 2, TOWER).transpose(2, 3)
        return self.to_tokens(squares.reshape(-1, IMAGE_TOKENS, 4 * TOWER))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(floats(WIDTH))

    def forward(self, x):
        return x * ((x**2).mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight


def rotate(x, cos, sin):
    front, back = x.chunk(2, -1)
    return x * cos + torch.cat([-back, front], -1) * sin


class DecoderBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = projection(WIDTH, 1536), projection(WIDTH, 1536)
        self.down = projection(1536, WIDTH)
        self.q, self.k, self.v, self.out = (projection(WIDTH, n * HEAD) for n in (9, 3, 3, 9))
        self.first, self.second = Norm(), Norm()

    def attend(self, x, angles, visible, cache):
        q, k, v = (split_heads(layer(x)) for layer in (self.q, self.k, self.v))
        q, k = rotate(q, *angles), rotate(k, *angles)
        cache += k, v
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        mask = (1 - visible[:, None, None].float()) * torch.finfo(q.dtype).min
        return self.out(join_heads(F.scaled_dot_product_attention(q, k, v, mask, is_causal=True)))

    def feed(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x, *context):
        x = x + self.attend(self.first(x), *context)
        return x + self.feed(self.second(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.words = Tower(), nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(DecoderBlock() for _ in range(30))
        self.norm, self.head = Norm(), projection(WIDTH, VOCABULARY)
        self.head.weight = self.words.weight

    def decode(self, x, visible, cache):
        angles = [x.new_empty(len(x), 1, TOKENS, HEAD) for _ in ("cos", "sin")]
        for block in self.blocks:
            x = block(x, angles, visible, cache)
        return self.norm(x)

    def forward(self, ids, images, visible, labels):
        seen = self.tower(images)
        words = self.words(ids)
        mixed = words.clone()
        mixed[:, :IMAGE_TOKENS] = seen.float()
        # The decoder returns its keys and values, which stay alive through the loss.
        cache = []
        logits = self.head(self.decode(mixed, visible, cache))
        return logits, F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(batch, device):
    with torch.device("meta"):
        model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    variables = {}

    def step(model, *inputs):
        optimizer.zero_grad()
        with bfloat16_autocast():
            # The script's loop variable holds the last logits until the next ones replace them.
            variables["logits"], loss = model(*inputs)
        loss.backward()
        optimizer.step()

    ids, visible, labels = (integers(batch, TOKENS) for _ in range(3))
    images = floats(batch, 3, 256, 256)
    return predict(model, ids, images, visible, labels, step=step, device=device)


CASES = [
    Case(SOURCE, f"222M b{batch} bf16-mixed", partial(train, batch), {"allocated": mib * MIB})
    for batch, mib in [(1, 4448.58), (8, 5373.46), (64, 20995.06), (256, 74561.08)]
]
