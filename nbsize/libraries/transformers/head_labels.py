"""Labels for a Hugging Face head. With them it computes its own loss, which is often the peak."""

import math
from typing import Any

import torch

from nbsize.examples.example import InputSpec
from nbsize.introspect.modules import Parameters, is_required
from nbsize.libraries.transformers import config_shapes
from nbsize.libraries.transformers.config_shapes import as_plane
from nbsize.libraries.transformers.pretrained import has_task, setting

#: A call with any of these has the user's own labels.
LABEL_NAMES = frozenset(
    {"labels", "start_positions", "return_loss", "bool_masked_pos", "mask_labels"}
    | {"mask_time_indices", "future_values", "target_values"}
)
_CTC_LABELS = 32
#: What a pretraining head needs for each sample, beside a label for each token.
_SENTENCE_LABELS = ("next_sentence_label", "sentence_order_label")
_PER_TOKEN = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration", "TokenClassification")
#: The shares of patches that VideoMAE and BEiT hide in their papers.
_HIDDEN_IN_VIDEO = 0.9
_HIDDEN_IN_IMAGE = 0.4

_Inputs = dict[str, InputSpec]


def labels(model: Any, accepted: Parameters, inputs: _Inputs, batch: int) -> dict[str, Any]:
    if "past_values" in inputs:
        return config_shapes.time_series_targets(model, accepted, inputs["past_values"])
    if "start_positions" in accepted:
        return {"start_positions": _classes(batch), "end_positions": _classes(batch)}
    if "return_loss" in accepted and len(inputs) > 1:
        return {"return_loss": True}
    if "pixel_values" in inputs and (found := _of_image(model, accepted, inputs["pixel_values"])):
        return found
    if "input_values" in inputs and (found := _of_audio(model, accepted, inputs["input_values"])):
        return found
    if "labels" not in accepted:
        return {}
    if has_task(model, "ForCTC"):
        return {"labels": InputSpec((batch, _CTC_LABELS), torch.long, 1)}
    if has_task(model, "NextSentencePrediction", "MultipleChoice", "XVector"):
        return {"labels": _classes(batch)}
    ids = inputs.get("decoder_input_ids") or inputs.get("input_ids")
    if ids and has_task(model, "ForPreTraining"):
        sentences = {name: _classes(batch) for name in _SENTENCE_LABELS if name in accepted}
        return {"labels": _classes(*ids.shape), **sentences}
    if ids and (has_task(model, *_PER_TOKEN) or model.can_generate()):
        return {"labels": _classes(*ids.shape)}
    if has_task(model, "Classification"):
        if getattr(model.config, "problem_type", None) == "multi_label_classification":
            return {"labels": InputSpec((batch, model.config.num_labels), torch.float32)}
        regression = model.config.num_labels == 1
        return {"labels": InputSpec((batch,), torch.float32) if regression else _classes(batch)}
    return {}


def hidden_patches(config: Any, accepted: Parameters, pixels: InputSpec) -> _Inputs:
    """For a masked autoencoder that does not run without being told which patches to hide."""
    if not is_required("bool_masked_pos", accepted):
        return {}
    patches = _patch_count(config, pixels)
    return {"bool_masked_pos": _first_true(pixels.shape[0], patches, _HIDDEN_IN_VIDEO)}


def _classes(*shape: int) -> InputSpec:
    return InputSpec(shape, torch.long)


def _first_true(batch: int, count: int, share: float) -> InputSpec:
    marks = ((slice(int(share * count)), 1),)
    return InputSpec((batch, count), torch.bool, 0, marks)


def _patch_count(config: Any, pixels: InputSpec) -> int:
    sides = zip(pixels.shape[-2:], as_plane(config.patch_size), strict=True)
    count = math.prod(side // patch for side, patch in sides)
    if len(pixels.shape) == 5:
        count *= pixels.shape[1] // setting(config, "tubelet_size", default=1)
    return count


def _of_image(model: Any, accepted: Parameters, pixels: InputSpec) -> dict[str, Any]:
    batch, plane = pixels.shape[0], pixels.shape[-2:]
    if has_task(model, "MaskedImageModeling") and "bool_masked_pos" in accepted:
        patches = _patch_count(model.config, pixels)
        if "labels" not in accepted:
            return {"bool_masked_pos": InputSpec((batch, patches), torch.bool, 1)}
        # BEiT predicts a token for each hidden patch.
        return {
            "bool_masked_pos": _first_true(batch, patches, _HIDDEN_IN_IMAGE),
            "labels": _classes(batch * int(_HIDDEN_IN_IMAGE * patches)),
        }
    if "mask_labels" in accepted:
        return {
            "mask_labels": [InputSpec((1, *plane), pixels.dtype, 1) for _ in range(batch)],
            "class_labels": [_classes(1) for _ in range(batch)],
        }
    if "labels" not in accepted:
        return {}
    if has_task(model, "SemanticSegmentation"):
        return {"labels": _classes(batch, *plane)}
    if has_task(model, "ObjectDetection", "ForSegmentation"):
        has_mask = has_task(model, "ForSegmentation")
        return {"labels": [_one_object(pixels, has_mask=has_mask) for _ in range(batch)]}
    return {}


def _one_object(pixels: InputSpec, *, has_mask: bool) -> _Inputs:
    """Its box is a centre and a size, as shares of the image."""
    found = {"class_labels": _classes(1), "boxes": InputSpec((1, 4), torch.float32, (0.5,) * 4)}
    if has_mask:
        found["masks"] = InputSpec((1, *pixels.shape[-2:]), pixels.dtype, 1)
    return found


def _of_audio(model: Any, accepted: Parameters, audio: InputSpec) -> _Inputs:
    config = model.config
    if not hasattr(config, "conv_stride"):
        return {}
    batch, frames = audio.shape[0], audio.shape[-1]
    for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=False):
        frames = (frames - kernel) // stride + 1
    if "sampled_negative_indices" in accepted:
        return {
            "mask_time_indices": InputSpec((batch, frames), torch.bool, 1),
            "sampled_negative_indices": _classes(batch, frames, config.num_negatives),
        }
    if has_task(model, "AudioFrameClassification"):
        return {"labels": _classes(batch, frames, config.num_labels)}
    return {}
