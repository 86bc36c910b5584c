"""What the fused attention kernels hold while they run.

Flash follows torch's ``flash_api.cpp``, and the memory-efficient kernel ``attention_backward.cu``
and the headers in ``mem_eff_attention``. cuDNN is closed, and is given flash's backward.
"""

import functools
import math
from typing import Any

from torch import Tensor

from nbsize.hardware.device import Hardware
from nbsize.introspect.tensors import HALF, logical_bytes
from nbsize.records.units import round_up
from nbsize.tracer.kernels.cuda.features import is_strictly_deterministic
from nbsize.tracer.kernels.rules import Rules

_FLOAT = 4
#: The memory-efficient kernel keeps narrower heads in registers.
_WIDEST_IN_REGISTERS = 128
_MOST_KEY_SPLITS = 200


def _flash_forward(hardware: Hardware, result: Any, args: dict[str, Any]) -> int:
    """With too few queries to fill the card it splits the keys, and has an output for each part."""
    if args["dropout_p"]:
        return 0
    batch, heads, length, size = args["query"].shape
    keys_per_block = 256 if size <= 64 else 128 if size <= 128 else 64
    splits = _key_splits(
        tasks=batch * heads * math.ceil(length / 64),
        key_blocks=math.ceil(args["key"].shape[2] / keys_per_block),
        slots=2 * hardware.multiprocessors,
    )
    rows = splits * batch * heads * length if splits > 1 else 0
    return _FLOAT * rows * (_flash_width(size) + 1)


def _key_splits(tasks: int, key_blocks: int, slots: int) -> int:
    """The fewest that keep the card nearly as busy as any number could."""
    if tasks >= 0.8 * slots:
        return 1
    busy = {}
    for splits in range(1, min(128, slots, key_blocks) + 1):
        if splits == 1 or math.ceil(key_blocks / splits) < math.ceil(key_blocks / (splits - 1)):
            waves = tasks * splits / slots
            busy[splits] = waves / math.ceil(waves)
    enough = 0.85 * max(busy.values())
    return min(splits for splits, share in busy.items() if share >= enough)


def _flash_backward(hardware: Hardware, result: Any, args: dict[str, Any]) -> int:
    """It adds the query's gradient up in float32, and keeps a sum for each row."""
    batch, heads, length, size = args["query"].shape
    accumulators = 1
    if is_strictly_deterministic():
        accumulators = math.ceil(hardware.multiprocessors / (batch * heads))
    floats = batch * heads * round_up(length, 128) * (accumulators * _flash_width(size) + 1)
    return int(_FLOAT * floats + _ungrouped(args) + _reordered(args["grad_out"], args["out"]))


def _flash_width(head_size: int) -> int:
    return round_up(head_size, 32 if head_size <= 128 else 64)


def _efficient_forward(result: Any, args: dict[str, Any]) -> int:
    output = result[0]
    return _FLOAT * output.numel() if _spills(args) else 0


def _efficient_backward(result: Any, args: dict[str, Any]) -> int:
    """As flash does, but in whole tiles. Wide heads also stage the key and value gradients."""
    batch, heads, length, size = args["query"].shape
    value_size = args["value"].shape[3]
    widest = max(size, value_size)
    rows = round_up(length, 64 if widest <= 64 else 128)
    floats = batch * heads * (rows * round_up(widest, 64) + length)
    if _spills(args):
        key_blocks = math.ceil(args["key"].shape[2] / 64)
        splits = max(1, min(key_blocks, _MOST_KEY_SPLITS // (batch * heads)))
        floats += batch * heads * splits * 64 * (round_up(size, 128) + round_up(value_size, 128))
    return int(_FLOAT * floats + _ungrouped(args) + _reordered(args["grad_out_"]))


def _spills(args: dict[str, Any]) -> bool:
    """Whether half-precision sums need float32 memory of their own."""
    widest = max(args["query"].shape[3], args["value"].shape[3])
    return args["query"].dtype in HALF and widest > _WIDEST_IN_REGISTERS


def _ungrouped(args: dict[str, Any]) -> int:
    """With shared keys and values, their gradients are first computed for every query head."""
    heads = args["query"].shape[1]
    shared = [item for item in (args["key"], args["value"]) if item.shape[1] != heads]
    return sum(logical_bytes(item) * heads // item.shape[1] for item in shared)


def _reordered(*tensors: Tensor) -> int:
    """The kernels want each token's heads side by side."""
    return logical_bytes(*(item for item in tensors if not item.transpose(1, 2).is_contiguous()))


def scratch_rules(hardware: Hardware) -> Rules:
    flash_backward = functools.partial(_flash_backward, hardware)
    return {
        "_scaled_dot_product_flash_attention": functools.partial(_flash_forward, hardware),
        "_scaled_dot_product_flash_attention_backward": flash_backward,
        "_scaled_dot_product_cudnn_attention_backward": flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    }
