"""A model that was built from its config, and what the libraries' builders have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.records.errors import one_line

#: Sentences for the notes, each with the bytes by which it could move the peak.
Remarks = dict[str, float]

NEVER_RUNS_CODE = (
    "nbsize never runs a repository's code. If you trust it, build the model yourself under "
    'torch.device("meta") and size that.'
)


@dataclass
class Built:
    module: nn.Module
    remarks: Remarks = field(default_factory=dict)
    #: Its config's ``quantization_config``, which has not been applied to it.
    quantization: dict[str, Any] | None = None
    #: Where an adapter is from, and its PEFT config, which has not been applied either.
    adapter: tuple[str, Any] | None = None


def cannot_build(origin: str, why: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"Cannot build the model of {origin}: {why}")


@contextmanager
def blaming_the_config(origin: str) -> Iterator[None]:
    """Around a library's own code, which may fail in any way on a bad config."""
    try:
        yield
    except Exception as error:
        kind = ImportError if isinstance(error, ImportError) else ValueError
        raise cannot_build(origin, one_line(error), kind) from error


def exported_class(package: Any, name: object) -> type | None:
    """Looks a name from a config up in a library, which imports nothing outside that library."""
    if not isinstance(name, str) or not name.isidentifier() or not name[0].isupper():
        return None
    found = getattr(package, name, None)
    return found if isinstance(found, type) else None


def quantization_settings(config: Any, origin: str) -> dict[str, Any] | None:
    """A ``quantization_config`` as a dict with a ``quant_method``, which early ones lack."""
    if not config:
        return None
    with blaming_the_config(origin):
        settings = dict(config.to_dict() if hasattr(config, "to_dict") else config)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return settings | {"quant_method": "bitsandbytes"}
    method = settings.get("quant_method") or "an unnamed method"
    return settings | {"quant_method": getattr(method, "value", method)}


def settle(model: nn.Module, needs_float32: Callable[[str], object] = lambda name: False) -> None:
    """Put on meta what an old constructor such as ``torch.FloatTensor`` has made elsewhere.

    ``Module.to`` would undo the ties between weights.
    """
    settled: dict[torch.Tensor, torch.Tensor] = {}
    places = []
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = [*torch_internals.own_parameters(module), *torch_internals.own_buffers(module)]
        for name, tensor in own:
            places.append((module, name, tensor))
            is_kept = tensor.is_floating_point() and needs_float32(f"{prefix}.{name}".lstrip("."))
            if is_kept or (not tensor.is_meta and tensor not in settled):
                new = tensor.detach().to("meta", torch.float32 if is_kept else tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                settled[tensor] = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
    for module, name, tensor in places:
        if tensor in settled:
            setattr(module, name, settled[tensor])
