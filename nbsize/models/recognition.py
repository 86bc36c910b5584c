"""Telling what kind of model a user has passed, or what they meant to pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.ancestry import descends_from
from nbsize.models.described import described_source
from nbsize.models.keras.internals import is_layer
from nbsize.models.keras.source import KerasSource
from nbsize.models.pipelines import PipelineModule, PipelineSource
from nbsize.readers.configs.building import is_description
from nbsize.readers.source import Source
from nbsize.records.schema import ROOT

_PIPELINES = (
    ("transformers", "Pipeline"),
    ("diffusers", "DiffusionPipeline"),
    ("diffusers", "ModularPipeline"),
)


class _Models(nn.Module):
    """Stands for a dict of models."""


_Models.__name__ = "dict"


def as_given(model: nn.Module) -> Any:
    """A model or its twin, in the form in which the user passed it."""
    if isinstance(model, PipelineModule) and model.pipeline is not None:
        return model.pipeline
    is_several = isinstance(model, _Models | PipelineModule)
    return dict(torch_internals.own_children(model)) if is_several else model


def separate_models(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the models of a dict or a pipeline. Any other model stands alone."""
    if isinstance(model, _Models | PipelineModule):
        return dict(torch_internals.own_children(model))
    return {ROOT: model}


def is_model(value: object) -> bool:
    return isinstance(value, nn.Module) or is_layer(value) or _is_pipeline(value)


def built_once(model: object) -> object:
    """For several sessions on one model, so that each does not build it from its config again."""
    return source_of(model) if is_description(model) else model


def source_of(model: Any) -> Source:
    if isinstance(model, Source):
        return model
    if is_description(model):
        return described_source(model)
    if descends_from(model, "transformers", "Pipeline"):
        return source_of(model.model)
    if _is_pipeline(model):
        return PipelineSource.of_object(model)
    if is_layer(model):
        return KerasSource(model)
    if isinstance(model, Mapping) and any(isinstance(item, nn.Module) for item in model.values()):
        return _dict_source(model)
    if isinstance(model, nn.Module):
        if not torch_internals.is_initialised(model):
            raise TypeError(f"{type(model).__name__} has not called super().__init__().")
        return Source(model)
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise TypeError(f"Expected a model but got the class {model.__name__}. Instantiate it.")
    hint = ""
    if isinstance(model, torch.export.ExportedProgram):
        hint = " Pass its .module() instead."
    elif isinstance(getattr(model, "model", None), nn.Module):
        hint = " Pass its .model instead."
    raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}.{hint}")


def _is_pipeline(value: object) -> bool:
    return any(descends_from(value, package, name) for package, name in _PIPELINES)


def _dict_source(models: Mapping[Any, Any]) -> Source:
    for name, item in models.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"A dict of models needs names without dots, got {name!r}.")
        if not isinstance(item, nn.Module):
            raise TypeError(f"Expected a dict of models, but {name!r} is a {type(item).__name__}.")
    root = _Models()
    torch_internals.set_members(root, models, {})
    root.training = any(item.training for item in models.values())
    source = Source(root)
    source.why_no_forward = "A dict of models has no forward. Pass step= to say how they are used."
    return source
