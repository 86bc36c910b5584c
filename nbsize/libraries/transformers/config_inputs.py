"""Inputs for a Hugging Face model, from its config and the signature of its forward."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import (
    Example,
    InputSpec,
    needs_padding,
    of_tensors,
    padding_mask,
    resized,
)
from nbsize.introspect.modules import is_required, parameters_of
from nbsize.introspect.tensors import tensors_in
from nbsize.libraries.transformers import config_shapes, head_labels
from nbsize.libraries.transformers.pretrained import called_directly, find_pretrained, has_task

ORIGIN = "from the model's config"

_MASK = "attention_mask"
_WAY_OUT = 'pass kwargs={"attention_mask": None}'
_PAD_TOKEN = (
    "The config has no pad_token_id, without which this classifier refuses a batch of several "
    "texts. It was sized as if it had one."
)


def examples(model: nn.Module, batch: int, dtype: torch.dtype) -> Iterator[Example]:
    """For a Hugging Face model, or for any model that has one inside it."""
    pretrained = find_pretrained(model)
    if pretrained is None:
        return
    for example in _from_config(pretrained, batch, dtype):
        yield example
        if called_directly(model) is None:
            main = next(iter(example.kwargs.values()))
            yield dataclasses.replace(example, args=(main,), kwargs={}, labels={})


def examples_around(
    model: nn.Module, main: InputSpec, batch: int, dtype: torch.dtype
) -> Iterator[Example]:
    """The user's main input with the rest built to suit it. Nothing for another kind of model."""
    if (pretrained := called_directly(model)) is not None:
        for example in _from_config(pretrained, batch, dtype, main):
            yield dataclasses.replace(example, origin="")


def completions(model: nn.Module, given: Example) -> list[Example]:
    """The user's tensors with what must go with them, such as labels."""
    pretrained = called_directly(model)
    if pretrained is None or not given.batch_size:
        return []
    accepted = parameters_of(pretrained)
    named = dict(zip(accepted, given.args, strict=False)) | given.kwargs
    specs = {
        name: InputSpec(tuple(resized(value.to("meta"), given.resize).shape), value.dtype)
        for name, value in named.items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }
    if not specs or not head_labels.LABEL_NAMES.isdisjoint(named):
        return []
    # Only a lone input is sure to be the main one, which the others can be built to suit.
    if len(specs) == 1 and (given.args or pretrained.main_input_name in specs):
        built = _from_config(pretrained, given.batch_size, pretrained.dtype, *specs.values())
        additions = [(dict(list(item.kwargs.items())[1:]), item.labels) for item in built]
    else:
        if "inputs_embeds" in specs:
            specs["input_ids"] = InputSpec(specs["inputs_embeds"].shape[:-1], torch.long)
        additions = [({}, head_labels.labels(pretrained, accepted, specs, given.batch_size))]
    return [
        dataclasses.replace(
            given,
            kwargs=extra | given.kwargs,
            labels={name: label for name, label in labels.items() if name not in named},
            remarks=(*given.remarks, *(f"Assumed {name}, to go with the input." for name in extra)),
        )
        for extra, labels in additions
        if extra or labels
    ]


def dummy_examples(model: nn.Module, batch_size: int | None, batch_dim: int) -> Iterator[Example]:
    if isinstance(dummy := getattr(model, "dummy_inputs", None), Mapping):
        yield of_tensors((), dict(dummy), batch_size, batch_dim, "from dummy_inputs")


def takes_ids(model: nn.Module) -> bool:
    return getattr(find_pretrained(model), "main_input_name", "") == "input_ids"


def main_input_name(model: nn.Module) -> str:
    pretrained = called_directly(model)
    return "" if pretrained is None else _main_name(pretrained)


def has_main_input(model: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    return getattr(model, "main_input_name", None) in kwargs


def _main_name(model: Any) -> str:
    accepted = parameters_of(model)
    name = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    # A class that does not set the name inherits "input_ids", whatever it takes.
    known = ("past_values", "flattened_patches", "pixel_values")
    return name if name in accepted else next((key for key in known if key in accepted), name)


def _from_config(
    model: Any, batch: int, dtype: torch.dtype, main: InputSpec | None = None
) -> Iterator[Example]:
    """Likeliest first. ``main`` fixes the main input, and the rest is built to go with it."""
    accepted = parameters_of(model)
    name = _main_name(model)
    if main is not None and "input_ids" in accepted and not main.dtype.is_floating_point:
        name = "input_ids"
    companions = [key for key in ("input_ids", "pixel_values") if key in accepted and key != name]
    for spec in [main] if main else config_shapes.specs(model, name, batch, dtype):
        alone = {name: spec} | _required_with(model, name, spec, batch)
        paired = [
            alone | {key: next(config_shapes.specs(model, key, batch, dtype))} for key in companions
        ]
        # A model that generates can do without its other modality; CLIP and its kin cannot.
        for kwargs in [alone, *paired] if model.can_generate() else [*paired, alone]:
            labels = head_labels.labels(model, accepted, kwargs, batch)
            # A forecaster is built for one length of the past.
            is_declared = name == "past_values"
            yield Example((), kwargs, labels, ORIGIN, batch, size_is_declared=is_declared)


def _required_with(model: Any, name: str, main: InputSpec, batch: int) -> dict[str, InputSpec]:
    accepted = parameters_of(model)
    if name == "past_values":
        return config_shapes.time_series_covariates(model.config, accepted, main)
    if "decoder_input_ids" in accepted:
        shape = main.shape if name == "input_ids" else (batch, config_shapes.DECODER_TOKENS)
        return {"decoder_input_ids": config_shapes.token_ids(model, shape)}
    return head_labels.hidden_patches(model.config, accepted, main)


# What a data collator would add to a batch of texts: an attention mask and a pad token.


def as_collated(model: nn.Module, example: Example, keywords: dict[str, Any]) -> Example:
    """``example`` is generated, and ``keywords`` are the user's own, which will join it."""
    pretrained = find_pretrained(model)
    ids = example.kwargs.get("input_ids")
    if pretrained is None or not isinstance(ids, InputSpec) or len(ids.shape) < 2:
        return example
    if ids.shape[0] > 1 and _lacks_pad_token(pretrained):
        remarks = (*example.remarks, _PAD_TOKEN)
        example = dataclasses.replace(example, adjust_twin=_set_pad_token, remarks=remarks)
    # The user's cache, positions or token types may be of texts that a mask would contradict.
    if tensors_in({name: value for name, value in keywords.items() if name != "labels"}):
        return example
    if not _wants_mask(model, pretrained, example, ids):
        return example
    # Generation continues from the last position, so that cannot be padding.
    on_left = pretrained.can_generate() and not pretrained.config.is_encoder_decoder
    mask = padding_mask(ids.shape, on_left=on_left, way_out=_WAY_OUT)
    return dataclasses.replace(example, kwargs=example.kwargs | {_MASK: mask})


def _wants_mask(model: nn.Module, pretrained: Any, example: Example, ids: InputSpec) -> bool:
    if _MASK in example.kwargs:
        # `input_size` named it, and so gave a shape without values.
        return bool(example.kwargs[_MASK].shape == ids.shape)
    accepted = parameters_of(called_directly(model) or model)
    if is_required(_MASK, accepted):
        return True
    passes_on = any(item.kind is inspect.Parameter.VAR_KEYWORD for item in accepted.values())
    takes_mask = _MASK in accepted or (passes_on and _MASK in parameters_of(pretrained))
    return takes_mask and needs_padding(ids.shape)


def _lacks_pad_token(pretrained: Any) -> bool:
    """A decoder classifies by the last token that is not padding, with a layer called ``score``."""
    if not has_task(pretrained, "SequenceClassification") or not hasattr(pretrained, "score"):
        return False
    return getattr(pretrained.config.get_text_config(), "pad_token_id", None) is None


def _set_pad_token(twin: nn.Module) -> None:
    config = find_pretrained(twin).config
    config.pad_token_id = config.get_text_config().pad_token_id = 0
