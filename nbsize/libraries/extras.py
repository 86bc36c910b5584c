"""Importing an optional library, for the work that cannot do without it."""

import importlib
from typing import Any

_EXTRAS = {"huggingface_hub": "hub"}


def require(package: str, purpose: str) -> Any:
    """``purpose`` starts the error's sentence, as in "Building this model"."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which is not installed. Install it, or nbsize's "
            f"{_EXTRAS.get(package, package)} extra.",
            name=package,
        ) from None
