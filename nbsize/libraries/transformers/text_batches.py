"""What collating texts into a batch asks of a Hugging Face model: a mask and a pad token."""

import dataclasses
import inspect
from typing import Any

from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.examples.padding import needs_padding, padding_mask
from nbsize.introspect.modules import is_required, parameters_of
from nbsize.introspect.tensors import tensors_in
from nbsize.libraries.transformers.pretrained import called_directly, find_pretrained, has_task

_MASK = "attention_mask"
_WAY_OUT = 'pass kwargs={"attention_mask": None}'
_PAD_TOKEN = (
    "The config has no pad_token_id, without which this classifier refuses a batch of several "
    "texts. It was sized as if it had one."
)


def as_collated(model: nn.Module, example: Example, keywords: dict[str, Any]) -> Example:
    """``example`` is made up, and ``keywords`` are the user's own, which will join it."""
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
    # Generation continues from the last position, which so cannot be padding.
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
