"""The longest input that a model's config allows."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nbsize.libraries.transformers.generating import stated_length, stated_tokens
from nbsize.libraries.transformers.pretrained import find_pretrained


def longest_prompt(model: nn.Module, generate: Mapping[str, Any] | None) -> int | None:
    """None if it states no limit. A decoder's new tokens count against it too."""
    if (pretrained := find_pretrained(model)) is None:
        return None
    config = pretrained.config
    limit = getattr(getattr(config, "text_config", config), "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    if generate is None or config.is_encoder_decoder:
        return limit
    if (tokens := stated_tokens(generate)) is None:
        return min(filter(None, (limit, stated_length(generate)))) - 1
    if limit is not None and tokens >= limit:
        raise ValueError(f"The model takes {limit:,} tokens in all, so {tokens:,} cannot be new.")
    return limit and limit - tokens
