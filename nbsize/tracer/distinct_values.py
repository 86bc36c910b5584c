"""``unique`` and its relatives, whose results are as long as the input has distinct values."""

from typing import Any

import torch
from torch import Tensor

from nbsize.introspect import torch_internals
from nbsize.introspect.torch_internals import Op
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.values import TooLargeError

aten = torch.ops.aten

OPS = (
    aten._unique.default,
    aten._unique2.default,
    aten.unique_consecutive.default,
    aten.unique_dim.default,
    aten.unique_dim_consecutive.default,
)
ALL_DISTINCT = (
    "The input of unique is too large to compute, so all its values are taken to be distinct, "
    "which is the upper bound."
)


def unique(op: Op, tracer: Tracer, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    named = torch_internals.named_arguments(op, args, kwargs)
    try:
        results: tuple[Tensor, ...] = tracer.run(op, args, kwargs)
    except TooLargeError:
        tracer.recorder.trace.assume(ALL_DISTINCT)
        with tracer:
            results = _all_distinct(named)[: len(torch_internals.result_types(op))]
        tracer.recorder.op(op.name())
        tracer.working_memory.add_to_last_op(op, results, args, kwargs)
    if not tracer.hardware.is_cuda or named.get("dim") is not None:
        return results
    with tracer:
        return tuple(_in_room_for(named["self"].numel(), item) for item in results)


def _all_distinct(args: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    values, dim = args["self"], args.get("dim")
    shape = values.shape if dim is None else values.shape[dim : dim + 1 or None]
    copy = values.clone(memory_format=torch.contiguous_format)
    has_inverse, has_counts = args["return_inverse"], args.get("return_counts")
    return (
        copy.flatten() if dim is None else copy,
        torch.arange(shape.numel()).view(shape) if has_inverse else torch.arange(0),
        torch.ones(shape.numel() if has_counts else 0, dtype=torch.long),
    )


def _in_room_for(count: int, result: Tensor) -> Tensor:
    """CUDA's kernel allocates for ``count`` distinct values, and never gives the rest back."""
    if not 0 < result.numel() < count:
        return result
    return result.new_empty(count)[: len(result)].copy_(result)
