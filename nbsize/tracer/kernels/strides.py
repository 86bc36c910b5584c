"""Memory layouts, and the copy that a kernel makes of a tensor whose layout it cannot read."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.introspect.torch_internals import Op

ScratchRule = Callable[[Any, dict[str, Any]], int]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _has_channels_last(tensor: Tensor) -> bool:
    """Its strides grow from the channels, through the last dimension, to the batch."""
    steps, least = tensor.stride(), 0
    if tensor.dim() not in _CHANNELS_LAST or not steps[1] or not tensor.numel():
        return False
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        # One value a sample fits either layout, and torch then takes the ordinary one.
        if steps[dim] < least or (dim == 0 and least == steps[1]):
            return False
        least = steps[dim] * tensor.shape[dim]
    return True


def channels_last_format(*tensors: Tensor) -> torch.memory_format | None:
    """The layout a kernel works in when one of these operands is channels-last."""
    layout = _CHANNELS_LAST.get(tensors[0].dim())
    return layout if layout is not None and any(map(_has_channels_last, tensors)) else None


def working_format(*tensors: Tensor) -> torch.memory_format:
    return channels_last_format(*tensors) or torch.contiguous_format


def copied_bytes(layout: torch.memory_format, *tensors: Tensor | None) -> int:
    """Of the tensors that are not dense in this layout."""
    given = [tensor for tensor in tensors if tensor is not None]
    return logical_bytes(*(item for item in given if not item.is_contiguous(memory_format=layout)))


def made_contiguous(*names: str) -> ScratchRule:
    """A scratch rule for a kernel that starts by copying these arguments if they have gaps."""
    return lambda result, args: copied_bytes(torch.contiguous_format, *map(args.get, names))


def in_layout_of(leader: str, *others: str) -> ScratchRule:
    """The same for a kernel that works channels-last if the argument ``leader`` is."""
    names = leader, *others
    return lambda result, args: copied_bytes(working_format(args[leader]), *map(args.get, names))


def expanded_points(result: Tensor, args: dict[str, Any]) -> int:
    """``cdist`` first expands both sets of points to the whole batch."""
    points = [args[name].expand(*result.shape[:-2], -1, -1) for name in ("x1", "x2")]
    return copied_bytes(torch.contiguous_format, *points, args.get("grad"), args.get("cdist"))


def merge_into_one(tensor: Tensor, dims: Iterable[int]) -> bool:
    """Whether one stride can step through all of these dimensions, in some order."""
    spans = sorted((tensor.stride(dim), tensor.shape[dim]) for dim in dims if tensor.shape[dim] > 1)
    return all(step * length == next_step for (step, length), (next_step, _) in pairwise(spans))


def first_result(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def laid_out_as(position: int | None) -> Callable[..., Any]:
    """A kernel rule for an op whose first result is dense, whatever its meta kernel makes it.

    It has the dtype of the argument at ``position``, and is channels-last if that is.
    """

    def kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if (first := first_result(result)) is None:
            return result
        model = first if position is None else args[position]
        layout = torch.contiguous_format if position is None else working_format(model)
        dense = torch.empty_like(first, dtype=model.dtype, memory_format=layout)
        return dense if first is result else (dense, *result[1:])

    return kernel
