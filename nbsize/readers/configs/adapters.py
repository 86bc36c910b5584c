"""A PEFT adapter's ``adapter_config.json``: where its base model is, and its own settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbsize.libraries import hub, peft
from nbsize.libraries.built import blaming_the_config
from nbsize.libraries.extras import require
from nbsize.readers.configs.locations import MODEL, Location

#: Keys that name a module for PEFT to import, or ask for its weights to be moved.
_NOT_PASSED_ON = ("auto_mapping", "megatron_config", "megatron_core", "runtime_config")


def parse_adapter(content: Mapping[str, Any], origin: str) -> Any:
    """The PEFT config."""
    require("peft", f"Reading the adapter of {origin}")
    with blaming_the_config(origin):
        config = peft.config_from({key: content[key] for key in content.keys() - _NOT_PASSED_ON})
    if peft.needs_wrapper(config):
        raise ValueError(
            f"Cannot build the model of {origin}: {type(config).__name__} works through PEFT's "
            "wrapper, and not in the model's layers. Size get_peft_model(model, config) instead."
        )
    return config


def base_location(content: Mapping[str, Any], origin: str, beside: Location | None) -> Location:
    """A ``config.json`` beside the adapter comes first, as it has the head that was trained."""
    if beside is not None and beside.read(MODEL) is not None:
        return beside
    name = content.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise ValueError(
            f"Cannot build the model of {origin}: it names no base model. Size the base model, "
            "with lora= set to the adapter's config."
        )
    # A path in a config from the hub is one on its author's machine.
    is_local = beside is None or beside.repository is None
    if is_local and Path(os.path.expanduser(name)).is_dir():
        return Location(os.path.expanduser(name))
    if not hub.is_name(name):
        raise FileNotFoundError(
            f"Cannot build the model of {origin}: its base model, {name}, is neither a folder here "
            "nor a name on the hub. Size the base model, with lora= set to the adapter's config."
        )
    revision = content.get("revision")
    return Location("", hub.Repository(name, revision if isinstance(revision, str) else None))


def base_class_name(content: Mapping[str, Any]) -> str | None:
    """An adapter without a task type records the class that it was made for."""
    mapping = content.get("auto_mapping")
    if not isinstance(mapping, dict):
        return None
    is_known = str(mapping.get("parent_library")).startswith("transformers.")
    return str(mapping.get("base_model_class")) if is_known else None
