"""Finds NumPy arrays in an inert pickle. Unlike a tensor's, their data is in the pickle itself."""

import math
import re
from typing import Any

import numpy as np

from nbsize.readers.checkpoint.file_contents import FileEntry, is_shape
from nbsize.readers.checkpoint.inert_pickle import Inert, name_of
from nbsize.readers.sharing import whole_claim

_NUMERIC_CODE = re.compile(r"b1|[iu][1248]|f[248]|c(8|16)")


def is_array(value: object) -> bool:
    """Whether it is an array of numbers."""
    return _layout(value) is not None


def array_entry(key: str, array: object, file: object) -> FileEntry:
    layout = _layout(array)
    if layout is None or not is_shape(layout[0]):
        raise ValueError(f"{key!r} is no array of numbers")
    shape, dtype = tuple(layout[0]), np.dtype(layout[1])
    claim = whole_claim((file, id(array)), math.prod(shape) * dtype.itemsize)
    return FileEntry(key, shape, dtype.name, claim, "cpu")


def _layout(value: object) -> tuple[Any, str] | None:
    """The shape, and the code of the dtype."""
    if not (isinstance(value, Inert) and value.name.startswith("numpy.")):
        return None
    match name_of(value), value.args, value.state:
        case ("_reconstruct", _, (_, shape, Inert(args=(str(code), *_)), *_)):
            pass
        # From pickle's fifth protocol.
        case ("_frombuffer", (_, Inert(args=(str(code), *_)), shape, *_), _):
            pass
        case _:
            return None
    return (shape, code) if _NUMERIC_CODE.fullmatch(code) else None
