"""timm: the input size in a model's ``pretrained_cfg``."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec


def examples(model: nn.Module, batch: int, dtype: torch.dtype) -> Iterator[Example]:
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, Mapping) or not config.get("input_size"):
        return
    channels, *plane = config["input_size"]
    # The config describes the pretrained weights, not `in_chans` or `img_size` as passed.
    stem = next((item for item in nn.Module.modules(model) if isinstance(item, nn.Conv2d)), None)
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    shapes = [(channels, *plane)]
    if stem is not None:
        shapes.append((stem.in_channels, *(built_for if isinstance(built_for, tuple) else plane)))
    for shape in dict.fromkeys(reversed(shapes)):
        image = InputSpec((batch, *shape), dtype)
        yield Example((image,), {}, {}, "from pretrained_cfg", batch, size_is_declared=True)
