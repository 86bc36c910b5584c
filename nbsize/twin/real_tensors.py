"""The tensors of a twin that has real memory."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from nbsize.tracer.op_cache import layout_of, storage_key
from nbsize.twin.adjusting import rebuilt_wrapper

_META_WEIGHT_SPREAD = 0.02


def real_copy(device: str, memo: dict[Any, Any], tensor: torch.Tensor) -> torch.Tensor:
    """Copies made with one ``memo`` share what their originals share."""
    if is_lazy(tensor):
        return copy.deepcopy(tensor)
    if tensor.is_meta:
        key = storage_key(tensor), layout_of(tensor)
        real: torch.Tensor = memo[key] if key in memo else filled(tensor, device)
        memo[key] = real
        if isinstance(tensor, nn.Parameter):
            # Of its own class, which a quantized weight needs.
            return real.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
        return real
    if not tensor.is_leaf:
        return tensor.detach().clone()
    if hasattr(tensor, "__tensor_flatten__"):
        # Not all wrappers can be cloned, and some quantize again when they are.
        inner = functools.partial(real_copy, device, memo)
        return rebuilt_wrapper(tensor, inner).requires_grad_(tensor.requires_grad)
    result = copy.deepcopy(tensor, memo)
    result.grad = None
    # The copier fills these in. A subclass's own copy may still point at the user's layer.
    vars(result).clear()
    return result


def filled(meta: torch.Tensor, device: str) -> torch.Tensor:
    """A meta tensor has no values, and any finite ones allocate alike."""
    real = torch.empty_like(meta, device=device)
    return real.normal_(std=_META_WEIGHT_SPREAD) if real.is_floating_point() else real.fill_(1)
