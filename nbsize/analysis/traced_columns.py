"""The columns that follow from traces. Each maps a layer to its cell.

A ``Counter`` gives 0 for a layer that it lacks, and any other mapping gives ``<NA>``.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nbsize.analysis.classify import Category, Footprint, Lifetime
from nbsize.analysis.requirement import Demand
from nbsize.records import schema
from nbsize.records.trace import LayerCall, PassName, Trace

Columns = dict[str, Mapping[str, Any]]

_MOST_SHAPES = 4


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
        "calls": counts | {schema.LOSS: 1},
        "inputs": {layer: _inputs(items) for layer, items in calls.items()},
        "output_shape": {layer: _shapes(items) for layer, items in calls.items()},
        "output_elements": elements,
        "output_bytes": nbytes,
    }


def forward_columns(footprint: Footprint) -> Columns:
    made_in_forward = (
        item for item in footprint.lifetimes if item.op.phase == "forward" and not item.persistent
    )
    return {"activation_bytes": _of_category(made_in_forward, "activation")}


def inference_columns(footprint: Footprint) -> Columns:
    peak = footprint.at_peak
    return {
        "kv_cache_bytes": _by_layer(item for item in footprint.lifetimes if item.kv_cache),
        "inference_peak_bytes": _by_layer(peak),
        "inference_peak_phase": {schema.ROOT: footprint.peak_phase},
        "inference_peak_activation_bytes": _of_category(peak, "activation"),
        "inference_peak_temporary_bytes": _of_category(peak, "temporary"),
    }


def train_columns(footprint: Footprint) -> Columns:
    peak = footprint.at_peak
    return {
        "saved_bytes": _most_at_once(footprint, [item.saved for item in footprint.lifetimes]),
        "grad_bytes": _most_at_once(
            footprint, [item.category == "grad" for item in footprint.lifetimes]
        ),
        "optimizer_bytes": _of_category(peak, "optimizer"),
        "train_peak_bytes": _by_layer(peak),
        "train_peak_phase": {schema.ROOT: footprint.peak_phase},
        "train_peak_activation_bytes": _of_category(peak, "activation"),
        "train_peak_grad_bytes": _of_category(peak, "grad"),
        "train_peak_temporary_bytes": _of_category(peak, "temporary"),
    }


def flop_columns(footprints: Mapping[PassName, Footprint], layers: list[str]) -> Columns:
    columns: Columns = {}
    if forward := footprints.get("inference") or footprints.get("train"):
        columns["flops"] = forward.step_flops.by_layer(layers, forward_only=True)
    if train := footprints.get("train"):
        columns["train_flops"] = train.step_flops.by_layer(layers, forward_only=False)
    return columns


def gpu_columns(demand: Demand, footprint: Footprint) -> Columns:
    columns: Columns = {
        f"{demand.name}_{part}_bytes": Counter({schema.ROOT: nbytes})
        for part, nbytes in demand.overhead().items()
    }
    # What the allocator caches depends on the stretch of the run that was skipped.
    if footprint.is_abridged and not demand.hardware.allocator.is_expandable:
        columns[f"{demand.name}_cached_bytes"] = {}
    return columns


def margin_columns(demands: Mapping[PassName, Demand]) -> Columns:
    needs = {name: demand.need() for name, demand in demands.items()}
    leaking = [name for name, need in needs.items() if need.growth]
    premises = dict.fromkeys(text for need in needs.values() for text in need.premises)
    columns: Columns = {
        "leaks": {schema.ROOT: schema.LIST_SEPARATOR.join(leaking) or None},
        "premises": {schema.ROOT: schema.join_sentences(premises)},
    }
    for name, need in needs.items():
        columns[f"{name}_margin_bytes"] = Counter({schema.ROOT: need.margin})
        columns[f"{name}_doubts"] = {schema.ROOT: need.doubts or None}
    return columns


def communication_columns(footprints: Mapping[PassName, Footprint]) -> Columns:
    return {
        f"{name}_peak_communication_bytes": _of_category(footprint.at_peak, "communication")
        for name, footprint in footprints.items()
    }


def host_columns(footprints: Iterable[Footprint]) -> Columns:
    peaks = (_by_layer(footprint.at_host_peak) for footprint in footprints)
    highest = max(peaks, key=lambda by_layer: by_layer.total())
    return {"host_peak_bytes": highest}


def _by_layer(lifetimes: Iterable[Lifetime]) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for lifetime in lifetimes:
        amounts[lifetime.layer] += lifetime.nbytes
    return amounts


def _most_at_once(footprint: Footprint, counts: list[bool]) -> Counter[str]:
    """A step may run backward several times, and what is freed in between does not add up."""
    indices, is_made = footprint.schedule.changes(steady=True)
    wanted = np.array(counts, dtype=bool)[indices]
    live: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for index, made in zip(indices[wanted].tolist(), is_made[wanted].tolist(), strict=True):
        item = footprint.lifetimes[index]
        live[item.layer] += item.nbytes if made else -item.nbytes
        most[item.layer] = max(most[item.layer], live[item.layer])
    return most


def _of_category(lifetimes: Iterable[Lifetime], category: Category) -> Counter[str]:
    return _by_layer(item for item in lifetimes if item.category == category)


def _inputs(calls: list[LayerCall]) -> str | None:
    names = dict.fromkeys(name for call in calls for name in call.inputs)
    return schema.LIST_SEPARATOR.join(names) or None


def _shapes(calls: list[LayerCall]) -> str | None:
    distinct = dict.fromkeys(call.output_shapes for call in calls)
    texts = [schema.abridged(map(schema.shape_text, shapes), _MOST_SHAPES) for shapes in distinct]
    return schema.abridged(filter(None, texts), _MOST_SHAPES, schema.CALL_SEPARATOR) or None
