"""Prompts with one image each, for a Hugging Face vision-language model.

Such a model wants a placeholder token for each feature that its vision tower gives, and each family
merges, pools and tiles patches in its own way. So the tower is run on a twin, and its features are
counted. That also tells which of the known layouts of an image it takes.
"""

import dataclasses
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec, Probe
from nbsize.introspect.modules import parameters_of
from nbsize.introspect.tensors import tensors_in
from nbsize.libraries.transformers import config_shapes, head_labels
from nbsize.libraries.transformers.config_inputs import ORIGIN
from nbsize.libraries.transformers.pretrained import called_directly, setting

#: For a tower that takes any size: the tokens along each side of the image, once merged.
_TOKENS_ON_A_SIDE = 16
#: Before the image come a place for padding and one for a token that announces it.
_IMAGE_START = 2
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")

_Inputs = dict[str, InputSpec]


def examples(
    model: nn.Module, batch: int, dtype: torch.dtype, probe: Probe, ids: InputSpec | None = None
) -> Iterator[Example]:
    """``ids`` fixes the whole length. One that is too short for the image gives nothing."""
    pretrained = called_directly(model)
    if pretrained is None or _image_token(pretrained.config) is None or not _tower_of(pretrained):
        return
    if not {"input_ids", "pixel_values"} <= parameters_of(pretrained).keys():
        return
    if ids and (len(ids.shape) != 2 or ids.dtype.is_floating_point):
        return
    layouts = zip(_layouts(pretrained, 1, dtype), _layouts(pretrained, batch, dtype), strict=True)
    for one_image, images in layouts:
        if not (tokens := probe(_count_features, Example(kwargs=one_image))):
            continue
        length = ids.shape[1] if ids else _usual_length(pretrained.config, tokens)
        if length > _IMAGE_START + tokens:
            prompt = _prompt(pretrained, (batch, length), tokens, images)
            yield dataclasses.replace(prompt, origin="" if ids else ORIGIN)
        return


def _image_token(config: Any) -> int | None:
    found = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token for token in found if isinstance(token, int)), None)


def _tower_of(model: nn.Module) -> Any:
    """The method that turns pixels into features, which a head may leave to its base model."""
    found = (item for item in nn.Module.modules(model) if hasattr(type(item), "get_image_features"))
    return getattr(next(found, None), "get_image_features", None)


def _count_features(twin: nn.Module, image: dict[str, Any]) -> int:
    pretrained = called_directly(twin)
    tower = _tower_of(pretrained)
    # A few towers are told by the forward which of their layers to read.
    named = inspect.signature(tower).parameters
    settings = {
        name: getattr(pretrained.config, name)
        for name, parameter in named.items()
        if parameter.default is parameter.empty and hasattr(pretrained.config, name)
    }
    output = tower(**(settings | image))
    for name in ("pooler_output", "last_hidden_state"):
        if (features := getattr(output, name, None)) is not None:
            output = features
            break
    return sum(math.prod(tensor.shape[:-1]) for tensor in tensors_in(output))


def _usual_length(config: Any, image_tokens: int) -> int:
    length = image_tokens + config_shapes.TOKENS
    return min(length, getattr(config.get_text_config(), "max_position_embeddings", None) or length)


def _prompt(model: Any, shape: tuple[int, int], tokens: int, images: _Inputs) -> Example:
    config, accepted = model.config, parameters_of(model)
    place = slice(_IMAGE_START, _IMAGE_START + tokens)
    marks: list[tuple[Any, Any]] = [(place, _image_token(config))]
    if opening := setting(config, "vision_start_token_id", "image_start_token_id"):
        marks.append((_IMAGE_START - 1, opening))
    ids = dataclasses.replace(config_shapes.token_ids(model, shape), marks=tuple(marks))
    inputs = {"input_ids": ids, **images}
    if types := next((name for name in _TOKEN_TYPES if name in accepted), None):
        inputs[types] = InputSpec(shape, torch.long, 0, ((place, 1),))
    if config.is_encoder_decoder:
        decoded = shape[0], config_shapes.DECODER_TOKENS
        inputs["decoder_input_ids"] = config_shapes.token_ids(model, decoded)
    remark = (
        f"Each prompt is taken to have one image, as {tokens:,} of its {shape[1]:,} tokens. The "
        "model's processor may turn a large image into more tokens. For text alone, pass "
        'kwargs={"pixel_values": None}.'
    )
    labels = head_labels.labels(model, accepted, inputs, shape[0])
    return Example((), inputs, labels, batch_size=shape[0], remarks=(remark,))


def _layouts(model: Any, batch: int, dtype: torch.dtype) -> Iterator[_Inputs]:
    """The ways in which image processors lay out one image for each prompt."""
    config, accepted = model.config, parameters_of(model)
    vision = getattr(config, "vision_config", config)
    channels = setting(vision, "num_channels", "in_channels", "in_chans", default=3)
    if {"image_grid_thw", "spatial_shapes", "image_position_ids"} & accepted.keys():
        for layout in _as_patches(model, batch, channels, dtype):
            yield {name: spec for name, spec in layout.items() if name in accepted}
        return
    tile = config_shapes.as_plane(setting(vision, "image_size", default=224))
    cuts: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((), tile), ((1,), tile)]
    if grids := getattr(config, "image_grid_pinpoints", None):
        # The image is cut into tiles, which follow a thumbnail. Two by two is the usual cut.
        whole = min(grids, key=lambda grid: abs(grid[0] - 2 * tile[0]) + abs(grid[1] - 2 * tile[1]))
        cuts.insert(0, ((1 + math.prod(whole) // math.prod(tile),), tuple(whole)))
    for tiles, size in cuts:
        pixels = {"pixel_values": InputSpec((batch, *tiles, channels, *tile), dtype)}
        yield pixels
        if "image_sizes" in accepted:
            yield pixels | {"image_sizes": InputSpec((batch, 2), torch.long, size)}


def _as_patches(model: Any, batch: int, channels: int, dtype: torch.dtype) -> Iterator[_Inputs]:
    """For a tower that takes an image of any size, already cut into patches."""
    config = model.config
    vision = getattr(config, "vision_config", config)
    merges = ("spatial_merge_size", "merge_size", "pooling_kernel_size", "downsample_factor")
    merge = setting(vision, *merges) or setting(config, *merges, default=2)
    side = _TOKENS_ON_A_SIDE * merge
    patches, patch = side * side, config_shapes.as_plane(vision.patch_size)
    width = channels * math.prod(patch)
    if "image_grid_thw" in parameters_of(model):
        # A still image is repeated to fill the frames of one patch.
        frames = setting(vision, "temporal_patch_size", default=1)
        for shape in dict.fromkeys([(frames * width,), (width,), (channels, *patch)]):
            yield {
                "pixel_values": InputSpec((batch * patches, *shape), dtype),
                "image_grid_thw": InputSpec((batch, 3), torch.long, (1, side, side)),
                "image_merge_sizes": InputSpec((batch,), torch.long, merge),
            }
        return
    positions = tuple((column, row) for row in range(side) for column in range(side))
    yield {
        "pixel_values": InputSpec((batch, patches, width), dtype),
        "spatial_shapes": InputSpec((batch, 2), torch.long, (side, side)),
        "pixel_attention_mask": InputSpec((batch, patches), torch.long, 1),
        "image_position_ids": InputSpec((batch, patches, 2), torch.long, positions),
    }
