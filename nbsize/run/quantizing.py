"""Memory that quantizing takes where no trace sees it, as doubts for the margin.

Each function gives sentences, with the bytes by which each could raise the peak.
"""

import math

from nbsize.analysis.classify import Footprint
from nbsize.analysis.weight_columns import weight_tensors
from nbsize.hardware.device import Hardware
from nbsize.options.declared import Options
from nbsize.records.inventory import Inventory, element_bits

LOADING = (
    "Loading could take more than a step, since it holds a float weight beside its quantized or "
    "widened copy. The margin allows for that."
)
QUANTO_PACKS = "quanto packs a copy of an unfrozen weight in each call. The margin allows for that."
#: bitsandbytes' temporaries for each element that it quantizes. A GPU makes a float16 copy at most.
_CPU_BYTES, _GPU_BYTES = 15, 2
_HALF_BYTES = 2


def doubts_of(
    footprint: Footprint, inventory: Inventory, options: Options, hardware: Hardware
) -> dict[str, float]:
    found = {
        LOADING: _loading_peak(inventory, options, hardware) - footprint.schedule.peak_bytes(),
        QUANTO_PACKS: _packed_by_quanto(footprint),
    }
    return {text: nbytes for text, nbytes in found.items() if nbytes > 0}


def _loading_peak(inventory: Inventory, options: Options, hardware: Hardware) -> int:
    """transformers quantizes one weight at a time, and PEFT then widens the rest one at a time."""
    packed = [math.prod(item.weight_shape or ()) for item in inventory.layers if item.packing]
    if not (packed and options.alters_model):
        return 0
    floats = [item for layer in inventory.layers if not layer.packing for item in layer.tensors]
    quantizing = widening = 0
    if options.quantize is not None:
        loaded = (element_bits(floats) or 32) // 8
        quantizing = max(packed) * (loaded + (_GPU_BYTES if hardware.is_cuda else _CPU_BYTES))
    if options.lora is not None and options.weight_dtype is None:
        widening = _HALF_BYTES * max((item.params or 0 for item in floats), default=0)
    weights = sum(item.nbytes or 0 for layer in inventory.layers for item in weight_tensors(layer))
    return weights + max(quantizing, widening)


def _packed_by_quanto(footprint: Footprint) -> int:
    """It packs only a plain tensor, so a phantom stays at a byte for each weight."""
    made = (item for item in footprint.lifetimes if item.op.name == "quanto::quantize_affine")
    return max((math.prod(item.form[0] or ()) for item in made if item.form), default=0)
