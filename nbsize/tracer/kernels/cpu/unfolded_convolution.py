"""torch's own convolutions, which unfold their input into columns and multiply matrices.

They take the calls that oneDNN does not: small ones, and half precision on most processors.
"""

import math
from typing import Any

from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.tracer.kernels.cpu.promotion import summed_in_float32
from nbsize.tracer.kernels.strides import copied_bytes, made_contiguous, working_format


def _column_bytes(output: Tensor, args: dict[str, Any]) -> int:
    """One group of one sample, unfolded. A plain 1x1 filter needs no unfolding."""
    weight = args["weight"]
    if max(*weight.shape[2:], *args["stride"]) == 1 and not any(args["padding"]):
        return 0
    positions = (args["input"] if args["transposed"] else output).shape[2:]
    return int(math.prod(positions) * logical_bytes(weight[0]))


def _with_groups(columns: int, operands: list[Tensor], results: int, args: dict[str, Any]) -> int:
    """Groups are convolved one at a time, on copies, and their results are then joined."""
    layout, groups = working_format(args["input"], args["weight"]), args["groups"]
    if groups == 1:
        return copied_bytes(layout, *operands, args["weight"]) + columns
    one_group = logical_bytes(*operands) // groups if len(operands[0]) > 1 else 0
    return int(copied_bytes(layout, args["input"]) + max(one_group + columns, results))


def _is_plain_volume(args: dict[str, Any]) -> bool:
    """Its kernel unfolds all the groups of all the samples at once, and has no channels-last."""
    return args["input"].dim() == 5 and max(args["dilation"]) == 1 and not args["transposed"]


def _volume_columns(output: Tensor, args: dict[str, Any]) -> int:
    """With groups, even a 1x1x1 filter has its input unfolded, which is a copy."""
    columns: int = _column_bytes(output, args) * len(output) * args["groups"]
    return columns or (logical_bytes(args["input"]) if args["groups"] > 1 else 0)


def forward(output: Tensor, args: dict[str, Any]) -> int:
    if _is_plain_volume(args):
        return made_contiguous("input", "weight")(output, args) + _volume_columns(output, args)
    is_by_sample = max(args["dilation"]) > 1 and not args["transposed"]
    columns = _column_bytes(output, args) * (1 if is_by_sample else len(output))
    return _with_groups(columns, [args["input"]], logical_bytes(output), args)


def backward(gradients: tuple[Tensor | None, ...], args: dict[str, Any]) -> int:
    incoming = args["grad_output"]
    if _is_plain_volume(args):
        # The input's gradient is folded from columns even where the filter is a single point.
        columns = _volume_columns(incoming, args)
        for_input = columns or logical_bytes(gradients[0])
        for_weight = columns + made_contiguous("input")(gradients, args)
        copies = made_contiguous("grad_output", "weight")(gradients, args)
        return copies + max(for_input, for_weight)
    columns = _column_bytes(incoming, args)
    is_dilated = max(args["dilation"]) > 1
    if not is_dilated and not args["transposed"]:
        columns *= 0 if gradients[1] is None else len(incoming)
    sums_whole_batch = gradients[2] is not None and not is_dilated
    if sums_whole_batch and summed_in_float32(incoming, [0, *range(2, incoming.dim())]):
        columns = max(columns, 4 * incoming.numel() // args["groups"])
    return _with_groups(columns, [incoming, args["input"]], logical_bytes(*gradients), args)
