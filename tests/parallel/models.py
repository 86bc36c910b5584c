"""Small models of each kind, with their blocks and a tensor parallel plan. Nothing of nbsize."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn


class Kind(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[], dict]
    #: The name of the class of its repeated blocks.
    block: str
    #: By pattern, "colwise" or "rowwise". None where the model has a plan of its own.
    styles: dict | None


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def llama(**settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 1000, "hidden_size": 192, "intermediate_size": 480}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 24, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes | heads | settings, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 1001, "hidden_size": 192, "intermediate_size": 480}
    config = transformers.BertConfig(**sizes, num_attention_heads=24, num_hidden_layers=3)
    return transformers.BertForMaskedLM(config)


def tokens():
    ids = torch.ones(2, 48, dtype=torch.long)
    return {"input_ids": ids, "labels": ids.clone()}


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.attention = nn.LayerNorm(width), Attention(width)
        self.second = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(nn.functional.gelu(self.up(self.second(x))))


class ViT(nn.Module):
    def __init__(self, width=192, depth=3):
        super().__init__()
        self.patches = nn.Linear(3 * 8 * 8, width)
        self.positions = nn.Parameter(torch.zeros(1, 16, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        patches = x.unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5).flatten(3)
        return self.head(self.blocks(self.patches(patches.flatten(1, 2)) + self.positions).mean(1))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class CNN(nn.Module):
    def __init__(self, width=160):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 4, stride=4)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(4)))
        self.up, self.down = nn.Linear(width, 1536), nn.Linear(1536, 100)

    def forward(self, x):
        return self.down(self.up(self.blocks(self.stem(x)).mean((2, 3))).relu())


def images():
    return {"x": torch.ones(8, 3, 32, 32)}


KINDS = {
    "decoder": Kind(llama, tokens, "LlamaDecoderLayer", None),
    "encoder": Kind(
        bert,
        tokens,
        "BertLayer",
        {
            **{
                f"bert.encoder.layer.*.attention.self.{name}": "colwise"
                for name in ("query", "key", "value")
            },
            "bert.encoder.layer.*.attention.output.dense": "rowwise",
            "bert.encoder.layer.*.intermediate.dense": "colwise",
            "bert.encoder.layer.*.output.dense": "rowwise",
        },
    ),
    "vit": Kind(
        ViT,
        images,
        "Block",
        {
            **{f"blocks.*.{name}": "colwise" for name in ("attention.[qkv]", "up")},
            **{f"blocks.*.{name}": "rowwise" for name in ("attention.out", "down")},
        },
    ),
    "cnn": Kind(CNN, images, "Residual", {"up": "colwise", "down": "rowwise"}),
}


def plan_of(styles):
    """A function of a model and a mesh, as a user would write for ``tp_plan``."""
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def plan(model, mesh):
        makers = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        parallelize_module(model, mesh, {key: makers[name]() for key, name in styles.items()})

    return plan
