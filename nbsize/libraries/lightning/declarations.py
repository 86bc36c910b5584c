"""Recognising Lightning's objects, and what a module declares."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from nbsize.examples.example import Example, of_tensors
from nbsize.introspect.ancestry import descends_from

_PACKAGES = ("lightning", "pytorch_lightning")


def examples(model: nn.Module, batch_size: int | None, batch_dim: int) -> Iterator[Example]:
    declared = getattr(model, "example_input_array", None)
    if declared is None:
        return
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if isinstance(declared, dict):
        kwargs = declared
    else:
        args = tuple(declared) if isinstance(declared, tuple) else (declared,)
    example = of_tensors(args, kwargs, batch_size, batch_dim, "from example_input_array")
    yield dataclasses.replace(example, size_is_declared=True)


def is_trainer(value: object) -> bool:
    return any(descends_from(value, package, "Trainer") for package in _PACKAGES)


def is_module(value: object) -> bool:
    return any(descends_from(value, package, "LightningModule") for package in _PACKAGES)


def overrides(module: object, method: str) -> bool:
    """Whether a Lightning module has its own version of a method."""
    if not is_module(module):
        return False
    classes = type(module).__mro__
    owner = next(cls for cls in classes if method in vars(cls))
    base = next(
        cls
        for cls in reversed(classes)
        if cls.__name__ == "LightningModule" and cls.__module__.partition(".")[0] in _PACKAGES
    )
    return not issubclass(base, owner)


def trains_itself(module: object, options_given: Collection[str]) -> bool:
    """With a loss or a target of the user's, it is the forward that they mean to train."""
    is_overruled = "loss" in options_given or "target" in options_given
    return not is_overruled and overrides(module, "training_step")
