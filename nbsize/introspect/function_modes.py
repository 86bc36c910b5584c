"""The private parts of torch that a ``TorchFunctionMode`` needs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import overrides

from nbsize.hardware.family import GPU_TYPES
from nbsize.introspect.patching import diverted
from nbsize.introspect.private_api import GPU, Feature

_default_device = GPU.find("torch.utils._device")
_top_mode = GPU.find("torch.overrides._get_current_function_mode")
_all_modes = GPU.find("torch.overrides._get_current_function_mode_stack")
_without_top_mode = GPU.find("torch.overrides._pop_mode_temporarily")
_with_functions = GPU.find("torch._C._EnableTorchFunction")
#: How ``Module.to`` reads its arguments. It gives the device first.
PARSE_TO = GPU.find("torch._C._nn._parse_to")


@GPU.uses("torch.utils._device", "_device_constructors")
def factories() -> set[Callable[..., Any]]:
    """The functions that make a tensor on the default device. Every trace asks for them."""
    return set() if GPU.missing else set(_default_device._device_constructors())


@GPU.uses("torch.utils._device", "CURRENT_DEVICE")
def default_device() -> torch.device | None:
    """The device of ``torch.set_default_device`` or of a ``with`` block, if there is one."""
    device: torch.device | None = _default_device.CURRENT_DEVICE
    return device


def default_gpu() -> torch.device | None:
    """The default device, if that has been set to a GPU."""
    device = default_device()
    return device if device is not None and device.type in GPU_TYPES else None


@contextmanager
def keeping_default_device() -> Iterator[None]:
    """Undo this block's calls of ``torch.set_default_device``."""

    def change(original: Callable[[Any], None], device: Any) -> None:
        feature = Feature("for code that calls torch.set_default_device")
        state = vars(feature.find("torch._GLOBAL_DEVICE_CONTEXT"))
        if not state:
            # In torch 2.9, `get_default_device` fails on the None that unsetting leaves here.
            stack.callback(state.clear)
        stack.callback(original, getattr(state.get("device_context"), "device", None))
        original(device)

    with ExitStack() as stack, diverted(torch, "set_default_device", change):
        yield


def is_on_top(mode: overrides.TorchFunctionMode) -> bool:
    return _top_mode() is mode


def without(mode: overrides.TorchFunctionMode) -> AbstractContextManager[Any]:
    return _without_top_mode() if is_on_top(mode) else nullcontext()


@contextmanager
def again(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """Turn a mode back on inside an op, for the user's code that runs that op."""
    GPU.require()
    with _with_functions(), nullcontext() if mode in _all_modes() else mode:
        yield


@GPU.uses("torch.autograd", "_engine_run_backward")
@GPU.uses("torch._C._autograd", "_push_saved_tensors_default_hooks")
@contextmanager
def also_in_callbacks(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """A mode is off inside the call that it handles, but there torch calls the user's code again.

    This turns it back on for backward, with its hooks and recomputation, and for the hooks that
    pack and unpack saved tensors.
    """
    GPU.require()

    def within(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if mode in _all_modes() else mode:
            return function(*args, **kwargs)

    def push_hooks(push: Callable[..., None], *hooks: Callable[..., Any]) -> None:
        # Checkpointing's hooks are called for every op, and name no device.
        if getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
            hooks = tuple(functools.partial(within, hook) for hook in hooks)
        push(*hooks)

    with (
        diverted(torch.autograd, "_engine_run_backward", within),
        diverted(torch._C._autograd, "_push_saved_tensors_default_hooks", push_hooks),
    ):
        yield
