"""The inputs to try on a model, likeliest first. The first that the model accepts is used."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbsize.examples import first_layer
from nbsize.examples.example import Example, InputSpec, Probe, of_tensors, with_target
from nbsize.inputs.given import Given, length_dim, shapes_at
from nbsize.introspect.tensors import tensors_in
from nbsize.libraries import declared_inputs
from nbsize.libraries.declared_inputs import while_readable
from nbsize.libraries.transformers import config_inputs, image_prompts
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.inventory import Shape

_MOST_INPUTS_TO_TRY_AS_IDS = 4


def candidates(
    source: Source, given: Given, options: Options, hint: first_layer.SizeHint, probe: Probe
) -> Iterator[Example]:
    """The number and order of the candidates are the same at every batch size."""
    target = given.target
    for example in _without_target(source, given, options, hint, probe):
        # Assumed labels would have the model compute a loss that is not the one asked for.
        if options.step or target is not None or isinstance(options.loss, str):
            example = dataclasses.replace(example, labels={})
        of_specs = (leaf.remark for leaf in example.leaves() if isinstance(leaf, InputSpec))
        remarks = (*given.remarks, *example.remarks, *filter(None, of_specs))
        example = dataclasses.replace(example, remarks=remarks)
        yield example if target is None else with_target(example, target, options.batch_dim)


def _without_target(
    source: Source, given: Given, options: Options, hint: first_layer.SizeHint, probe: Probe
) -> Iterator[Example]:
    model, args, kwargs = source.unwrapped, given.args, given.kwargs
    dtype = options.weight_dtype or first_layer.float_dtype(source.module)
    # Keywords without tensors, such as `use_cache=False`, go with an assumed input.
    has_inputs = args or tensors_in(kwargs) or config_inputs.has_main_input(source.module, kwargs)
    if options.input_size is None and has_inputs:
        example = of_tensors(args, kwargs, options.batch_size, options.batch_dim)
        if options.step is None:
            yield from config_inputs.completions(model, example)
        yield example
        return
    if args:
        raise ValueError("Pass example inputs or input_size, not both.")
    image_probe = None if options.step or "pixel_values" in kwargs else probe
    if options.input_size is None:
        generated = _assumed(source, kwargs, options, dtype, hint, image_probe)
    else:
        generated = _from_sizes(model, options, dtype, image_probe)
    for example in generated:
        # A step takes the arguments that it names, and no others.
        if options.step is None:
            example = config_inputs.as_collated(model, example, kwargs)
        labels = {name: value for name, value in example.labels.items() if name not in kwargs}
        yield dataclasses.replace(example, kwargs=example.kwargs | kwargs, labels=labels)


def _assumed(
    source: Source,
    kwargs: dict[str, Any],
    options: Options,
    dtype: torch.dtype,
    hint: first_layer.SizeHint,
    image_probe: Probe | None,
) -> Iterator[Example]:
    model, batch = source.unwrapped, options.batch_size or 1
    if image_probe:
        yield from while_readable(image_prompts.examples(model, batch, dtype, image_probe))
    declared = while_readable(source.declared_examples(options, dtype))
    count = first_layer.required_inputs(model.forward, kwargs)
    if options.step is not None:
        count = max(first_layer.required_inputs(options.step, kwargs) - 1, 0)
        declared = _for_step(declared, count)
    yield from declared
    yield from first_layer.examples(model, batch, dtype, count, hint)


def _for_step(examples: Iterator[Example], count: int) -> Iterator[Example]:
    """Passes the inputs by position, since a step may name them differently from the forward."""
    for example in examples:
        inputs = (*example.args, *example.kwargs.values())
        if len(inputs) == count:
            yield dataclasses.replace(example, args=inputs, kwargs={})


def _from_sizes(
    model: nn.Module, options: Options, dtype: torch.dtype, image_probe: Probe | None
) -> Iterator[Example]:
    assert options.input_size is not None
    sizes, dim = options.input_size, options.batch_dim
    if options.sequence_length is not None:
        sizes = shapes_at(sizes, length_dim(dim), options.sequence_length)
    shapes = _with_batch(list(sizes.values()), options)
    batch = next((shape[dim] for shape in shapes if len(shape) > dim), None)
    for dtypes in _dtype_choices(model, options, dtype, len(shapes)):
        specs = dict(zip(options.input_size, map(InputSpec, shapes, dtypes), strict=True))
        first, main = next(iter(specs.items()), (None, None))
        is_main = first in (0, declared_inputs.main_input_name(model))
        if main and is_main and len(specs) == 1 and batch and options.step is None:
            if image_probe:
                yield from while_readable(
                    image_prompts.examples(model, batch, dtype, image_probe, main)
                )
            around = declared_inputs.examples_around(model, main, batch, dtype)
            if built := list(while_readable(around)):
                yield from built
                continue
        args = tuple(spec for key, spec in specs.items() if isinstance(key, int))
        kwargs = {key: spec for key, spec in specs.items() if isinstance(key, str)}
        yield Example(args, kwargs, batch_size=batch)


def _with_batch(shapes: list[Shape], options: Options) -> list[Shape]:
    dim = options.batch_dim
    if options.batch_size is None:
        return shapes
    sizes = [shape[dim] for shape in shapes if len(shape) > dim]
    if not sizes:
        raise ValueError(f"No shape in input_size has a dimension {dim} for batch_size to set.")
    return [
        (*shape[:dim], options.batch_size, *shape[dim + 1 :])
        if shape[dim : dim + 1] == (sizes[0],)
        else shape
        for shape in shapes
    ]


def _dtype_choices(
    model: nn.Module, options: Options, dtype: torch.dtype, count: int
) -> list[tuple[torch.dtype, ...]]:
    """Only trying shows which inputs feed an embedding, and so must be integers."""
    if options.dtypes is not None:
        return [tuple(options.dtypes) * (count // len(options.dtypes))]
    if not any(hasattr(module, "num_embeddings") for module in nn.Module.modules(model)):
        return [(dtype,) * count, (torch.long,) * count]
    kinds = (torch.long, dtype) if config_inputs.takes_ids(model) else (dtype, torch.long)
    if count > _MOST_INPUTS_TO_TRY_AS_IDS:
        return [(kind,) * count for kind in kinds]
    return list(itertools.product(kinds, repeat=count))
