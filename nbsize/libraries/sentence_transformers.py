"""sentence-transformers: the dict of features that its tokenizing gives to a model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec, padding_mask
from nbsize.introspect.ancestry import descends_from
from nbsize.libraries.transformers import config_shapes

_ORIGIN = "from the model's max_seq_length"


def examples(model: Any, batch: int) -> Iterator[Example]:
    if not _takes_features(model):
        return
    limit = getattr(model, "max_seq_length", None)
    for length in config_shapes.text_lengths(limit):
        for example in examples_around(model, InputSpec((batch, length), torch.long)):
            is_declared = length == limit
            origin = _ORIGIN if is_declared else "as is usual for sentence-transformers"
            yield dataclasses.replace(example, origin=origin, size_is_declared=is_declared)


def examples_around(model: Any, ids: InputSpec) -> Iterator[Example]:
    if not _takes_features(model) or len(ids.shape) != 2 or ids.dtype.is_floating_point:
        return
    batch, length = ids.shape
    if isinstance(getattr(model[0], "embedding", None), nn.EmbeddingBag):
        # Static embeddings take the texts end to end, with where each starts.
        features = {
            "input_ids": InputSpec((batch * length,), ids.dtype),
            "offsets": InputSpec((batch,), ids.dtype, tuple(row * length for row in range(batch))),
        }
    else:
        mask = padding_mask(ids.shape, on_left=False, way_out="pass features of your own")
        features = {"input_ids": ids, "attention_mask": mask}
    yield Example((features,), batch_size=batch)


def _takes_features(model: nn.Module) -> bool:
    return descends_from(model, "sentence_transformers") and isinstance(model, nn.Sequential)
