"""What is done to every twin, weightless or real, between copying it and running it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.patching import do_nothing
from nbsize.libraries import quirks
from nbsize.libraries.prequantized.target import has_fixed_dtypes
from nbsize.readers.tree import Node
from nbsize.tracer.op_cache import Layout, layout_of, storage_key
from nbsize.tracer.phantom import Phantom
from nbsize.twin.copying import Copier

EXPORTED = (
    "An exported model cannot switch between train() and eval(), so both passes are sized in the "
    "mode that it was exported in."
)
RETIED = (
    "Some parameters on the meta device share their storage. nbsize counts them as tied weights, "
    "which they will be once they are loaded."
)
ONE_DEVICE = (
    "DataParallel is not modelled. The whole batch runs on one device, without replicas or "
    "communication buffers."
)


def retie(model: nn.Module, copy: Copier, assume: Callable[[str], None]) -> None:
    """Have ``copy`` make one parameter of meta ones that are the very same memory.

    accelerate's ``init_empty_weights`` turns a tied weight into two, until it is loaded.
    """
    by_storage = defaultdict(list)
    for module in torch_internals.modules_in(model):
        for _, item in torch_internals.own_parameters(module):
            if type(item) is nn.Parameter and item.is_meta and item.layout == torch.strided:
                by_storage[storage_key(item)].append(item)
    for sharers in (items for items in by_storage.values() if len(items) > 1):
        first: dict[Layout, torch.Tensor] = {}
        for parameter in sharers:
            same = first.setdefault(layout_of(parameter), parameter)
            if same is not parameter:
                copy.treat_as(parameter, same)
                assume(RETIED)


def rebuilt_wrapper(tensor: Any, copy: Callable[[Any], Any]) -> torch.Tensor:
    """The same subclass around copies of its inner tensors, so that its own code still runs."""
    if not hasattr(tensor, "__tensor_flatten__"):
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        hollow: torch.Tensor = torch_internals.hollow_tensor(
            type(tensor), *layout, dtype=tensor.dtype, device="cpu"
        )
        return hollow
    names, context = tensor.__tensor_flatten__()
    inner = {name: copy(getattr(tensor, name)) for name in names}
    rebuilt: torch.Tensor = type(tensor).__tensor_unflatten__(
        inner, context, tensor.shape, tensor.stride()
    )
    return rebuilt


def cast_weights(twin: nn.Module, dtype: torch.dtype) -> None:
    """``twin.to(dtype)``, past overrides that would rebuild a phantom as their own class.

    The layers that a ``quantization_config`` has made were loaded for that dtype already.
    """
    fixed = filter(has_fixed_dtypes, nn.Module.modules(twin))
    own = (torch_internals.own_parameters, torch_internals.own_buffers)
    kept = {id(tensor) for layer in fixed for listed in own for _, tensor in listed(layer)}

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in kept or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        return torch.Tensor.to(tensor, dtype) if isinstance(tensor, Phantom) else tensor.to(dtype)

    torch_internals.convert_tensors(twin, cast)


def disconnect(nodes: list[Node], assume: Callable[[str], None]) -> None:
    """Cut a twin off from what would run elsewhere: other devices, or a trainer."""
    for node in nodes:
        module = node.module
        quirks.disconnect(module)
        if isinstance(module, nn.DataParallel):
            vars(module)["forward"] = module.module.__call__
            assume(ONE_DEVICE)
        if isinstance(module, torch.fx.GraphModule) and "train" in vars(module):
            # What `torch.export` returns refuses to change its mode.
            vars(module).update(train=do_nothing, eval=do_nothing)
            assume(EXPORTED)
