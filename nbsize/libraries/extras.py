"""Importing an optional library, for the work that cannot do without it."""

import importlib
from typing import Any

_EXTRAS = {"huggingface_hub": "hub"} | {
    name: name for name in ("diffusers", "peft", "transformers")
}


def require(module: str, purpose: str) -> Any:
    """``purpose`` starts the error's sentence, as in "Building this model"."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        extra = f", or nbsize's {_EXTRAS[package]} extra" if package in _EXTRAS else ""
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which is not installed. Install it{extra}.", name=package
        ) from None
