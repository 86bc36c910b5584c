"""The CPU's rules. Phantoms claim this device, so torch itself picks kernels and autocasts."""

from typing import Any

import torch

from nbsize.introspect.tensors import logical_bytes
from nbsize.libraries import quirks
from nbsize.tracer.kernels import common, fused_transformer, onednn, products
from nbsize.tracer.kernels.rules import KernelRules, Rules


def _promoted_operands(result: Any, args: dict[str, Any]) -> int:
    """An operand of another dtype is converted whole, where CUDA converts as it reads."""
    operands = [item for item in args.values() if isinstance(item, torch.Tensor)]
    return sum(item.numel() * result.itemsize for item in operands if item.dtype != result.dtype)


def _batch_norm_backward(result: Any, args: dict[str, Any]) -> int:
    """The fast path, for operands laid out alike, allocates the input's gradient a second time."""
    alike = args["grad_out"].stride() == args["input"].stride()
    return logical_bytes(result[0]) if alike else 0


def _max_pool_backward(result: Any, args: dict[str, Any]) -> int:
    """A gradient that is not channels-last as the input was has all its operands converted."""
    incoming = args["grad_output"]
    if common.channels_last_format(args["self"]) and not common.channels_last_format(incoming):
        return logical_bytes(result, incoming, args["indices"])
    return 0


def _one_matrix_of_each_factor(result: Any, args: dict[str, Any]) -> int:
    """A batch that BLAS cannot read is multiplied one pair of matrices at a time."""
    return logical_bytes(*(factor[:1] for factor in products.unreadable_factors(args)))


_SCRATCH: Rules = {
    **dict.fromkeys(products.BATCHED, _one_matrix_of_each_factor),
    "max_pool2d_with_indices_backward": _max_pool_backward,
    **dict.fromkeys(("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"), _promoted_operands),
    # A scale and a shift for each channel.
    "native_batch_norm": lambda result, args: 2 * 4 * args["input"].shape[1],
    "native_batch_norm_backward": _batch_norm_backward,
}


def cpu_rules() -> KernelRules:
    return KernelRules(
        kernels={**common.KERNELS, **onednn.KERNELS},
        scratch={**common.SCRATCH, **onednn.SCRATCH, **_SCRATCH, **quirks.CPU_SCRATCH},
        expansions=fused_transformer.expansions(),
        estimated_ops=onednn.ESTIMATED_OPS,
    )
