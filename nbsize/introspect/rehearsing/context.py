"""What decides the ops of a torch call besides its arguments, and calls that no mode hears of."""

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nbsize.introspect.private_api import STACKS

_SWITCHES = [
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.is_autocast_cache_enabled,
    torch.get_default_dtype,
    *(
        STACKS.find(f"torch._C.{name}")
        for name in (
            "_get_deterministic_algorithms",
            "_get_cudnn_enabled",
            "_get_cudnn_benchmark",
            "_get_cudnn_deterministic",
            "_get_mkldnn_enabled",
            "_get_flash_sdp_enabled",
            "_get_mem_efficient_sdp_enabled",
            "_get_cudnn_sdp_enabled",
            "_get_math_sdp_enabled",
            "_get_math_sdp_allow_fp16_bf16_reduction",
            "_get_sdp_priority_order",
        )
    ),
]
#: A module is mostly these, and ``isinstance`` is slow for a class with a metaclass.
_TABLES = frozenset({dict, OrderedDict, set})
_top_hooks = STACKS.find("torch._C._autograd._top_saved_tensors_default_hooks")
_dispatch_modes = STACKS.find("torch._C._len_torch_dispatch_stack")
_is_transforming = STACKS.find("torch._C._are_functorch_transforms_active")
_HOOKS_ON_ALL_OPTIMIZERS: list[Any] = [
    STACKS.find(f"torch.optim.optimizer._global_optimizer_{when}_hooks") for when in ("pre", "post")
]


def switches() -> list[Any]:
    found = list(map(operator.call, _SWITCHES))
    found.append(torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"))
    return found


@STACKS.uses("torch.autograd.forward_ad", "_current_level")
def are_ops_rewritten() -> bool:
    """Whether forward-mode AD, ``torch.func`` or a second dispatch mode has a say in each op."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(in_forward_mode or _is_transforming() or _dispatch_modes() > 1)


def packing_hook() -> Any:
    """The function through which autograd saves tensors now, as under checkpointing, or None."""
    hooks = _top_hooks(True)
    return hooks and hooks[0]


@STACKS.uses("torch.Tensor", "_backward_hooks _post_accumulate_grad_hooks")
def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@STACKS.uses("torch.optim.Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks")
def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Its own, or hooks on all optimizers other than nbsize's."""
    shared = (hook for table in _HOOKS_ON_ALL_OPTIMIZERS for hook in table.values())
    modules = (getattr(getattr(hook, "func", hook), "__module__", "") for hook in shared)
    has_own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(has_own) or not all(str(name).startswith("nbsize.") for name in modules)


@STACKS.uses(
    "torch.nn.Module", "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks"
)
def count_hooks(module: nn.Module) -> int:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


@STACKS.uses("torch.nn.Module", "_parameters _buffers")
def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters, buffers and plain tensor attributes."""
    held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return [item for item in held if type(item) not in _TABLES and isinstance(item, torch.Tensor)]


@contextmanager
def without_forward_hooks(module: nn.Module) -> Iterator[None]:
    state = vars(module)
    hooks = {name: state[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    try:
        state.update({name: {} for name in hooks})
        yield
    finally:
        state.update(hooks)


@contextmanager
def applying_functions(replacement: Callable[..., Any]) -> Iterator[None]:
    """This thread's ``autograd.Function.apply`` goes to ``replacement(cls, original, ...)``."""
    thread = threading.get_ident()
    base: Any = torch.autograd.Function
    held = vars(base)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        original = held.__get__(None, cls)
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return replacement(cls, original, *args, **kwargs)

    try:
        base.apply = classmethod(apply)
        yield
    finally:
        base.apply = held
