"""Byte-level language models of four cuDNN layers, at batch 1 under autocast.

The source publishes its models and results but not the script that measured them, and its peaks
seem to leave out a baseline. So a case is the growth from 2,048 tokens to 8,192, in which any
baseline cancels.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.gpu_evidence.cases import MIB, Case, Source, bfloat16_autocast, integers, predict

# Measured on an RTX 3070 Ti.
SOURCE = Source(
    "statera",
    "RTX 3070",
    "github.com/Statera-Workshop/LM_Dec_Base_LSTM@6608f72 and LM_Dec_Base_GRU@c485e66 "
    "results/scaling.json",
    exact=False,
)
UNITS = {"LSTM": 768, "GRU": 896}


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.bytes = nn.Embedding(256, 512)
        self.layers = getattr(nn, kind)(512, UNITS[kind], 4, batch_first=True)
        self.norm, self.head = nn.LayerNorm(UNITS[kind]), nn.Linear(UNITS[kind], 256, bias=False)

    def forward(self, ids):
        states, _ = self.layers(self.bytes(ids))
        return self.head(self.norm(states))


def train(model, ids):
    model.zero_grad()
    with bfloat16_autocast():
        loss = F.cross_entropy(model(ids)[0], ids[0])
    loss.backward()


def infer(model, ids):
    with bfloat16_autocast():
        model(ids)


def growth(kind, mode, device):
    with torch.device("meta"):
        model = Model(kind)
    step = train if mode == "train" else infer
    short, long = (
        predict(model, integers(1, length), step=step, mode=mode, device=device)["allocated"]
        for length in (2048, 8192)
    )
    return {"allocated": long - short}


CASES = [
    Case(
        SOURCE,
        f"{kind} {mode}, growth over 6144 tokens",
        partial(growth, kind, mode),
        {"allocated": (long - short) * MIB},
    )
    for kind, mode, short, long in [
        ("LSTM", "train", 200.9, 476.7),
        ("LSTM", "eval", 86.6, 127.4),
        ("GRU", "train", 227.5, 590.5),
        ("GRU", "eval", 86.3, 131.0),
    ]
]
