"""Finds the Hugging Face model inside a model, and reads its config and its checkpointing state."""

from typing import Any

from torch import nn

from nbsize.introspect.ancestry import descends_from

_CONFIG_PARTS = ("vision_config", "text_config", "audio_config", "encoder", "backbone_config")

#: The method that turns checkpointing on. Older releases have the second name.
_SWITCH_NAMES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")


def find_pretrained(model: nn.Module) -> Any:
    """The model itself, or the first one inside an adapter, a compiler or the user's wrapper."""
    found = (
        item
        for item in nn.Module.modules(model)
        if descends_from(item, "transformers", "PreTrainedModel")
    )
    return next(found, None)


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The Hugging Face models in it that are not inside another."""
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


def checkpointing_switch_name(module: nn.Module) -> str | None:
    # On the class, since a wrapper such as PEFT's passes on what it is asked for.
    name = next((name for name in _SWITCH_NAMES if hasattr(type(module), name)), None)
    return name if name and getattr(module, "supports_gradient_checkpointing", True) else None


def has_checkpointing_on(module: nn.Module) -> bool:
    flags = ("is_activation_checkpointing", "is_gradient_checkpointing")
    return next((getattr(module, flag) for flag in flags if hasattr(type(module), flag)), False)
