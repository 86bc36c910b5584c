"""The input and the result of a quantization reader. In a result, None means unknown."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from nbsize.records.inventory import Role, Shape

#: The value of a one-element tensor, or None if it depends on weights that are absent.
Evaluate = Callable[[torch.Tensor], float | None]

_FEATURE_NAMES = (
    ("out_features", "in_features"),
    ("outfeatures", "infeatures"),
    ("num_embeddings", "embedding_dim"),
)


@dataclass(slots=True)
class Layer:
    module: Any
    #: Its own parameters and buffers. A property such as ``weight`` may run code; these do not.
    tensors: dict[str, torch.Tensor]
    #: The quantizers folded into it and the modules inside them, by relative path.
    internals: dict[str, Any]
    #: Given only when the module is a disposable copy, whose code may be run.
    evaluate: Evaluate | None = None


@dataclass(frozen=True, slots=True)
class Weight:
    """The logical values that one tensor stands for, however it stores them."""

    shape: Shape
    bits: float | None
    #: Its scales, zero points and codebooks, once packed.
    scale_bytes: int | None = 0
    is_bias: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Opaque:
    """Stored data that is no tensor: it is inside a C++ object, or not loaded yet."""

    shape: Shape
    dtype: torch.dtype | str
    nbytes: int | None
    device: str
    #: Equal for two that are the same memory.
    identity: Hashable


@dataclass(slots=True)
class Reading:
    #: By the name of the tensor that holds each.
    weights: dict[str, Weight] = field(default_factory=dict)
    #: Tensors that only serve quantization, as those of the internals do. They are not params,
    #: and what packing keeps of them is in a ``scale_bytes`` or in ``scales``.
    state: set[str] = field(default_factory=set)
    #: What the layer holds without registering it, or in place of a tensor of the same name.
    hidden: dict[str, tuple[Role, torch.Tensor | Opaque]] = field(default_factory=dict)
    #: Packed bytes of further scales and zero points. Layers that share a quantizer share a key.
    scales: dict[Hashable, int] = field(default_factory=dict)
    #: Tensors that hold an unknown number of weights.
    uncounted: set[str] = field(default_factory=set)
    #: Why the packed size is unknown, as a clause that follows the layer's name and a colon.
    problem: str | None = None
    #: The packed size shows only by running the quantizers, for which ``evaluate`` was missing.
    needs_copy: bool = False
    assumptions: list[str] = field(default_factory=list)


def declared_shape(module: object) -> Shape | None:
    """The shape of the float weight that a linear or embedding layer replaced."""
    for names in _FEATURE_NAMES:
        sizes = tuple(vars(module).get(name) for name in names)
        if all(isinstance(size, int) for size in sizes):
            return tuple(map(int, sizes))  # type: ignore[arg-type]
    return None


def computed_weight() -> Reading:
    return Reading(problem="the quantized weight is computed from other tensors")
