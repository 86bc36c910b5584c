"""Makes inputs longer or shorter. The length is the first dimension that is not the batch."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from nbsize.records.inventory import Shape

_Key = TypeVar("_Key")


def length_dim(batch_dim: int) -> int:
    return 1 if batch_dim == 0 else 0


def shapes_at(shapes: Mapping[_Key, Shape], dim: int, new: int) -> dict[_Key, Shape]:
    """The first shape says what the length is now."""
    main = next(iter(shapes.values()))
    return {
        key: tuple(
            new if index in _long_dims(shape, main, dim) else size
            for index, size in enumerate(shape)
        )
        for key, shape in shapes.items()
    }


def tensors_at(value: Any, main: Shape, dim: int, new: int, name: str = "") -> Any:
    """``value`` with each tensor in it stretched. Floats are views, and so take no memory."""
    if isinstance(value, Mapping):
        return {key: tensors_at(item, main, dim, new, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(tensors_at(item, main, dim, new) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    dims = _long_dims(tuple(value.shape), main, dim)
    if value.is_floating_point() or len(dims) > 1:
        first = value.detach()[tuple(slice(1 if i in dims else None) for i in range(value.dim()))]
        sizes = [new if index in dims else -1 for index in range(value.dim())]
        return first.expand(sizes).requires_grad_(value.requires_grad) if dims else value
    if not dims:
        return _lengths_at(value, main[dim], new, name)
    places = torch.arange(new, device=value.device)
    if name.endswith("position_ids"):
        return places.expand(len(value), new)
    # In proportion, so that padding stays on its side.
    return value.index_select(dim, places * main[dim] // new)


def _lengths_at(value: torch.Tensor, old: int, new: int, name: str) -> torch.Tensor:
    """If it has the length of each sample, as for packing, those grow in proportion."""
    if value.dim() != 1 or value.dtype == torch.bool or value.is_meta or not len(value):
        return value
    are_lengths = int(value.max()) == old or "len" in name
    return (value * new // old).clamp(min=1) if are_lengths else value


def _long_dims(shape: Shape, main: Shape, dim: int) -> set[int]:
    """A mask may be square. What starts as the main input does is not, whatever its width."""
    length = main[dim]
    is_like_main = shape[:2] == main[:2] and len(shape) <= len(main)
    if shape[-2:] == (length, length) and not is_like_main:
        return {len(shape) - 2, len(shape) - 1}
    return {dim} if shape[dim : dim + 1] == (length,) else set()


def no_length(what: str) -> ValueError:
    return ValueError(
        f"{what} needs an input with a length. Pass example tensors or "
        "input_size=(batch, length, ...)."
    )
