"""What a diffusers model takes beside its sample: a timestep, encoded text and the like.

The models share names for these arguments, and a few names for the settings that size each.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from nbsize.examples.example import InputSpec
from nbsize.introspect.modules import is_required, parameters_of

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


def config_value(config: Mapping[str, Any], *names: str) -> Any:
    """The first of these settings that is set."""
    return next(filter(None, map(config.get, names)), None)


class Conditions:
    """The arguments that go with one sample."""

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
        return config_value(self._config, *names)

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
