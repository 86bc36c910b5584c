"""What a model's weights would pack to, were they quantized."""

import fnmatch
import math
import numbers
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from nbsize.records import notes
from nbsize.records.errors import suggestion, unknown_choice
from nbsize.records.inventory import Shape, named_bits
from nbsize.records.schema import abridged, first_shape
from nbsize.records.units import packed_bytes
from nbsize.report.aggregate import check_count
from nbsize.report.frames import require
from nbsize.report.hierarchy import optional_cells

Names = str | type | Iterable[str | type]
GroupSize = int | Literal["tensor"] | None

_DEFAULT_TYPES = re.compile("Linear|Dense|Conv")
#: What scales and zero points may be stored as.
_SCALE_DTYPES = (
    *("float64", "int64", "float32", "int32", "float16", "bfloat16", "int16"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int8", "uint8"),
)
_WIDE_FLOAT = re.compile(r"b?float(16|32|64)")

#: Keras's layers, and the ``Conv1D`` of Hugging Face, which is a linear layer.
_OUTPUTS_LAST = re.compile(r"(Dense|Conv\dD)$")


@dataclass(frozen=True)
class Scheme:
    bits: float
    group_size: GroupSize
    symmetric: bool
    #: None stands for the layer's own float dtype.
    scale_dtype: object
    #: None stands for integers as wide as the weights.
    zero_point_dtype: object

    def __post_init__(self) -> None:
        if isinstance(self.bits, bool) or not isinstance(self.bits, numbers.Real):
            raise TypeError(f"bits must be a number, not {self.bits!r}.")
        if not 0 < float(self.bits) <= 64:
            raise ValueError(f"bits must be above 0 and at most 64, not {self.bits}.")
        if self.group_size not in (None, "tensor"):
            check_count(self.group_size, 'group_size, unless None or "tensor",', least=1)
        if self.symmetric and self.zero_point_dtype is not None:
            raise ValueError("A symmetric scheme has no zero points: pass symmetric=False.")
        for dtype in (self.scale_dtype, self.zero_point_dtype):
            if dtype is not None:
                _bits_of(dtype)

    def scale_bytes(self, weight: Shape, layer_type: str | None, dtypes: str | None) -> int:
        own_float = _WIDE_FLOAT.search(dtypes or "")
        scale_dtype = self.scale_dtype or (own_float[0] if own_float else "float32")
        groups = self._groups(weight, layer_type)
        scales = packed_bytes(groups, _bits_of(scale_dtype))
        if self.symmetric:
            return scales
        zero_bits = _bits_of(self.zero_point_dtype) if self.zero_point_dtype else self.bits
        return scales + packed_bytes(groups, zero_bits)

    def _groups(self, weight: Shape, layer_type: str | None) -> int:
        """A group never spans two output channels, so the last of each may be short."""
        if self.group_size == "tensor":
            return 1
        channels = weight[_output_axis(layer_type)]
        if self.group_size is None:
            return channels
        return channels * math.ceil(math.prod(weight) / channels / self.group_size)

    def __str__(self) -> str:
        if self.group_size is None:
            grouping = "per channel"
        elif self.group_size == "tensor":
            grouping = "per tensor"
        else:
            grouping = f"in groups of {self.group_size}"
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        return f"{self.bits:g} bits, {symmetry}, {grouping}"


def quantized(
    frame: pd.DataFrame,
    scheme: Scheme,
    types: Names | None,
    layers: Names | None,
    exclude: Names | None,
) -> pd.DataFrame:
    """Rewrite ``bits``, ``packed_bytes`` and ``scale_bytes`` of a normalized layer frame."""
    changing = ("bits", "packed_bytes", "scale_bytes")
    require(frame, ["type", "params", "weight_shape", *changing], "quantized()")
    chosen = _chosen(frame, types, layers, exclude)
    names, kinds, dtypes, params, shapes = (
        optional_cells(frame, name) for name in ("layer", "type", "dtype", "params", "weight_shape")
    )
    bits, packed, scales = (optional_cells(frame, name) for name in changing)
    count = 0
    skipped_by_reason = defaultdict(list)
    for row in chosen:
        weight = first_shape(shapes[row]) or ()
        elements = math.prod(weight)
        if len(weight) < 2 or not elements:
            continue
        if reason := _reason_to_leave(weight, params[row]):
            skipped_by_reason[reason].append(names[row])
            continue
        count += 1
        new_scales = scheme.scale_bytes(weight, kinds[row], dtypes[row])
        if None in (bits[row], packed[row], scales[row]):
            packed[row] = None
        else:
            # Biases and whatever else the layer holds beside its weight keep their size.
            rest = packed[row] - scales[row] - packed_bytes(elements, bits[row])
            packed[row] = rest + packed_bytes(elements, scheme.bits) + new_scales
        bits[row], scales[row] = scheme.bits, new_scales
    if not count:
        raise ValueError(
            "None of the chosen layers owns a single weight of two or more dimensions. "
            'Choose others with types= or layers=; layers="*" takes every layer that does.'
        )

    result = frame.assign(
        bits=pd.array(bits, dtype="Float64"),
        packed_bytes=pd.array(packed, dtype="Int64"),
        scale_bytes=pd.array(scales, dtype="Int64"),
    )
    noun = "layer" if count == 1 else "layers"
    remarks = [
        f"What if: {count:,} {noun} at {scheme}. "
        "Only bits, packed_bytes and scale_bytes reflect that."
    ]
    for reason, skipped in skipped_by_reason.items():
        remarks.append(f"Not quantized, because {reason}: {abridged(skipped)}.")
    assumptions = [*notes.assumptions(frame), *remarks]
    result.attrs = dict(result.attrs)
    facts = notes.facts(frame)
    facts["what_if"] = " and ".join(str(each) for each in (facts.get("what_if"), scheme) if each)
    return notes.annotate(result, facts, assumptions, notes.reasons(frame))


def outputs_come_last(layer_type: str | None) -> bool:
    return bool(_OUTPUTS_LAST.search(layer_type or ""))


def _reason_to_leave(weight: Shape, params: int | None) -> str | None:
    if params is None:
        return None
    if params < math.prod(weight):
        return "the weight is tied to another layer's"
    # More than a bias or two: a recurrent layer, say.
    if params > math.prod(weight) + 2 * max(weight):
        return "the layer has several weight matrices"
    return None


def _chosen(
    frame: pd.DataFrame, types: Names | None, layers: Names | None, exclude: Names | None
) -> list[int]:
    names = frame["layer"].tolist()
    kinds = frame["type"].fillna("").tolist()
    rows = set(range(len(frame)))
    if types is not None:
        wanted = _as_names(types)
        for name in wanted:
            if name not in kinds:
                hint = suggestion(name, filter(None, kinds))
                raise ValueError(f"No layer has the type {name!r}.{hint}")
        rows = {row for row in rows if kinds[row] in wanted}
    elif layers is None:
        rows = {row for row in rows if _DEFAULT_TYPES.search(kinds[row])}
    if layers is not None:
        rows &= _matching(names, layers)
    if exclude is not None:
        rows -= _matching(names, exclude)
    return sorted(rows)


def _matching(names: list[str], patterns: Names) -> set[int]:
    """The layers that a glob names, and those inside them."""
    rows: set[int] = set()
    for pattern in _as_names(patterns):
        glob = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
        found = {row for row, name in enumerate(names) if name == pattern or glob.match(name)}
        if not found:
            raise ValueError(f"No layer matches {pattern!r}.{suggestion(pattern, names)}")
        rows |= found
    return rows


def _as_names(names: Names) -> list[str]:
    several = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [name.__name__ if isinstance(name, type) else str(name) for name in several]


def _bits_of(dtype: object) -> int:
    name = str(dtype).removeprefix("torch.")
    if name not in _SCALE_DTYPES:
        raise unknown_choice("dtype", name, _SCALE_DTYPES)
    return named_bits(name)


def _output_axis(layer_type: str | None) -> int:
    """The dimension of a layer's weight that runs over its output channels."""
    if outputs_come_last(layer_type):
        return -1
    return 1 if "ConvTranspose" in (layer_type or "") else 0
