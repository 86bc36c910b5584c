"""nanoGPT's GPT-2 small on an A100. The model returns its logits, as nanoGPT's does."""

import torch

from tests.cuda.nanogpt import Model
from tests.gpu_evidence.cases import GIB, Case, Source, predict

SOURCE = Source("erees", "A100", "erees.dev/transformer-memory")
OPTIONS = {
    "input_size": [(12, 1024)] * 2,
    "dtypes": torch.long,
    "precision": "bf16-mixed",
    "accumulation_steps": 2,
    "mode": "train",
}


def build():
    with torch.device("meta"):
        return Model()


def train(device):
    return predict(build(), device=device, **OPTIONS)


CASES = [Case(SOURCE, "nanoGPT 12x1024 bf16-mixed", train, {"allocated": 21.898 * GIB})]
