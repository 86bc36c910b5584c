"""Has an optimizer step as it would on the device, which a phantom does not reveal to torch."""

import torch
from torch import optim

from nbsize.hardware.device import Hardware
from nbsize.introspect import torch_internals
from nbsize.tracer.phantom import Phantom
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.spaces import host_residence


def choose_implementation(
    optimizer: optim.Optimizer, hardware: Hardware, recorder: Recorder
) -> None:
    """Set ``foreach`` and ``capturable`` as torch would on ``hardware``."""
    for group in optimizer.param_groups:
        is_capturable = bool(group.get("capturable"))
        has_tensor_rate = isinstance(group.get("lr"), torch.Tensor)
        undecided = "foreach" in group and group["foreach"] is None and group.get("fused") is None
        if undecided and not isinstance(optimizer, optim.Adafactor):
            # On CUDA torch steps all parameters at once where it can, with temporaries to match.
            is_refused = isinstance(optimizer, optim.Adam) and has_tensor_rate and not is_capturable
            can = not (is_refused or group.get("differentiable"))
            is_on_gpu = hardware.family.steps_by_foreach and not _are_on_host(
                group["params"], recorder
            )
            group["foreach"] = is_on_gpu and can and _are_plain(group["params"])
        if is_capturable and not hardware.is_cuda:
            # Only a GPU takes it, and a model is often sized for the CPU before it is moved.
            group["capturable"] = False
        if has_tensor_rate and (is_capturable or group.get("fused")):
            group["lr"] = float(group["lr"])


def _are_on_host(parameters: list[torch.Tensor], recorder: Recorder) -> bool:
    return all(
        host_residence(record) for item in parameters for record in recorder.records_of(item)
    )


def _are_plain(parameters: list[torch.Tensor]) -> bool:
    """Whether ``foreach`` can step them. One parameter of an unknown class makes torch loop."""
    # An optimizer that takes a closure has no gradients yet.
    stepped = [item for item in parameters if item.is_leaf and item.grad is not None] or [
        item for item in parameters if item.requires_grad
    ]
    originals = (
        next(base for base in cls.__mro__ if not issubclass(base, Phantom))
        for cls in set(map(type, stepped))
    )
    return all(map(torch_internals.steps_by_foreach, originals))
