"""Inputs inferred from a model's first layers, for a model that declares none."""

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.records.inventory import Shape

_ORIGIN = "from the first layer"
#: Stands for the batch in a shape, so that the same shapes are tried whatever the batch is.
_BATCH = -1
_SEQUENCE = 128
_LAYERS_TRIED = 3
_WEIGHT_NAMES = frozenset({"weight", "qweight", "weight_packed"})
_WIDTH_NAMES = (
    *("in_channels", "in_features", "infeatures", "input_size"),
    *("num_embeddings", "embed_dim", "nx"),
)
_LARGEST_SIDE = {1: 2**18, 2: 2048, 3: 512}
_USUAL_SIDES = {
    1: (1024, 128, 16_000),
    2: (224, 32, 28, 64, 128, 256, 96, 84, 299, 384, 512),
    3: (64, 32, 128),
}


@dataclass
class SizeHint:
    """Feedback from the caller after each example, which lets the image size be bisected."""

    #: Negative if the last example was too small, positive if too large, and 0 if unclear.
    misfit: int = 0


def examples(
    model: nn.Module, batch: int, dtype: torch.dtype, count: int, hint: SizeHint
) -> Iterator[Example]:
    """Examples to try, likeliest first. Each has ``count`` inputs of the same shape."""
    if count == 0:
        yield Example()
        return
    sequence_first = any(
        getattr(module, "batch_first", None) is False for module in nn.Module.modules(model)
    )
    tried: set[tuple[Shape, torch.dtype]] = set()
    for layer in first_layers(model):
        kind = torch.long if _takes_ids(layer) else dtype
        for shape in _shapes(model, layer, sequence_first, hint):
            if (shape, kind) not in tried:
                tried.add((shape, kind))
                sized = tuple(batch if size == _BATCH else size for size in shape)
                specs = tuple(InputSpec(sized, kind) for _ in range(count))
                is_image = hasattr(layer, "kernel_size")
                yield Example(specs, {}, {}, _ORIGIN, batch, may_be_missized=is_image)


def first_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The first few layers, in definition order, whose input width is known."""
    return itertools.islice(filter(_input_width, nn.Module.modules(model)), _LAYERS_TRIED)


def float_dtype(model: nn.Module) -> torch.dtype:
    """The floating-point dtype that the model most likely takes."""
    # A layer with packed weights may keep all its floats in buffers.
    tensors = itertools.chain(model.parameters(), model.buffers())
    floats = (item.dtype for item in tensors if item.is_floating_point())
    return next((dtype for dtype in floats if dtype.itemsize > 1), torch.float32)


def required_inputs(function: Callable[..., Any], given: Collection[str] = ()) -> int:
    """How many positional arguments a function needs, apart from those ``given`` by name."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return 1
    parameters = [item for name, item in signature.parameters.items() if name not in given]
    required = [
        item
        for item in parameters
        if item.default is item.empty
        and item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
    ]
    return len(required) or min(len(parameters), 1)


def _takes_ids(layer: nn.Module) -> bool:
    return hasattr(layer, "num_embeddings")


def _input_width(layer: nn.Module) -> int:
    """0 if unknown. Reading attributes, and not the class, covers quantized and LoRA layers too."""
    # A wrapper's own `embed_dim` or `input_size` may mean anything.
    if (
        isinstance(layer, nn.MultiheadAttention)
        # Not `hasattr`, which would run a parametrization and so advance spectral norm.
        or not _WEIGHT_NAMES.isdisjoint(dir(layer))
        or hasattr(layer, "hidden_size")
    ):
        for name in _WIDTH_NAMES:
            if isinstance(width := getattr(layer, name, None), int) and width > 0:
                return width
    return 0


def _shapes(model: nn.Module, layer: Any, sequence_first: bool, hint: SizeHint) -> Iterator[Shape]:
    width, batch = _input_width(layer), _BATCH

    def sequences(length: int) -> list[Shape]:
        return [(length, batch), (batch, length)] if sequence_first else [(batch, length)]

    if _takes_ids(layer):
        yield from (*sequences(_SEQUENCE), *sequences(8), (batch,))
    elif isinstance(getattr(layer, "kernel_size", None), tuple):
        dims = len(layer.kernel_size)
        for side in _sides(model, layer, dims, hint):
            yield (batch, width, *(side,) * dims)
    else:
        tokens = [(*shape, width) for shape in sequences(_SEQUENCE)]
        is_sequential = any(hasattr(module, "batch_first") for module in nn.Module.modules(model))
        yield from [*tokens, (batch, width)] if is_sequential else [(batch, width), *tokens]
        for channels in (1, 3):
            if (side := math.isqrt(width // channels)) ** 2 * channels == width:
                yield (batch, channels, side, side)


def _sides(model: nn.Module, layer: Any, dims: int, hint: SizeHint) -> Iterator[int]:
    """The usual sizes, then a bisection for the one that a flattening head was built for."""
    for name in ("image_size", "img_size"):
        if isinstance(declared := getattr(model, name, None), int):
            yield declared
    if getattr(layer, "transposed", False):
        # A generator starts from a latent vector.
        yield 1
    low, high = 1, _LARGEST_SIDE[dims]
    has_clue = False
    for side in _USUAL_SIDES[dims]:
        if low <= side <= high:
            yield side
            if hint.misfit:
                has_clue = True
                low, high = (side + 1, high) if hint.misfit < 0 else (low, side - 1)
    while has_clue and low <= high:
        yield (side := (low + high) // 2)
        # A failure that tells nothing is most often an image too small for some kernel.
        low, high = (side + 1, high) if hint.misfit <= 0 else (low, side - 1)
