"""Reading frames, and a witness that a model and the process are left as they were."""

import random
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

#: Other releases of torch order some allocations differently, which moves reserved memory most.
IS_THE_DOCUMENTED_TORCH = torch.__version__.startswith("2.14.")


def cell(frame, layer, column):
    return frame.set_index("layer").loc[layer, column]


def notes_of(frame):
    return frame.attrs["nbsize"]


def fingerprint(value, seen=None):
    """The identity and contents of everything reachable, comparable with ``==``."""
    seen = set() if seen is None else seen
    if isinstance(value, int | float | str | bool | None):
        return value
    if id(value) in seen:
        return id(value)
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return id(value), type(value), _contents(value), fingerprint(vars(value), seen)
    if isinstance(value, dict):
        return [(key, fingerprint(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [fingerprint(item, seen) for item in value]
    if isinstance(value, torch.jit.ScriptModule):
        return value.training, [_contents(tensor) for tensor in value.parameters()]
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return id(value), type(value), fingerprint(vars(value), seen)
    return id(value)


def _contents(tensor):
    if nn.parameter.is_lazy(tensor):
        return "lazy"
    gradient = tensor.grad if tensor.is_leaf else None
    facts = [tensor.shape, tensor.dtype, tensor.requires_grad, tensor._version, id(gradient)]
    if not tensor.is_meta and type(tensor) in (torch.Tensor, nn.Parameter):
        facts.append(tensor.detach().to_dense().tolist())
    return facts


def global_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch._C._len_torch_dispatch_stack(),
        repr(torch._C._dispatch_tls_local_include_set()),
        repr(torch._C._dispatch_tls_local_exclude_set()),
    )


@contextmanager
def untouched(*values):
    before = fingerprint(values), global_state()
    try:
        yield
    finally:
        assert fingerprint(values) == before[0]
        assert global_state() == before[1]
