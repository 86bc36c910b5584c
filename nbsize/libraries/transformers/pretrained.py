"""Finding a Hugging Face model, and reading its config and the signature of its forward."""

from typing import Any

from torch import nn

from nbsize.introspect.ancestry import descends_from

_CONFIG_PARTS = ("vision_config", "text_config", "audio_config", "encoder", "backbone_config")


def find_pretrained(model: nn.Module) -> Any:
    """The model itself, or the first one inside an adapter, a compiler or the user's wrapper."""
    found = (
        item
        for item in nn.Module.modules(model)
        if descends_from(item, "transformers", "PreTrainedModel")
    )
    return next(found, None)


def pretrained_parts(model: nn.Module) -> list[Any]:
    """All the outermost ones."""
    if descends_from(model, "transformers", "PreTrainedModel"):
        return [model]
    parts = [part for child in nn.Module.children(model) for part in pretrained_parts(child)]
    return list(dict.fromkeys(parts))


def called_directly(model: nn.Module) -> Any:
    """The Hugging Face model whose keyword arguments this one takes, or None."""
    if descends_from(model, "transformers", "PreTrainedModel") or descends_from(model, "peft"):
        return find_pretrained(model)
    return None


def has_task(model: nn.Module, *words: str) -> bool:
    """transformers names a class for its task, as in ``BertForMultipleChoice``."""
    return any(word in cls.__name__ for cls in type(model).__mro__ for word in words)


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these settings, in the config or in one of its parts."""
    for holder in (config, *(getattr(config, part, None) for part in _CONFIG_PARTS)):
        for name in names:
            if value := getattr(holder, name, None):
                return value
    return default
