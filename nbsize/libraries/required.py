"""Importing a library that an option needs."""

import importlib
from typing import Any


def require(module: str, option: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{option}= needs {package}. Install it. ({error})") from error
