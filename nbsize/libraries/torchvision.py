"""torchvision: the usual inputs of its models, and the memory that its detection kernels take."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from nbsize.examples.example import Example, InputSpec
from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import logical_bytes


def examples(model: Any, batch: int, dtype: torch.dtype) -> Iterator[Example]:
    if not descends_from(model, "torchvision"):
        return
    origin = "as is usual for this torchvision model"
    family = " ".join(cls.__module__ for cls in type(model).__mro__)
    if "models.detection" in family:
        # A batch is padded to its widest image, which the transform has cut down to `max_size`.
        widest = model.transform.min_size[-1], model.transform.max_size
        size = getattr(model.transform, "fixed_size", None) or widest
        images = [InputSpec((3, *size), dtype) for _ in range(batch)]
        targets = [_detection_target(model, size, dtype) for _ in range(batch)]
        yield Example((images,), {}, {"targets": targets}, origin, batch)
    elif "models.optical_flow" in family:
        frames = tuple(InputSpec((batch, 3, 520, 960), dtype) for _ in range(2))
        yield Example(frames, {}, {}, origin, batch)
    elif "models.video" in family:
        side = 112 if "video.resnet" in family else 224
        yield Example((InputSpec((batch, 3, 16, side, side), dtype),), {}, {}, origin, batch)
    elif "models.inception" in family:
        yield Example((InputSpec((batch, 3, 299, 299), dtype),), {}, {}, origin, batch)


def detection_targets(model: Any, images: list[InputSpec]) -> list[dict[str, InputSpec]] | None:
    """For a list of images or a batch of them. None if the model is no detector."""
    if not any("torchvision.models.detection" in cls.__module__ for cls in type(model).__mro__):
        return None
    return [
        _detection_target(model, (item.shape[-2], item.shape[-1]), item.dtype)
        for item in images
        for _ in range(item.shape[0] if len(item.shape) == 4 else 1)
    ]


def _detection_target(
    model: Any, size: tuple[int, int], dtype: torch.dtype
) -> dict[str, InputSpec]:
    """One object, in the middle of the image."""
    quarter = min(size) // 4
    heads = getattr(model, "roi_heads", None)
    target = {
        "boxes": InputSpec((1, 4), dtype, (quarter, quarter, 3 * quarter, 3 * quarter)),
        "labels": InputSpec((1,), torch.long, 1),
    }
    if getattr(heads, "mask_predictor", None) is not None:
        target["masks"] = InputSpec((1, *size), torch.uint8, 1)
    if (predictor := getattr(heads, "keypoint_predictor", None)) is not None:
        point = (2 * quarter, 2 * quarter, 1)
        target["keypoints"] = InputSpec((1, predictor.out_channels, 3), dtype, point)
    return target


# The memory that the kernels of torchvision's detectors hold while they run.

_INDEX = torch.long.itemsize
_BITS_IN_A_WORD = 64


def _dense_copies(result: Any, args: dict[str, Any]) -> int:
    operands = [args[name] for name in ("input", "rois") if name in args]
    return logical_bytes(*(item for item in operands if not item.is_contiguous()))


def _suppression(result: torch.Tensor, args: dict[str, Any]) -> int:
    """The boxes' corners and areas, their order, and a flag for each."""
    boxes = args["dets"]
    return int(len(boxes) * (5 * boxes.itemsize + _INDEX + 1))


def _cuda_suppression(result: torch.Tensor, args: dict[str, Any]) -> int:
    """It also has a bit for every pair of boxes."""
    count = len(args["dets"])
    return _suppression(result, args) + count * math.ceil(count / _BITS_IN_A_WORD) * _INDEX


SCRATCH = {
    "torchvision::nms": _suppression,
    "torchvision::roi_align": _dense_copies,
    "torchvision::_roi_align_backward": _dense_copies,
}
CUDA_SCRATCH = {"torchvision::nms": _cuda_suppression}
