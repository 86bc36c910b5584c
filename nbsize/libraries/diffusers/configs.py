"""Builds a diffusers model on meta, and finds the classes of a pipeline's components."""

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from nbsize.libraries.built import (
    NEVER_RUNS_CODE,
    Built,
    blaming_the_config,
    cannot_build,
    exported_class,
    quantization_settings,
    settle,
)
from nbsize.libraries.extras import require


def build_diffuser(content: Mapping[str, Any], origin: str, model_class: Any = None) -> Built:
    diffusers = require("diffusers", f"Building the model of {origin}")
    name = content.get("_class_name")
    model_class = model_class or exported_class(diffusers, name)
    if model_class is None:
        raise cannot_build(origin, lacks("diffusers", name))
    if not issubclass(model_class, diffusers.ModelMixin):
        raise cannot_build(origin, f"{name} is not a torch model.")
    config = copy.deepcopy(dict(content))
    quantization = quantization_settings(config.pop("quantization_config", None), origin)
    with blaming_the_config(origin), torch.device("meta"):
        model = model_class.from_config(config)
    settle(model)
    if quantization:
        # Unlike transformers, diffusers spares no last layer.
        skipped = quantization.get("llm_int8_skip_modules") or []
        kept = model._keep_in_fp32_modules or []
        quantization = {**quantization, "llm_int8_skip_modules": [*skipped, *kept]}
    note = (
        f"Built {type(model).__name__} in float32 from {origin}, without weights. The config names "
        "no dtype."
    )
    return Built(model, {note: 0}, quantization)


def is_pipeline_index(content: Mapping[str, Any]) -> bool:
    """A community pipeline's class is a pair of its file and its name."""
    name = content.get("_class_name")
    return isinstance(name, list) or "Pipeline" in str(name)


def component_class(library: str, name: str, origin: str) -> type | None:
    """None unless transformers or diffusers has it. No other library is ever imported."""
    purpose = f"Building the pipeline of {origin}"
    if library in ("transformers", "diffusers"):
        return exported_class(require(library, purpose), name)
    # A class that only one pipeline uses goes by the name of that pipeline's package.
    package = getattr(require("diffusers", purpose).pipelines, library, None)
    if isinstance(package, ModuleType) and package.__name__.startswith("diffusers."):
        return exported_class(package, name)
    return None


def lacks(library: str, name: object) -> str:
    if library in ("transformers", "diffusers"):
        return (
            f"{library} has no class {name}. It is from a later release, or from code in the "
            f"repository. {NEVER_RUNS_CODE}"
        )
    return f"{name} is from {library}, which is not transformers or diffusers. {NEVER_RUNS_CODE}"
