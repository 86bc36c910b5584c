"""The ``loss_chunks`` option: cross-entropy a few rows at a time.

Whole, it keeps float32 log-probabilities the size of the logits, and backward adds two gradients
as large. In chunks only one chunk's exist at once. ``advice/snippets.py`` gives users the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nbsize.libraries.transformers.pretrained import pretrained_parts

_IGNORED = -100
NO_EFFECT = (
    'loss_chunks had no effect. It applies only to loss="cross_entropy", an nn.CrossEntropyLoss '
    "with default settings, and the built-in loss of a Hugging Face causal language model."
)


def is_plain_cross_entropy(loss: object) -> bool:
    if type(loss) is not nn.CrossEntropyLoss:
        return loss is F.cross_entropy or loss == "cross_entropy"
    settings = loss.reduction, loss.ignore_index, loss.label_smoothing
    return loss.weight is None and settings == ("mean", _IGNORED, 0)


def language_models_in(model: nn.Module) -> list[Any]:
    """Those whose loss is transformers' usual one for predicting the next token."""
    return [
        part
        for part in pretrained_parts(model)
        if part.can_generate()
        and getattr(getattr(part, "loss_function", None), "__name__", "") == "ForCausalLMLoss"
    ]


def cross_entropy_in_chunks(logits: Tensor, labels: Tensor, chunks: int) -> Tensor:
    """The classes are in dimension 1."""
    pairs = zip(logits.chunk(chunks), labels.chunk(chunks), strict=True)
    sums = [checkpoint(_summed, *pair, use_reentrant=False) for pair in pairs]
    return torch.stack(sums).sum() / (labels != _IGNORED).sum()


def next_token_loss(chunks: int, logits: Tensor, labels: Tensor) -> Tensor:
    following = F.pad(labels, (0, 1), value=_IGNORED)[..., 1:]
    return cross_entropy_in_chunks(logits.flatten(0, -2), following.flatten(), chunks)


def _summed(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="sum")
