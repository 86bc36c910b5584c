"""Assembles the layer frame and the tensor frame."""

import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from nbsize.analysis.classify import Footprint, Lifetime
from nbsize.analysis.liveness import Schedule
from nbsize.analysis.requirement import Demand
from nbsize.analysis.weight_columns import tensor_rows, total, weight_row
from nbsize.hardware.device import CPU, Hardware
from nbsize.records import schema
from nbsize.records.inventory import Inventory, LayerRecord
from nbsize.records.job_columns import JOB_COLUMNS, JOB_CUDA_COLUMNS, JOB_RANK_COLUMNS
from nbsize.records.layer_columns import (
    CARD_COLUMNS,
    CUDA_COLUMNS,
    MARGIN_COLUMNS,
    PIPELINE_COLUMNS,
    RANK_COLUMNS,
    WEIGHT_COLUMNS,
)
from nbsize.records.schema import INPUT, LOSS, ROOT
from nbsize.records.trace import LayerCall, PassName, Trace

Cells = dict[str, list[Any]]

#: Each maps a layer to its cell. A ``Counter`` gives 0 for a layer it lacks, and others ``<NA>``.
Columns = dict[str, Mapping[str, Any]]

_MOST_SHAPES = 4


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
    of_job: Columns | None = None,
    of_pipeline: Columns | None = None,
) -> pd.DataFrame:
    """``calls`` is the trace that describes the layers' calls. What was not traced is ``<NA>``.

    ``of_job`` has a job's own columns, and those that a job finds in its own way.
    ``of_pipeline`` is the same for a pipeline.
    """
    footprints = footprints or {}
    layers = list(inventory.layers)
    if calls or of_job:
        layers.insert(1, LayerRecord(INPUT, "Input", ROOT, 1))
    if "train" in footprints:
        layers.append(LayerRecord(LOSS, "Loss", ROOT, 1))
    names = [layer.name for layer in layers]
    cells = _weight_cells(layers)
    columns = _traced_columns(footprints, names)
    columns |= {"card": {ROOT: hardware.name}, "main_pass": {ROOT: main_pass}}
    if calls:
        columns |= call_columns(calls, names)
    if growth is not None:
        columns["growth_bytes"] = growth
    # A model's trace has only the weights whose size is known. A job's saw them all being made.
    is_traced = [bool(of_job) or weights is not None for weights in cells["weight_bytes"]]
    if demands and all(is_traced):
        columns |= _margin_columns(demands)
        for name, demand in demands.items():
            columns |= _overhead_columns(demand, footprints[name])
    columns["context_bytes"] = Counter({ROOT: hardware.context_bytes})
    columns["nccl_bytes"] = Counter({ROOT: hardware.nccl_bytes})
    columns |= of_job or of_pipeline or {}
    left_out = _inapplicable(inventory, footprints.values(), hardware, is_job=bool(of_job))
    left_out |= set() if of_pipeline else set(PIPELINE_COLUMNS)
    for column in schema.JOB_LAYER_COLUMNS:
        if column not in cells and column not in left_out:
            cells[column] = _cells(columns.get(column), names)
    if footprints:
        _derive(cells, is_traced, has_inference="inference" in footprints)
    return schema.build_frame(_headlines_outermost(cells), schema.JOB_LAYER_COLUMNS)


def _headlines_outermost(cells: Cells) -> Cells:
    """pandas shows the first ten and the last ten columns of a wide frame, fewer in a terminal."""
    by_dtype = [name for name in cells if name.startswith(schema.DTYPE_PREFIX)]
    first = ["layer", "type", "params", "weight_bytes", *by_dtype[:5], "activation_mb"]
    peaks = ("setup_peak_bytes", "inference_peak_bytes", "train_peak_bytes")
    last = [name for name in peaks if name in cells]
    rest = [name for name in cells if name not in last]
    return {name: cells[name] for name in [*first, *by_dtype, "output_shape", *rest, *last]}


def _inapplicable(
    inventory: Inventory, footprints: Collection[Footprint], hardware: Hardware, *, is_job: bool
) -> set[str]:
    """The columns that this frame goes without. Any other that has no figures is ``<NA>``."""
    has_ranks = inventory.mesh_shape or any(item.has_communication for item in footprints)
    groups: list[tuple[object, Iterable[str]]] = [
        (footprints, [*MARGIN_COLUMNS, *CUDA_COLUMNS, *CARD_COLUMNS]),
        (is_job, JOB_COLUMNS),
        (has_ranks, [*RANK_COLUMNS, *JOB_RANK_COLUMNS]),
        (hardware.family.allocator, [*CUDA_COLUMNS, *JOB_CUDA_COLUMNS, "context_bytes"]),
        (hardware.family.has_host_memory, ["host_peak_bytes"]),
        (hardware.nccl_bytes, ["nccl_bytes"]),
    ]
    return {name for applies, names in groups if not applies for name in names}


def _cells(by_layer: Mapping[str, Any] | None, layers: list[str]) -> list[Any]:
    if by_layer is None:
        return [None] * len(layers)
    absent = 0 if isinstance(by_layer, Counter) else None
    return list(map(by_layer.get, layers, repeat(absent)))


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


def _derive(cells: Cells, is_traced: list[bool], *, has_inference: bool) -> None:
    def added(*names: str) -> list[int | None]:
        return [total(parts) for parts in zip(*(cells[name] for name in names), strict=True)]

    cells["activation_mb"] = [n / 1e6 for n in cells["activation_bytes"]]
    if has_inference:
        cells["inference_bytes"] = added("weight_bytes", "activation_bytes")
    cells["train_bytes"] = added("weight_bytes", "saved_bytes", "grad_bytes", "optimizer_bytes")
    for name in ("inference_peak_bytes", "train_peak_bytes"):
        pairs = zip(cells[name], is_traced, strict=True)
        cells[name] = [peak if is_known else None for peak, is_known in pairs]


def call_columns(trace: Trace, layers: Iterable[str]) -> Columns:
    calls: dict[str, list[LayerCall]] = defaultdict(list)
    elements: Counter[str] = Counter()
    nbytes: Counter[str] = Counter()
    for call in trace.calls():
        calls[call.layer].append(call)
        elements[call.layer] += call.output_elements
        nbytes[call.layer] += call.output_bytes
    counts = {name: len(calls.get(name, ())) for name in layers if name not in trace.hidden_layers}
    return {
        "calls": counts | {LOSS: 1},
        "inputs": {layer: _inputs(items) for layer, items in calls.items()},
        "output_shape": {layer: _shapes(items) for layer, items in calls.items()},
        "output_elements": elements,
        "output_bytes": nbytes,
    }


def forward_columns(footprint: Footprint, layers: list[str]) -> Columns:
    made = (x for x in footprint.lifetimes if x.op.phase == "forward" and not x.persistent)
    return {
        "activation_bytes": _of_category(made, "activation"),
        "flops": footprint.step_flops.by_layer(layers, forward_only=True),
    }


def _traced_columns(footprints: Mapping[PassName, Footprint], layers: list[str]) -> Columns:
    columns: Columns = {}
    for name, footprint in footprints.items():
        columns[f"{name}_peak_bytes"] = _by_layer(footprint.at_peak)
        columns[f"{name}_peak_phase"] = {ROOT: footprint.peak_phase}
        for category in ("activation", "grad", "optimizer", "temporary", "communication"):
            columns[f"{name}_peak_{category}_bytes"] = _of_category(footprint.at_peak, category)
    if footprints:
        on_host = (_by_layer(footprint.at_host_peak) for footprint in footprints.values())
        columns["host_peak_bytes"] = max(on_host, key=lambda amounts: sum(amounts.values()))
    inference, train = footprints.get("inference"), footprints.get("train")
    if forward := inference or train:
        columns |= forward_columns(forward, layers)
    if inference:
        columns["kv_cache_bytes"] = _by_layer(item for item in inference.lifetimes if item.kv_cache)
    if train:
        is_grad = [item.category == "grad" for item in train.lifetimes]
        is_saved = [item.saved for item in train.lifetimes]
        columns["saved_bytes"] = most_at_once(train.lifetimes, train.schedule, is_saved)
        columns["grad_bytes"] = most_at_once(train.lifetimes, train.schedule, is_grad)
        columns["optimizer_bytes"] = _of_category(train.at_peak, "optimizer")
        columns["train_flops"] = train.step_flops.by_layer(layers, forward_only=False)
    return columns


def _overhead_columns(demand: Demand, footprint: Footprint) -> Columns:
    columns: Columns = {
        f"{demand.name}_{part}_bytes": Counter({ROOT: nbytes})
        for part, nbytes in demand.overhead().items()
    }
    # What the allocator caches depends on the stretch of the run that was skipped.
    if footprint.is_abridged and not demand.hardware.allocator.is_expandable:
        columns[f"{demand.name}_cached_bytes"] = {}
    return columns


def _margin_columns(demands: Mapping[PassName, Demand]) -> Columns:
    needs = {name: demand.need() for name, demand in demands.items()}
    leaking = [name for name, need in needs.items() if need.growth]
    premises = dict.fromkeys(text for need in needs.values() for text in need.premises)
    columns: Columns = {
        "leaks": {ROOT: schema.LIST_SEPARATOR.join(leaking) or None},
        "premises": {ROOT: schema.join_sentences(premises)},
    }
    for name, need in needs.items():
        columns[f"{name}_margin_bytes"] = Counter({ROOT: need.margin})
        columns[f"{name}_doubts"] = {ROOT: need.doubts or None}
    return columns


def _by_layer(lifetimes: Iterable[Lifetime]) -> Counter[str]:
    amounts: dict[str, int] = defaultdict(int)
    for lifetime in lifetimes:
        amounts[lifetime.layer] += lifetime.nbytes
    return Counter(amounts)


def most_at_once(lifetimes: list[Lifetime], schedule: Schedule, counts: list[bool]) -> Counter[str]:
    """A step may run backward several times, and what is freed in between does not add up."""
    indices, is_made = schedule.changes(steady=True)
    wanted = np.array(counts, dtype=bool)[indices]
    live: dict[str, int] = defaultdict(int)
    most: dict[str, int] = defaultdict(int)
    for index, made in zip(indices[wanted].tolist(), is_made[wanted].tolist(), strict=True):
        item = lifetimes[index]
        live[item.layer] += item.nbytes if made else -item.nbytes
        if live[item.layer] > most[item.layer]:
            most[item.layer] = live[item.layer]
    return Counter(most)


def _of_category(lifetimes: Iterable[Lifetime], category: str) -> Counter[str]:
    return _by_layer(item for item in lifetimes if item.category == category)


def _inputs(calls: list[LayerCall]) -> str | None:
    names = dict.fromkeys(name for call in calls for name in call.inputs)
    return schema.LIST_SEPARATOR.join(names) or None


def _shapes(calls: list[LayerCall]) -> str | None:
    distinct = dict.fromkeys(call.output_shapes for call in calls)
    texts = [schema.abridged(map(schema.shape_text, shapes), _MOST_SHAPES) for shapes in distinct]
    return schema.abridged(filter(None, texts), _MOST_SHAPES, schema.CALL_SEPARATOR) or None
