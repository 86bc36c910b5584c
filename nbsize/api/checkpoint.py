"""The frames of a checkpoint. They need no torch, which takes seconds to import."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbsize.analysis.model_frames import layer_frame, tensor_frame
from nbsize.analysis.weight_columns import total
from nbsize.readers.checkpoint import read_checkpoint
from nbsize.readers.checkpoint.folders import check_exists
from nbsize.readers.configs.locations import FilePath, is_to_be_built
from nbsize.records import notes
from nbsize.records.inventory import Inventory


def checkpoint_layers(path: FilePath) -> pd.DataFrame:
    inventory = read_checkpoint(path)
    frame = layer_frame(inventory)
    states = [
        [tensor.nbytes for tensor in layer.tensors if tensor.role == "optimizer"]
        for layer in inventory.layers
    ]
    # A file without optimizer state says nothing of what training would need.
    if any(states):
        frame["optimizer_bytes"] = pd.array([total(sizes) for sizes in states], dtype="Int64")
    return _annotated(frame, path, inventory)


def checkpoint_tensors(path: FilePath) -> pd.DataFrame:
    inventory = read_checkpoint(path)
    return _annotated(tensor_frame(inventory), path, inventory)


def as_checkpoint(
    model: object,
    inputs: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any],
) -> FilePath | None:
    """The path, if the call is about files. Raises if it has arguments that only a trace uses."""
    if not isinstance(model, str | os.PathLike):
        return None
    given = []
    if inputs:
        given.append("example inputs")
    if kwargs:
        given.append("kwargs")
    given += [
        name
        for name, value in options.items()
        if value is not None and not (name == "mode" and value == "weights")
    ]
    if is_to_be_built(model, is_traced=bool(given)):
        return None
    if given:
        check_exists(Path(os.path.expanduser(model)))
        raise TypeError(
            f"{os.fspath(model)} is a checkpoint, which has no forward to trace, so it takes no "
            f"{' or '.join(given)}. Pass the model's config.json, or build the model, on the meta "
            "device if it is large, and size that."
        )
    return model


def _annotated(frame: pd.DataFrame, path: FilePath, inventory: Inventory) -> pd.DataFrame:
    facts = {"model": Path(os.path.abspath(path)).name, "mode": "weights"}
    return notes.annotate(frame, facts, inventory.assumptions, inventory.reasons)
