"""The transformers models inside a model, which may be one itself."""

from typing import Any

from torch import nn

from nbsize.introspect.ancestry import descends_from


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The outermost ones."""
    if descends_from(model, "transformers", "PreTrainedModel"):
        return [model]
    parts = [part for child in nn.Module.children(model) for part in pretrained_parts(child)]
    return list(dict.fromkeys(parts))
