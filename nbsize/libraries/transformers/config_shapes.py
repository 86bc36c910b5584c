"""The shapes that one input of a Hugging Face model may have, likeliest first."""

from collections.abc import Iterator
from typing import Any

import torch

from nbsize.examples.example import InputSpec
from nbsize.introspect.modules import Parameters, is_required
from nbsize.libraries.transformers.pretrained import has_task, setting
from nbsize.records.inventory import Shape

TOKENS = 512
DECODER_TOKENS = 128
_CHOICES = 4
_AUDIO_SAMPLES = 160_000
_AUDIO_FRAMES = 500
#: The defaults of the image processors of Pix2Struct, DETR and RT-DETR.
_FLATTENED_PATCHES = 2048
_DETECTOR_PLANE = (800, 1333)
_REAL_TIME_DETECTOR_PLANE = (640, 640)


def specs(model: Any, name: str, batch: int, dtype: torch.dtype) -> Iterator[InputSpec]:
    config = model.config
    if name.startswith("pixel_values"):
        shapes = _image_shapes(model, batch)
    elif name in ("input_values", "input_features"):
        shapes = _audio_shapes(config, name, batch)
    elif name == "past_values":
        shapes = past_shapes(config, batch)
    elif name == "flattened_patches":
        patches = min(setting(config, "seq_len", default=_FLATTENED_PATCHES), _FLATTENED_PATCHES)
        # Each patch starts with its row and its column.
        shapes = [(batch, patches, 2 + setting(config, "patch_embed_hidden_size"))]
    else:
        rows = (batch, _CHOICES) if has_task(model, "MultipleChoice", "DoubleHeads") else (batch,)
        for length in text_lengths(setting(config, "max_position_embeddings", "n_positions")):
            yield token_ids(model, (*rows, length))
        return
    yield from (InputSpec(shape, dtype) for shape in shapes)


def text_lengths(limit: float | None) -> list[int]:
    first = int(min(limit, TOKENS)) if limit and limit > 0 else TOKENS
    # RoBERTa's positions start at 2, and some models need a short input.
    return list(dict.fromkeys((first, max(first - 2, 1), min(first, 16))))


def token_ids(model: Any, shape: Shape) -> InputSpec:
    end = setting(model.config, "eos_token_id")
    # An encoder-decoder classifier reads its result at the end-of-sequence token.
    if has_task(model, "SequenceClassification") and model.config.is_encoder_decoder:
        return InputSpec(shape, torch.long, end if isinstance(end, int) else None)
    vocabulary = setting(model.config, "vocab_size", default=0)
    return InputSpec(shape, torch.long, 3 if vocabulary > 3 else 0)


def as_plane(size: Any) -> Shape:
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _image_shapes(model: Any, batch: int) -> list[Shape]:
    config = model.config
    channels = setting(config, "num_channels", default=3)
    plane = as_plane(setting(config, "image_size", "crop_size", default=224))
    planes = dict.fromkeys([*_detector_planes(model), plane])
    images = [(batch, channels, *plane) for plane in planes]
    frames = setting(config, "num_frames", "frames_per_clip")
    return [(batch, frames, channels, *plane), *images] if frames else images


def _detector_planes(model: Any) -> list[Shape]:
    """A backbone's ``image_size`` is that of its pretraining, and far below a detector's."""
    config = model.config
    tasks = ("ObjectDetection", "InstanceSegmentation", "UniversalSegmentation")
    if not has_task(model, *tasks) and not hasattr(config, "num_queries"):
        return []
    for name in ("eval_size", "anchor_image_size", "image_size"):
        if size := getattr(config, name, None):
            return [as_plane(size)]
    # A vision tower has a position for each patch of its own size.
    if hasattr(config, "vision_config"):
        return []
    return [_REAL_TIME_DETECTOR_PLANE if hasattr(config, "eval_size") else _DETECTOR_PLANE]


def _audio_shapes(config: Any, name: str, batch: int) -> list[Shape]:
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    features = setting(config, *names)
    if features is None or (name == "input_values" and not hasattr(config, "max_length")):
        return [(batch, _AUDIO_SAMPLES), (batch, 1, _AUDIO_SAMPLES)]
    positions = getattr(config, "max_source_positions", None)
    frames = setting(config, "max_length", default=_AUDIO_FRAMES)
    time_last: list[Shape] = [(batch, features, 2 * positions)] if positions else []
    return [*time_last, (batch, frames, features), (batch, _AUDIO_SAMPLES)]


# Time-series models: the inputs beside the past values, and the training targets.


def past_shapes(config: Any, batch: int) -> list[Shape]:
    # Lagged values are features of each step, so the past reaches back by the longest lag.
    steps = config.context_length + max(setting(config, "lags_sequence", default=[0]))
    if channels := setting(config, "num_input_channels"):
        return [(batch, steps, channels)]
    channels = setting(config, "input_size", default=1)
    return [(batch, steps, channels) if channels > 1 else (batch, steps)]


def time_series_covariates(
    config: Any, accepted: Parameters, past: InputSpec
) -> dict[str, InputSpec]:
    batch = past.shape[0]
    found = {}
    if "past_time_features" in accepted:
        found["past_time_features"] = _time_features(config, past.shape, past.dtype)
    if is_required("past_observed_mask", accepted):
        found["past_observed_mask"] = InputSpec(past.shape, past.dtype, 1)
    for kind, dtype in (("categorical", torch.long), ("real", past.dtype)):
        if count := setting(config, f"num_static_{kind}_features"):
            found[f"static_{kind}_features"] = InputSpec((batch, count), dtype)
    if is_required("freq", accepted):
        found["freq"] = InputSpec((batch,), torch.long)
    return found


def time_series_targets(model: Any, accepted: Parameters, past: InputSpec) -> dict[str, InputSpec]:
    config, batch = model.config, past.shape[0]
    if "target_values" in accepted:
        if has_task(model, "Classification"):
            return {"target_values": InputSpec((batch,), torch.long)}
        return {"target_values": InputSpec((batch, config.num_targets), past.dtype)}
    steps = setting(config, "prediction_length", "horizon_length")
    if "future_values" not in accepted or not steps:
        return {}
    future = (batch, steps, *past.shape[2:])
    found = {"future_values": InputSpec(future, past.dtype)}
    if "future_time_features" in accepted:
        found["future_time_features"] = _time_features(config, future, past.dtype)
    return found


def _time_features(config: Any, values: Shape, dtype: torch.dtype) -> InputSpec:
    count = config.num_time_features + config.num_dynamic_real_features
    return InputSpec((*values[:2], count), dtype)
