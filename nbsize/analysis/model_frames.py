"""Assembles the layer frame and the tensor frame."""

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.analysis import traced_columns
from nbsize.analysis.classify import Footprint
from nbsize.analysis.requirement import Demand
from nbsize.analysis.weight_columns import tensor_rows, total, weight_row
from nbsize.hardware.device import CPU, Hardware
from nbsize.records import schema
from nbsize.records.inventory import Inventory, LayerRecord
from nbsize.records.layer_columns import (
    CUDA_COLUMNS,
    MARGIN_COLUMNS,
    RANK_COLUMNS,
    WEIGHT_COLUMNS,
)
from nbsize.records.schema import INPUT, LOSS, ROOT
from nbsize.records.trace import PassName, Trace

Cells = dict[str, list[Any]]


def tensor_frame(inventory: Inventory) -> pd.DataFrame:
    rows = tensor_rows(inventory)
    cells = {name: [row[name] for row in rows] for name in schema.TENSOR_COLUMNS}
    return schema.build_frame(cells, schema.TENSOR_COLUMNS)


def layer_frame(
    inventory: Inventory,
    calls: Trace | None = None,
    footprints: Mapping[PassName, Footprint] | None = None,
    hardware: Hardware = CPU,
    growth: Counter[str] | None = None,
    demands: Mapping[PassName, Demand] | None = None,
    main_pass: PassName = "train",
) -> pd.DataFrame:
    """``calls`` is the trace that describes the layers' calls. What was not traced is ``<NA>``."""
    footprints = footprints or {}
    layers = list(inventory.layers)
    if calls:
        layers.insert(1, LayerRecord(INPUT, "Input", ROOT, 1))
    if "train" in footprints:
        layers.append(LayerRecord(LOSS, "Loss", ROOT, 1))
    names = [layer.name for layer in layers]
    cells = _weight_cells(layers)
    columns = _memory_columns(footprints) | traced_columns.flop_columns(footprints, names)
    if calls:
        columns |= traced_columns.call_columns(calls, names)
    if growth is not None:
        columns["growth_bytes"] = growth
    is_on_gpu = hardware.family.allocator is not None and bool(footprints)
    columns |= {"card": {ROOT: hardware.name}, "main_pass": {ROOT: main_pass}}
    if demands and None not in cells["weight_bytes"]:
        columns |= traced_columns.margin_columns(demands)
        for name, demand in demands.items() if is_on_gpu else ():
            columns |= traced_columns.gpu_columns(demand, footprints[name])
    if is_on_gpu:
        columns["context_bytes"] = Counter({ROOT: hardware.context_bytes})
    left_out: set[str] = set()
    if footprints and hardware.family.has_host_memory:
        columns |= traced_columns.host_columns(footprints.values())
    else:
        left_out.add("host_peak_bytes")
    if inventory.mesh_shape or any(item.has_communication for item in footprints.values()):
        columns |= traced_columns.communication_columns(footprints)
    else:
        left_out |= set(RANK_COLUMNS)
    if is_on_gpu and hardware.nccl_bytes:
        columns["nccl_bytes"] = Counter({ROOT: hardware.nccl_bytes})
    else:
        left_out.add("nccl_bytes")
    if not is_on_gpu:
        left_out |= {*CUDA_COLUMNS, "context_bytes"}
    if not footprints:
        left_out |= set(MARGIN_COLUMNS)
    for column in schema.LAYER_COLUMNS:
        if column not in cells and column not in left_out:
            cells[column] = _cells(columns.get(column), names)
    if footprints:
        _derive(cells, has_inference="inference" in footprints)
    return schema.build_frame(_headlines_outermost(cells), schema.LAYER_COLUMNS)


def _headlines_outermost(cells: Cells) -> Cells:
    """pandas shows the first ten and the last ten columns of a wide frame, fewer in a terminal."""
    by_dtype = [name for name in cells if name.startswith(schema.DTYPE_PREFIX)]
    first = ["layer", "type", "params", "weight_bytes", *by_dtype[:5], "activation_mb"]
    last = ["inference_peak_bytes", "train_peak_bytes"]
    order = [
        *first,
        *by_dtype,
        "output_shape",
        *(name for name in cells if name not in last),
        *last,
    ]
    return {name: cells[name] for name in order}


def _memory_columns(footprints: Mapping[PassName, Footprint]) -> traced_columns.Columns:
    inference, train = footprints.get("inference"), footprints.get("train")
    columns: traced_columns.Columns = {}
    if forward := inference or train:
        columns |= traced_columns.forward_columns(forward)
    if inference:
        columns |= traced_columns.inference_columns(inference)
    if train:
        columns |= traced_columns.train_columns(train)
    return columns


def _cells(by_layer: Mapping[str, Any] | None, layers: list[str]) -> list[Any]:
    if by_layer is None:
        return [None] * len(layers)
    absent = 0 if isinstance(by_layer, Counter) else None
    return [by_layer.get(layer, absent) for layer in layers]


def _weight_cells(layers: list[LayerRecord]) -> Cells:
    rows = [weight_row(layer) for layer in layers]
    by_dtype = sorted(set().union(*rows) - WEIGHT_COLUMNS.keys())
    names = list(WEIGHT_COLUMNS)
    position = names.index("weight_bytes") + 1
    names[position:position] = by_dtype
    cells = {name: list(map(operator.itemgetter(name), rows)) for name in WEIGHT_COLUMNS}
    cells |= {name: [row.get(name, 0) for row in rows] for name in by_dtype}
    cells["rows_inside"] = _rows_inside(layers)
    return {name: cells[name] for name in names}


def _rows_inside(layers: list[LayerRecord]) -> list[int]:
    """Each layer comes after its parent, so in reverse its count is complete when it is reached."""
    inside: dict[str | None, int] = {}
    for layer in reversed(layers):
        inside[layer.parent] = inside.get(layer.parent, 0) + inside.get(layer.name, 0) + 1
    return [inside.get(layer.name, 0) for layer in layers]


def _derive(cells: Cells, *, has_inference: bool) -> None:
    def added(*names: str) -> list[int | None]:
        return [total(parts) for parts in zip(*(cells[name] for name in names), strict=True)]

    cells["activation_mb"] = [n / 1e6 for n in cells["activation_bytes"]]
    if has_inference:
        cells["inference_bytes"] = added("weight_bytes", "activation_bytes")
    cells["train_bytes"] = added("weight_bytes", "saved_bytes", "grad_bytes", "optimizer_bytes")
    # A trace has only the weights whose size is known.
    for name in ("inference_peak_bytes", "train_peak_bytes"):
        pairs = zip(cells[name], cells["weight_bytes"], strict=True)
        cells[name] = [None if weights is None else peak for peak, weights in pairs]
