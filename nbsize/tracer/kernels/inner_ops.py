"""Scratch memory of ops that torch builds of other ops, alike on every device.

A dispatch mode sees ``logsumexp`` as one op, though its kernel subtracts, exponentiates and sums.
So that kernel is run here on meta tensors, and what its ops allocate is followed. The figure then
suits the installed torch, and takes in the device's own rules for those ops.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbsize.introspect import kernel_choice, torch_internals
from nbsize.introspect.tensors import tensors_in
from nbsize.introspect.torch_internals import Op

#: ``(op, args, kwargs) -> (result, scratch bytes)`` on meta tensors.
Sizer = Callable[[Op, Sequence[Any], dict[str, Any]], tuple[Any, int]]

#: Many more ops have such kernels, but hold nothing beside their results, and this takes time.
_BUILT_OF_OTHERS = frozenset(
    {
        "_euclidean_dist",
        "_trilinear",
        "affine_grid_generator",
        "binary_cross_entropy_with_logits",
        "count_nonzero",
        "isinf",
        "linalg_pinv",
        "logsumexp",
        "soft_margin_loss",
        "soft_margin_loss_backward",
    }
)
#: A kernel that runs more is in a loop, whose later turns are like its first.
_MOST_OPS = 100


def building_kernel(op: Op) -> Callable[..., Any] | None:
    is_listed = op.overloadpacket.__name__ in _BUILT_OF_OTHERS and op.namespace == "aten"
    return kernel_choice.kernel_for_every_device(op) if is_listed else None


class _SeenEnough(Exception):
    pass


class _InnerMeter(torch_internals.DispatchMode):
    def __init__(self, size: Sizer, operands: list[torch.Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._size = size
        self._op_count = 0
        self._given = _storages(operands)
        self._made: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if composite := torch_internals.composite_kernel(func) or building_kernel(func):
            with self:
                return composite(*args, **kwargs)
        self._op_count += 1
        if self._op_count > _MOST_OPS:
            raise _SeenEnough
        made = self._made.items()
        self._made = {key: item for key, item in made if not torch_internals.has_no_tensor(item)}
        result, scratch = self._size(func, args, kwargs)
        self._made |= {k: item for k, item in _storages(result).items() if k not in self._given}
        self.peak = max(self.peak, scratch + sum(item.nbytes() for item in self._made.values()))
        return result


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    storages = [tensor.untyped_storage() for tensor in tensors_in(value)]
    return {torch_internals.storage_identity(storage): storage for storage in storages}


def inner_scratch(
    kernel: Callable[..., Any],
    size: Sizer,
    result: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> int:
    meter = _InnerMeter(size, tensors_in([args, kwargs]))
    with kernel_choice.with_dispatch(), meter, contextlib.suppress(_SeenEnough):
        kernel(*args, **kwargs)
    return max(0, meter.peak - sum(storage.nbytes() for storage in _storages(result).values()))
