"""Telling which of nbsize's frames a DataFrame is, from its headers.

Users add and drop columns, and spreadsheets respell headers. So no single column decides: the kind
is the one that accounts for the most headers, among those whose key columns are there.
"""

import functools
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Literal

import pandas as pd

from nbsize.records import notes, schema
from nbsize.records.layer_columns import Column

FrameKind = Literal["layer", "tensor", "timeline", "allocations", "sweep", "compare", "advice"]

DECLARED: dict[FrameKind, Mapping[str, Column]] = {
    "layer": schema.LAYER_COLUMNS,
    "tensor": schema.TENSOR_COLUMNS,
    "timeline": schema.TIMELINE_COLUMNS,
    "allocations": schema.ALLOCATION_COLUMNS,
    "sweep": schema.SWEEP_COLUMNS,
    "compare": schema.LAYER_COLUMNS | schema.COMPARE_COLUMNS,
    # Nothing is computed from it, so its cells are left as they are.
    "advice": {},
}

#: The headers that speak for a kind, where those are not its declared ones.
_EVIDENCE: dict[FrameKind, set[str]] = {
    "compare": {
        *("layer", "type", "parent", "depth"),
        *(*schema.COMPARED_DESCRIPTIONS, *schema.COMPARED_AMOUNTS, *schema.COMPARE_COLUMNS),
    },
    "advice": set(schema.ADVICE_COLUMNS),
}
#: A frame can be of a kind only if it has all of one of these sets. The first kind wins a tie.
_KEYS: dict[FrameKind, list[set[str]]] = {
    "layer": [{"layer"}],
    "compare": [{"model", "present", "layer"}],
    "sweep": [{"train_required_bytes"}, {"inference_required_bytes"}],
    "tensor": [{"layer", "tensor"}, {"layer", "bytes"}, {"layer", "role"}],
    "timeline": [{"live_bytes"}, {"step", "phase", "op"}],
    "allocations": [{"bytes", name} for name in ("source", "category", "op", "phase")],
    "advice": [{"change", name} for name in ("options", "required_bytes", "spare_bytes")],
}
_ROLES = {role for column in schema.LAYER_COLUMNS.values() for role in column.roles}
_ALL_HEADERS = set().union(*DECLARED.values(), *_EVIDENCE.values())
#: A dtype's name has a width in it, unlike that of a user's ``Bytes moved``.
_DTYPE_HEADER = re.compile(schema.DTYPE_PREFIX + r"(\w*\d\w*|bool)")
_SEPARATORS = {";": "';'", "\t": r"'\t'", ",": "','", "|": "'|'"}
#: How far down to look for the real header.
_TITLE_ROWS = 20


def kind_of(frame: pd.DataFrame) -> FrameKind:
    """Which function made the frame. A ValueError if none of nbsize's did."""
    notes.refuse_newer_format(frame)
    headers = _headers(frame)
    kinds = _likeliest_first(headers)
    # A column called `role` is a user's own, unless it holds the roles of tensors.
    if kinds[:1] == ("tensor",) and not {"tensor", "bytes"} & set(map(_plain, headers)):
        roles = [frame[name] for name in frame.columns if _plain(name) == "role"]
        if roles and "layer" in kinds and not _ROLES.issuperset(roles[0].dropna()):
            return "layer"
    if not kinds:
        raise ValueError(_why_unrecognised(frame))
    return kinds[0]


def respellings(frame: pd.DataFrame, kind: FrameKind) -> dict[Hashable, str]:
    """nbsize's name for each header that differs from it only in case or spaces."""
    headers = _headers(frame)
    return {
        header: name
        for header in headers
        if (name := _plain(header)) not in headers and _is_declared(name, kind)
    }


def listed(columns: Iterable[object]) -> str:
    names = [repr(name) for name in columns]
    noun = "columns" if len(names) > 1 else "column"
    return f"the {noun} {', '.join(names)}"


def _headers(frame: pd.DataFrame) -> tuple[Hashable, ...]:
    return (*frame.columns.tolist(), *(name for name in frame.index.names if name is not None))


def _plain(header: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(header).strip().lower())


def _is_declared(name: str, kind: FrameKind) -> bool:
    if kind == "sweep" and name == "batch_size":
        # Of a sweep's options, only this one changes how it is drawn.
        return True
    return name in DECLARED[kind] or (kind == "layer" and bool(_DTYPE_HEADER.fullmatch(name)))


@functools.lru_cache(maxsize=64)
def _likeliest_first(headers: tuple[Hashable, ...]) -> tuple[FrameKind, ...]:
    names = set(map(_plain, headers))
    kinds = [kind for kind, keys in _KEYS.items() if any(key <= names for key in keys)]
    if "layer" in kinds and not any(map(_is_amount_of_a_layer, names)):
        kinds.remove("layer")

    def evidence(kind: FrameKind) -> int:
        return len(names.intersection(_EVIDENCE.get(kind) or DECLARED[kind]))

    return tuple(sorted(kinds, key=evidence, reverse=True))


def _is_amount_of_a_layer(name: str) -> bool:
    column = schema.describe(name)
    return column is not None and column.additive


def _why_unrecognised(frame: pd.DataFrame) -> str:
    if separator := _separator_in(frame.columns):
        return f"The frame's columns are run together. Read the file with sep={separator}."
    # Where the first line has fewer cells than the others, read_csv takes the rest for an index.
    top = frame.head(_TITLE_ROWS)
    for label, cells in zip(top.index, top.to_numpy().tolist(), strict=True):
        row = [*(label if isinstance(label, tuple) else [label]), *cells]
        separator = _separator_in(row)
        if separator or _is_header(row):
            return (
                "The frame's header is among its rows, so the file has a title or blank rows above "
                "that. Skip them with skiprows="
                + (f", and pass sep={separator}." if separator else ".")
            )
    names = set(map(_plain, _headers(frame)))
    missing = [name for name in ("layer", "params", "weight_bytes") if name not in names]
    return (
        f"This is not an nbsize frame: it lacks {listed(missing)}. "
        "Make one with nbsize.frame(model)."
    )


def _is_header(cells: Iterable[object]) -> bool:
    return len(_ALL_HEADERS.intersection(_plain(cell).strip('"') for cell in cells)) > 1


def _separator_in(cells: Iterable[object]) -> str | None:
    """As Python code, the separator of a whole header that stands in one of the cells."""
    for cell in cells:
        for separator, code in _SEPARATORS.items():
            if _is_header(str(cell).split(separator)):
                return code
    return None
