"""Inputs for diffusers' denoisers and autoencoders: the image, video, sound or latent itself."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.modules import is_required, parameters_of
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

#: UNets read CLIP's 77 tokens. Transformers read a language model's, padded to as many as 512.
_CLIP_TOKENS, _LANGUAGE_MODEL_TOKENS = 77, 512
_TEXT_LENGTHS = ("max_text_seq_length", "text_len")
#: A width that the text is projected from comes before the one that it is projected to.
_TEXT_WIDTHS = (
    *("caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim"),
    *("context_in_dim", "cross_attention_input_dim", "cross_attention_dim"),
)
_TEXT_MASKS = ("encoder_attention_mask", "encoder_mask", "text_embedding_mask")
_SIZE_PAIRS = ("original_size", "target_size", "crop_coords")
#: SDXL is told the original size, the crop and the target size, and a video UNet three numbers.
_TIME_IDS, _VIDEO_TIME_IDS = 6, 3


def examples(model: nn.Module, batch: int, dtype: torch.dtype) -> Iterator[Example]:
    if (inner := _called_directly(model)) is None:
        return
    for shape, is_declared in _sample_shapes(inner):
        conditions = _Conditions(inner, InputSpec((batch, *shape), dtype))
        is_declared = is_declared and not conditions.chooses_text_length()
        yield Example((), conditions.inputs(), {}, _ORIGIN, batch, size_is_declared=is_declared)


def examples_around(model: nn.Module, sample: InputSpec, batch: int) -> Iterator[Example]:
    inner = _called_directly(model)
    if inner is None or not sample.dtype.is_floating_point or len(sample.shape) < 3:
        return
    inputs = _Conditions(inner, sample).inputs()
    added = ", ".join(list(inputs)[1:])
    remarks = (f"Assumed {added}, to go with the input.",) if added else ()
    yield Example((), inputs, batch_size=batch, remarks=remarks)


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
    channels = _config_value(config, *_CHANNELS) or 3
    is_latent = any(name.startswith("timestep") for name in names)
    if not _SAYS_WHERE_PATCHES_LIE.isdisjoint(names):
        yield (_PACKED_TOKENS, channels), False
    size = _config_value(config, "sample_size")
    dimensions = _dimensions(model)
    if dimensions == 1:
        yield (channels, size or (_LATENT_STEPS if is_latent else _AUDIO_SAMPLES)), bool(size)
        return
    if height := _config_value(config, "sample_height"):
        size = height, config["sample_width"]
    pixels = _VIDEO_PIXELS if dimensions == 3 else _PIXELS
    side = size or (_LATENT_SIDE if is_latent else pixels)
    plane = tuple(side) if isinstance(side, list | tuple) else (side, side)
    if dimensions == 3:
        declared = _declared_frames(config)
        frames = declared or (_LATENT_FRAMES if is_latent else _FRAMES)
        if is_latent and (step := _config_value(config, "patch_size_t")):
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
    frames: int | None = _config_value(config, "sample_frames", "num_frames", "video_length")
    if frames and (ratio := _config_value(config, "temporal_compression_ratio")):
        # The first frame has a latent of its own.
        return int(1 + (frames - 1) // ratio)
    return frames


def _config_value(config: Mapping[str, Any], *names: str) -> Any:
    """The first of these settings that is set."""
    return next(filter(None, map(config.get, names)), None)


class _Conditions:
    """The arguments that go with one sample: a timestep, encoded text and the like.

    The models share names for these arguments, and a few names for the settings that size each.
    """

    def __init__(self, model: Any, sample: InputSpec) -> None:
        self._config = model.config
        self._sample = sample
        self._batch = sample.shape[0]
        self._accepted = parameters_of(model)
        usual = _CLIP_TOKENS if "sample" in self._accepted else _LANGUAGE_MODEL_TOKENS
        self._text_length = self._value(*_TEXT_LENGTHS) or usual

    def inputs(self) -> dict[str, Any]:
        """The sample and all that goes with it, in the order of the forward's parameters."""
        known = self._steps() | self._text() | self._classes() | self._positions() | self._control()
        if added := self._added_conditions():
            known["added_cond_kwargs"] = added
        known[next(iter(self._accepted))] = self._sample
        return {name: known[name] for name in self._accepted if name in known}

    def chooses_text_length(self) -> bool:
        return "encoder_hidden_states" in self.inputs() and not self._value(*_TEXT_LENGTHS)

    def _value(self, *names: str) -> Any:
        return _config_value(self._config, *names)

    def _floats(self, *shape: int) -> InputSpec:
        return InputSpec((self._batch, *shape), self._sample.dtype)

    def _is_required(self, name: str) -> bool:
        return is_required(name, self._accepted)

    def _steps(self) -> dict[str, Any]:
        # UNets count their steps, and may look them up. Transformers take a level of noise.
        counted = InputSpec((self._batch,), torch.long, 1)
        found = {"timestep": counted if "sample" in self._accepted else self._floats()}
        for name in self._accepted:
            if "timestep" in name and self._is_required(name):
                found.setdefault(name, self._floats())
        if self._value("guidance_embeds"):
            found["guidance"] = self._floats()
        if width := self._value("time_cond_proj_dim"):
            found["timestep_cond"] = self._floats(width)
        if self._value("ofs_embed_dim"):
            found["ofs"] = self._floats()
        return found

    def _text(self) -> dict[str, Any]:
        width = self._value(*_TEXT_WIDTHS)
        if self._value("encoder_hid_dim_type") in (None, "text_proj"):
            width = self._value("encoder_hid_dim") or width
        if not width:
            return {}
        # A UNet may list a width for each of its blocks.
        width = width[0] if isinstance(width, list | tuple) else width
        found = {"encoder_hidden_states": self._floats(self._text_length, width)}
        if pooled := self._value("pooled_projection_dim"):
            found["pooled_projections"] = self._floats(pooled)
        for name in filter(self._is_required, _TEXT_MASKS):
            found[name] = InputSpec((self._batch, self._text_length), torch.long, 1)
        return found

    def _classes(self) -> dict[str, Any]:
        kind = self._value("class_embed_type")
        if kind in ("projection", "simple_projection"):
            width = self._value("projection_class_embeddings_input_dim")
            return {"class_labels": self._floats(width)}
        is_counted = self._value("num_class_embeds") or self._value("norm_type") == "ada_norm_zero"
        if is_counted or kind == "timestep":
            return {"class_labels": InputSpec((self._batch,), torch.long)}
        return {}

    def _positions(self) -> dict[str, Any]:
        found: dict[str, Any] = {name: self._floats(2) for name in _SIZE_PAIRS}
        found["added_time_ids"] = self._floats(_VIDEO_TIME_IDS)
        shape, dtype = self._sample.shape, self._sample.dtype
        if len(shape) == 3:
            # A sequence of patches, which are taken to form one frame, as square as can be.
            tokens, axes = shape[1], len(self._value("axes_dims_rope") or ())
            rows = max(side for side in range(1, math.isqrt(tokens) + 1) if not tokens % side)
            found |= {"num_frames": 1, "height": rows, "width": tokens // rows}
            found["img_shapes"] = [[(1, rows, tokens // rows)]] * self._batch
            found["img_ids"] = InputSpec((tokens, axes), dtype)
            found["txt_ids"] = InputSpec((self._text_length, axes), dtype)
        elif self._value("use_rotary_positional_embeddings"):
            patch = self._config["patch_size"] ** 2 * (self._value("patch_size_t") or 1)
            tokens = math.prod(shape[1:]) // (self._config["in_channels"] * patch)
            table = tokens, self._config["attention_head_dim"]
            found["image_rotary_emb"] = tuple(InputSpec(table, torch.float32) for _ in range(2))
        return found

    def _control(self) -> dict[str, Any]:
        """A ControlNet's picture, which it halves at each stage of its embedding."""
        stages = self._value("conditioning_embedding_out_channels")
        if not stages:
            return {"controlnet_cond": self._floats(*self._sample.shape[1:])}
        plane = (side * 2 ** (len(stages) - 1) for side in self._sample.shape[2:])
        return {"controlnet_cond": self._floats(self._value("conditioning_channels") or 3, *plane)}

    def _added_conditions(self) -> dict[str, InputSpec]:
        kind = self._value("addition_embed_type")
        if kind == "text_time":
            # The pooled text and an embedding of each id are joined, and only their sum is named.
            joined = self._config["projection_class_embeddings_input_dim"]
            each = self._config["addition_time_embed_dim"]
            ids = min(_TIME_IDS, (joined - 1) // each)
            return {"text_embeds": self._floats(joined - ids * each), "time_ids": self._floats(ids)}
        if kind == "image":
            return {"image_embeds": self._floats(self._config["encoder_hid_dim"])}
        if "use_additional_conditions" in self._config:
            # Left unset, it is decided by the sample's size. The model ignores what it can't use.
            return {"resolution": self._floats(2), "aspect_ratio": self._floats(1)}
        return {}
