"""The cache in which a decoder keeps keys and values for the next token."""

from typing import Any

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import named_tensors

_CACHE_KEYS = frozenset({"past_key_values", "cache_params", "kv_cache", "mems"})


def is_cache(key: object, value: object) -> bool:
    """Whether a member of a model's output is such a cache. Other libraries use these names too."""
    return key in _CACHE_KEYS or _is_library_cache(value)


def _is_library_cache(value: object) -> bool:
    """A few models' caches do not descend from ``Cache``."""
    return descends_from(value, "transformers", "Cache") or (
        type(value).__name__.endswith("Cache") and descends_from(value, "transformers")
    )


def is_recurrent(caches: list[Any]) -> bool:
    """Whether they hold only a state, and no keys of earlier tokens."""
    return not any(name.endswith("keys") for name, _ in named_tensors(caches))
