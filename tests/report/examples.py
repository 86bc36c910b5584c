"""Frames small enough to check by hand."""

import io
from typing import Any

import pandas as pd

import nbsize.accessor  # noqa: F401 (registers df.size_report)
from nbsize.records import schema
from nbsize.records.schema import ROOT


def layer_frame(layers: dict[str, dict[str, Any]], **defaults: Any) -> pd.DataFrame:
    """Parent and depth follow the dotted path. An amount that a row leaves out is 0."""
    rows = [{"layer": name, **_place(name), **defaults, **row} for name, row in layers.items()]
    values = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        blank = 0 if schema.describe(name).additive else None
        values[name] = [row.get(name, blank) for row in rows]
    return schema.build_frame(values, schema.LAYER_COLUMNS)


def tensor_frame(tensors: dict[str, dict[str, Any]]) -> pd.DataFrame:
    rows = []
    for path, row in tensors.items():
        layer = path.rpartition(".")[0] or ROOT
        blanks = dict.fromkeys(schema.TENSOR_COLUMNS)
        known = {"role": "parameter", "dtype": "float32", "params": 0, "trainable_params": 0}
        rows.append(blanks | known | {"tensor": path, "layer": layer} | _place(layer) | row)
    values = {name: [row[name] for row in rows] for name in schema.TENSOR_COLUMNS}
    return schema.build_frame(values, schema.TENSOR_COLUMNS)


def _place(layer: str) -> dict[str, Any]:
    if layer == ROOT:
        return {"parent": None, "depth": 0}
    return {"parent": layer.rpartition(".")[0] or ROOT, "depth": layer.count(".") + 1}


def _holding(kind: str, params: int, activations: int, dtype: str = "float32") -> dict[str, Any]:
    nbytes = params * {"float32": 4, "float16": 2}[dtype]
    return {
        "type": kind,
        "params": params,
        "weight_bytes": nbytes,
        f"bytes_{dtype}": nbytes,
        "activation_bytes": activations,
        "activation_mb": activations / 1e6,
    }


def two_blocks() -> pd.DataFrame:
    """1,000 bytes of weights: 400 in the embedding, 300 in each block."""
    block = {
        "": {"type": "Block", "activation_bytes": 5, "activation_mb": 5e-6},
        ".attn": _holding("Linear", 50, 20),
        ".norm": _holding("LayerNorm", 50, 10, "float16"),
    }
    return layer_frame(
        {
            ROOT: {"type": "Net"},
            "embed": _holding("Embedding", 100, 30),
            "h": {"type": "ModuleList"},
            **{f"h.{i}{name}": row for i in range(2) for name, row in block.items()},
        }
    )


def tied_tensors() -> pd.DataFrame:
    """700 bytes, of which ``head`` shares the 400 of ``embed``."""
    return tensor_frame(
        {
            "embed.weight": {"type": "Embedding", "params": 100, "bytes": 400},
            "h.0.fc.weight": {"type": "Linear", "params": 25, "bytes": 100},
            "h.0.fc.bias": {"type": "Linear", "params": 25, "bytes": 50, "dtype": "float16"},
            "h.1.fc.weight": {"type": "Linear", "params": 25, "bytes": 100},
            "h.1.fc.bias": {"type": "Linear", "params": 25, "bytes": 50, "dtype": "float16"},
            "head.weight": {"type": "Linear", "bytes": 0, "shared_with": "embed.weight"},
        }
    )


def through_csv(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.read_csv(io.StringIO(frame.to_csv()))


def trained() -> pd.DataFrame:
    """One layer with every training figure. Its peaks are 1,000 and 250 bytes."""
    nothing = dict.fromkeys([*schema.INFERENCE_COLUMNS, *schema.TRAINING_COLUMNS], 0)
    layer = {
        "type": "Linear",
        "params": 25,
        "trainable_params": 25,
        "weight_bytes": 100,
        "bytes_float32": 100,
        "saved_bytes": 500,
        "grad_bytes": 100,
        "optimizer_bytes": 200,
        "train_peak_bytes": 950,
        "train_peak_activation_bytes": 500,
        "train_peak_grad_bytes": 100,
        "train_peak_temporary_bytes": 50,
        "inference_peak_bytes": 200,
        "inference_peak_activation_bytes": 100,
    }
    inputs = {"type": "Input", "train_peak_bytes": 50, "inference_peak_bytes": 50}
    rows = {ROOT: {"type": "Net"}, schema.INPUT: inputs, "fc": layer, schema.LOSS: {"type": "Loss"}}
    return layer_frame(rows, **nothing)
