"""The inputs as the user passed them, with a ``DataLoader`` replaced by its first batch."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from nbsize.examples import lengths
from nbsize.examples.first_layer import required_inputs
from nbsize.examples.loaders import first_batch
from nbsize.guard.isolation import isolated
from nbsize.introspect.tensors import tensors_in
from nbsize.libraries.lightning import declarations as lightning
from nbsize.options.declared import Options
from nbsize.readers.source import Source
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
    """Call it with the options. A loader is read the first time, and not again."""

    def __init__(
        self,
        source: Source,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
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
    dim = lengths.length_dim(options.batch_dim)
    shapes = [tuple(item.shape) for item in tensors_in([given.args, given.kwargs])]
    main = next(iter((options.input_size or {}).values()), None) or next(
        (shape for shape in shapes if len(shape) > 1), None
    )
    if main is None or len(main) < 2:
        raise lengths.no_length("sequence_length")
    parts = [given.args, given.kwargs, given.target]
    args, kwargs, target = lengths.tensors_at(parts, main, dim, options.sequence_length)
    return Given(args, kwargs, target, given.remarks)


def _loaded(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with a batch in place of each loader."""
    if not any(isinstance(arg, DataLoader) for arg in args):
        return args
    copy = sharing_tensors()
    # Copies, so that each loader's next epoch is as it would have been.
    with isolated(), copy.for_running():
        return tuple(first_batch(copy(arg)) if isinstance(arg, DataLoader) else arg for arg in args)


def _from_batches(
    batches: tuple[Any, ...], kwargs: dict[str, Any], source: Source, options: Options
) -> Given:
    """Hands a batch on as a loop over its loader most likely would."""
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
