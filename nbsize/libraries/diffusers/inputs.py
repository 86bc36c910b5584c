"""Inputs for diffusers' denoisers and autoencoders: the image, video, sound or latent itself."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.modules import parameters_of
from nbsize.libraries.diffusers.conditions import Conditions, config_value
from nbsize.records.inventory import Shape

_ORIGIN = "from the model's config"
#: Where the config names no size. Most autoencoders shrink a side by 8 and time by 4.
_PIXELS, _LATENT_SIDE = 512, 64
_VIDEO_PIXELS, _FRAMES, _LATENT_FRAMES = 256, 17, 13
_AUDIO_SAMPLES, _LATENT_STEPS = 2**16, 1024
#: Flux's 1,024 pixels, once its latents are packed two by two.
_PACKED_TOKENS = 4096
#: A forward with one of these takes a sequence of patches, and is told where each lies.
_SAYS_WHERE_PATCHES_LIE = frozenset({"img_ids", "img_shapes", "height"})
_CHANNELS = ("in_channels", "input_channels", "audio_channels", "encoder_in_channels")
_VIDEO_WORDS = ("3D", "Video", "Motion", "SpatioTemporal", "VGen")


def examples(model: nn.Module, batch: int, dtype: torch.dtype) -> Iterator[Example]:
    if (inner := _called_directly(model)) is None:
        return
    for shape, is_declared in _sample_shapes(inner):
        conditions = Conditions(inner, InputSpec((batch, *shape), dtype))
        is_declared = is_declared and not conditions.chooses_text_length()
        yield Example((), conditions.inputs(), {}, _ORIGIN, batch, size_is_declared=is_declared)


def examples_around(model: nn.Module, sample: InputSpec, batch: int) -> Iterator[Example]:
    inner = _called_directly(model)
    if inner is None or not sample.dtype.is_floating_point or len(sample.shape) < 3:
        return
    inputs = Conditions(inner, sample).inputs()
    example = Example((), inputs, batch_size=batch)
    if added := list(inputs)[1:]:
        remark = f"Assumed {', '.join(added)}, to go with the input."
        example = dataclasses.replace(example, remarks=(remark,))
    yield example


def main_input_name(model: nn.Module) -> str:
    inner = _called_directly(model)
    return "" if inner is None else next(iter(parameters_of(inner)), "")


def _called_directly(model: nn.Module) -> Any:
    """The diffusers model whose keyword arguments this one takes, or None."""
    inside = nn.Module.modules(model) if descends_from(model, "peft") else [model]
    return next((item for item in inside if descends_from(item, "diffusers", "ModelMixin")), None)


def _sample_shapes(model: Any) -> Iterator[tuple[Shape, bool]]:
    """Shapes without the batch, each with whether the config names all of it."""
    config, names = model.config, parameters_of(model)
    channels = config_value(config, *_CHANNELS) or 3
    is_latent = any(name.startswith("timestep") for name in names)
    if not _SAYS_WHERE_PATCHES_LIE.isdisjoint(names):
        yield (_PACKED_TOKENS, channels), False
    size = config_value(config, "sample_size")
    dimensions = _dimensions(model)
    if dimensions == 1:
        yield (channels, size or (_LATENT_STEPS if is_latent else _AUDIO_SAMPLES)), bool(size)
        return
    if height := config_value(config, "sample_height"):
        size = height, config["sample_width"]
    pixels = _VIDEO_PIXELS if dimensions == 3 else _PIXELS
    side = size or (_LATENT_SIDE if is_latent else pixels)
    plane = tuple(side) if isinstance(side, list | tuple) else (side, side)
    if dimensions == 3:
        declared = _declared_frames(config)
        frames = declared or (_LATENT_FRAMES if is_latent else _FRAMES)
        if is_latent and (step := config_value(config, "patch_size_t")):
            frames = step * math.ceil(frames / step)
        yield (channels, frames, *plane), bool(size and declared)
        yield (frames, channels, *plane), bool(size and declared)
    yield (channels, *plane), bool(size)


def _dimensions(model: Any) -> int:
    """1 for sound, 2 for an image and 3 for a video."""
    kernels = (getattr(layer, "kernel_size", None) for layer in nn.Module.modules(model))
    ranks = {len(kernel) for kernel in kernels if isinstance(kernel, tuple)}
    if 3 in ranks or any(word in type(model).__name__ for word in _VIDEO_WORDS):
        return 3
    return 1 if ranks == {1} else 2


def _declared_frames(config: Any) -> int | None:
    frames: int | None = config_value(config, "sample_frames", "num_frames", "video_length")
    if frames and (ratio := config_value(config, "temporal_compression_ratio")):
        # The first frame has a latent of its own.
        return int(1 + (frames - 1) // ratio)
    return frames
