"""The tensors of a weightless twin, which are phantoms."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from nbsize.introspect import torch_internals
from nbsize.libraries import quirks
from nbsize.readers.tree import Node
from nbsize.tracer.phantom import Phantom, is_dense, phantom_class
from nbsize.tracer.recorder import Recorder
from nbsize.twin.adjusting import rebuilt_wrapper
from nbsize.twin.copying import Copier


def weightless_copy(
    recorder: Recorder,
    copy: Copier,
    tensor: torch.Tensor,
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """A leaf like ``tensor``. ``convert`` may replace each dense or sparse tensor inside it."""
    cls = type(tensor)
    if torch_internals.overrides_dispatch(cls) and not isinstance(tensor, Phantom):
        twin = rebuilt_wrapper(tensor, copy)
    elif is_lazy(tensor):
        empty = torch.empty(0, dtype=tensor.dtype)
        twin = recorder.adopt(empty, cls=phantom_class(cls))
    elif convert is not None:
        twin = convert(tensor)
    elif is_dense(tensor):
        from_weights = isinstance(tensor, nn.Parameter)
        twin = recorder.adopt(tensor, from_weights=from_weights, cls=phantom_class(cls))
    else:
        with torch_internals.plain_torch():
            twin = tensor.detach().cpu() if tensor.is_cuda else tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            torch_internals.mark_as_parameter(twin)
    if tensor.requires_grad:
        twin.requires_grad = True
    return twin


def make_traceable(nodes: list[Node], assume: Callable[[str], None]) -> None:
    """Steer a weightless twin's layers off the paths that need real values."""
    for module in (node.module for node in nodes):
        quirks.prepare_weightless(module)
