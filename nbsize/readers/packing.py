"""Works out the packed size of each quantized layer, counting shared weights and scales once."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from nbsize.libraries.quantization.reading import Reading
from nbsize.records.inventory import Inventory, LayerRecord, Packing, TensorRecord, element_bits
from nbsize.records.units import packed_bytes

#: The topic of the reason that an inventory has until a copy of the model has been read.
NEEDS_COPY = "quantizers"
#: The topic of the reason why some layers cannot be sized.
PROBLEMS = "quantization"

_MOST_LISTED = 3


@dataclass(slots=True)
class QuantizedLayer:
    layer: LayerRecord
    reading: Reading
    #: The record that carries the params of each of ``reading.weights``.
    holders: dict[str, TensorRecord]
    #: Parameters and buffers that quantization leaves as they are.
    untouched: list[TensorRecord]


def add_packing(inventory: Inventory, layers: list[QuantizedLayer]) -> None:
    counted: set[Hashable] = set()
    problems = defaultdict(list)
    for item in layers:
        reading = item.reading
        item.layer.packing = _packing(item, counted)
        if reading.needs_copy:
            inventory.has_unrun_quantizers = True
            inventory.reasons[NEEDS_COPY] = "Packed sizes need the quantizers to be run on a copy."
        if reading.problem:
            problems[reading.problem].append(item.layer)
        inventory.assumptions += [
            text for text in reading.assumptions if text not in inventory.assumptions
        ]
    if problems:
        sentences = (f"{_listed(found)}: {problem}." for problem, found in problems.items())
        inventory.reasons[PROBLEMS] = " ".join(sentences)


def _packing(item: QuantizedLayer, counted: set[Hashable]) -> Packing:
    reading = item.reading
    weights = [weight for weight in reading.weights.values() if not weight.is_bias]
    bits = max(weights, key=lambda weight: weight.numel).bits if weights else None
    if reading.problem or reading.needs_copy:
        return Packing(bits, None, None)
    if not weights:
        bits = element_bits([record for record in item.untouched if record.role == "parameter"])
    values = sum(record.nbytes or 0 for record in item.untouched)
    scales = sum(nbytes for key, nbytes in reading.scales.items() if key not in counted)
    counted.update(reading.scales)
    for name, weight in reading.weights.items():
        if weight.bits is None or weight.scale_bytes is None:
            return Packing(bits, None, None)
        # A tied weight is packed once for each way in which it is quantized.
        holder = item.holders[name]
        key = id(holder.shared_with or holder), weight
        if key not in counted:
            counted.add(key)
            values += packed_bytes(weight.numel, weight.bits)
            scales += weight.scale_bytes
    return Packing(bits, values + scales, scales)


def _listed(layers: list[LayerRecord]) -> str:
    names = ", ".join(f"{layer.name} ({layer.type})" for layer in layers[:_MOST_LISTED])
    more = len(layers) - _MOST_LISTED
    return f"{names} and {more:,} more" if more > 0 else names
