"""diffusers: its models' own switch for checkpointing."""

from collections.abc import Callable

from torch import nn


def checkpointing_switch(module: nn.Module) -> Callable[[], object] | None:
    has_switch = hasattr(type(module), "enable_gradient_checkpointing")
    if has_switch and getattr(module, "_supports_gradient_checkpointing", True):
        return module.enable_gradient_checkpointing  # type: ignore[return-value]
    return None
