"""The inputs that the user passed: reading a ``DataLoader``, and applying ``sequence_length``."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbsize.examples.first_layer import required_inputs
from nbsize.guard.isolation import isolated
from nbsize.guard.process_calls import without_workers
from nbsize.introspect.tensors import tensors_in
from nbsize.libraries.lightning import declarations as lightning
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.errors import one_line
from nbsize.records.inventory import Shape
from nbsize.twin.copying import sharing_tensors

_FIRST_BATCH = (
    "Only the DataLoader's first batch was sized. A longer or larger batch needs more memory."
)


@dataclass(frozen=True)
class Given:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None
    remarks: tuple[str, ...] = ()


class GivenInputs:
    """Gives the user's inputs under any options. A ``DataLoader`` is read only once."""

    def __init__(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._source, self._args, self._kwargs = source, args, kwargs

    def __call__(self, options: Options) -> Given:
        args, kwargs = self._as_tensors
        given = Given(args, kwargs, options.target)
        if any(isinstance(arg, DataLoader) for arg in self._args):
            given = _from_batches(args, kwargs, self._source, options)
            if options.target is not None:
                given = dataclasses.replace(given, target=options.target)
        return given if options.sequence_length is None else _at_length(given, options)

    @functools.cached_property
    def _as_tensors(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self._source.adapt_inputs((_loaded(self._args), self._kwargs))
        return args, kwargs


def _at_length(given: Given, options: Options) -> Given:
    assert options.sequence_length is not None
    dim = length_dim(options.batch_dim)
    shapes = [tuple(item.shape) for item in tensors_in([given.args, given.kwargs])]
    main = next(iter((options.input_size or {}).values()), None) or next(
        (shape for shape in shapes if len(shape) > 1), None
    )
    if main is None or len(main) < 2:
        raise no_length("sequence_length")
    parts = [given.args, given.kwargs, given.target]
    args, kwargs, target = _tensors_at(parts, main, dim, options.sequence_length)
    return Given(args, kwargs, target, given.remarks)


def _loaded(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with a batch in place of each loader."""
    if not any(isinstance(arg, DataLoader) for arg in args):
        return args
    copy = sharing_tensors()
    # Each loader is copied, so that reading a batch does not change the user's next epoch.
    with isolated(), copy.for_running():
        return tuple(_first_batch(copy(x)) if isinstance(x, DataLoader) else x for x in args)


def _first_batch(loader: DataLoader[Any]) -> Any:
    try:
        return next(iter(without_workers(loader)))
    except StopIteration:
        raise ValueError("The DataLoader has no batches.") from None
    except Exception as error:
        raise ValueError(f"The DataLoader failed: {one_line(error)}") from error


def _from_batches(
    batches: tuple[Any, ...], kwargs: dict[str, Any], source: Source, options: Options
) -> Given:
    """Unpacks a batch into arguments and a target, as a typical training loop would."""
    model, remarks = source.unwrapped, (_FIRST_BATCH,)
    if len(batches) > 1 or (options.step is None and lightning.trains_itself(model, options.given)):
        return Given(batches, kwargs, remarks=remarks)
    (batch,) = batches
    function = options.step or model.forward
    wanted = required_inputs(function, kwargs) - (1 if options.step else 0)
    if isinstance(batch, Mapping) and _takes_keywords(function, batch):
        return Given((), {**batch, **kwargs}, remarks=remarks)
    if not isinstance(batch, list | tuple) or (options.step and wanted == 1):
        return Given(batches, kwargs, remarks=remarks)
    if options.step or len(batch) <= wanted:
        return Given(tuple(batch), kwargs, remarks=remarks)
    inputs, rest = tuple(batch[:wanted]), batch[wanted:]
    loss = getattr(options.loss, "forward", options.loss)
    if callable(loss) and required_inputs(loss) == 1:
        return Given(inputs, kwargs, remarks=remarks)
    return Given(inputs, kwargs, rest[-1], (*remarks, "The batch's last item is the target."))


def _takes_keywords(function: Callable[..., Any], batch: Mapping[str, Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    return any(name in parameters for name in batch) or any(
        item.kind is item.VAR_KEYWORD for item in parameters.values()
    )


def length_dim(batch_dim: int) -> int:
    """The sequence length is the first dimension that is not the batch."""
    return 1 if batch_dim == 0 else 0


def shapes_at(shapes: Mapping[int | str, Shape], dim: int, new: int) -> dict[int | str, Shape]:
    """The shapes at a new sequence length. The first shape tells the current length."""
    main = next(iter(shapes.values()))
    return {
        key: tuple(
            new if index in _long_dims(shape, main, dim) else size
            for index, size in enumerate(shape)
        )
        for key, shape in shapes.items()
    }


def _tensors_at(value: Any, main: Shape, dim: int, new: int, name: str = "") -> Any:
    """``value`` with its tensors at a new length. Floats become views, and so take no memory."""
    if isinstance(value, Mapping):
        return {key: _tensors_at(item, main, dim, new, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_tensors_at(item, main, dim, new) for item in value)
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
    # Tokens are repeated or dropped evenly, so that padding stays on the same side.
    return value.index_select(dim, places * main[dim] // new)


def _lengths_at(value: torch.Tensor, old: int, new: int, name: str) -> torch.Tensor:
    """Scales a tensor that holds each sample's length, as ``pack_padded_sequence`` takes."""
    if value.dim() != 1 or value.dtype == torch.bool or value.is_meta or not len(value):
        return value
    are_lengths = int(value.max()) == old or "len" in name
    return (value * new // old).clamp(min=1) if are_lengths else value


def _long_dims(shape: Shape, main: Shape, dim: int) -> set[int]:
    """The dimensions of ``shape`` that are the sequence length. A square mask has two.

    A tensor whose shape starts like the main input's is no mask, even if it happens to be square.
    """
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
