"""Inputs that a model declares, by the conventions of the library it comes from."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.libraries import sentence_transformers, timm, torchvision
from nbsize.libraries.diffusers import inputs
from nbsize.libraries.lightning import declarations as lightning
from nbsize.libraries.transformers import config_inputs


def examples(
    model: nn.Module, batch_size: int | None, batch_dim: int, dtype: torch.dtype
) -> Iterator[Example]:
    """The inputs to try, likeliest first."""
    batch = batch_size or 1
    yield from lightning.examples(model, batch_size, batch_dim)
    yield from sentence_transformers.examples(model, batch)
    yield from inputs.examples(model, batch, dtype)
    yield from config_inputs.examples(model, batch, dtype)
    yield from torchvision.examples(model, batch, dtype)
    yield from timm.examples(model, batch, dtype)
    yield from config_inputs.dummy_examples(model, batch_size, batch_dim)


def examples_around(
    model: nn.Module, main: InputSpec, batch: int, dtype: torch.dtype
) -> Iterator[Example]:
    """The main input at the user's size, with the rest built to suit it."""
    yield from sentence_transformers.examples_around(model, main)
    yield from inputs.examples_around(model, main, batch)
    yield from config_inputs.examples_around(model, main, batch, dtype)


def main_input_name(model: nn.Module) -> str:
    """Empty where the model's library does not say."""
    return inputs.main_input_name(model) or config_inputs.main_input_name(model)


def while_readable(found: Iterator[Example]) -> Iterator[Example]:
    """Stops quietly if a config breaks its library's conventions, so that a guess is tried."""
    with suppress(AttributeError, LookupError, TypeError):
        yield from found
