"""Targets for a forward that takes them, as ``forward(idx, targets=None)`` does.

Without them such a model skips its loss, and often most of its head. Nothing declares their shape,
so the usual ones are tried until the model accepts one.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.introspect.ancestry import descends_from
from nbsize.libraries import torchvision
from nbsize.libraries.transformers.pretrained import called_directly
from nbsize.records.inventory import Shape
from nbsize.records.trace import Trace

#: Such as ``labels``, ``lm_labels``, ``target_ids`` and ``y_true``, but not ``target_mask``.
_TARGET = re.compile(
    r"(\w+_)?(targets?|labels?)(_(ids|tokens|seq|idx))?|ys?(_true)?|gts?|ground_truth",
    re.IGNORECASE,
)
_LOSS_SWITCHES = ("return_loss", "compute_loss")
#: A loss that runs one of these ops uses its integer targets as class indices.
_READS_CLASSES = re.compile(r"nll_loss|ctc_loss|margin_loss|gather|scatter")


@dataclasses.dataclass(frozen=True)
class MissingTargets:
    """The arguments of a forward that only training would pass, and that an example lacks."""

    targets: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    #: The forward does not run without them, even in inference.
    are_required: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return self.targets + self.switches


def missing_targets(model: nn.Module, example: Example) -> MissingTargets:
    """Empty for a Hugging Face model, whose labels follow from its class and its config."""
    # A diffusers model takes `class_labels` as conditioning, and computes no loss.
    if example.labels or called_directly(model) is not None or descends_from(model, "diffusers"):
        return MissingTargets()
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError, AttributeError):
        return MissingTargets()
    # The first parameter is the input, whatever it is called.
    missing = [
        item
        for item in parameters[max(len(example.args), 1) :]
        if item.name not in example.kwargs
        and item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)
    ]
    targets = [
        item
        for item in missing
        if _TARGET.fullmatch(item.name) and (item.default is None or item.default is item.empty)
    ]
    switches = [item for item in missing if item.name in _LOSS_SWITCHES and item.default is False]
    return MissingTargets(
        tuple(item.name for item in targets),
        tuple(item.name for item in switches),
        any(item.default is item.empty for item in targets),
    )


def with_targets(
    model: nn.Module,
    example: Example,
    missing: MissingTargets,
    output_shapes: Callable[[], list[Shape]],
) -> Iterator[Example]:
    """Likeliest first. ``output_shapes`` may cost a trace, so it is called only when needed."""
    switches = dict.fromkeys(missing.switches, True)
    tried = []
    for target in _guesses(model, example, output_shapes) if missing.targets else ():
        if (key := repr(target)) not in tried:
            tried.append(key)
            for names in dict.fromkeys([missing.targets, *((name,) for name in missing.targets)]):
                yield dataclasses.replace(example, labels=dict.fromkeys(names, target) | switches)
    if switches:
        yield dataclasses.replace(example, labels=switches)


def may_be_broadcast(example: Example, trace: Trace) -> bool:
    """Whether the model may have accepted class indices only by broadcasting them.

    ``(output - y) ** 2`` does so, although its real target is a larger tensor of floats.
    """
    are_classes = any(
        isinstance(item, InputSpec) and item.dtype == torch.long for item in example.labels.values()
    )
    return are_classes and not any(map(_READS_CLASSES.search, trace.op_names()))


def _guesses(
    model: nn.Module, example: Example, output_shapes: Callable[[], list[Shape]]
) -> Iterator[Any]:
    inputs = [example.as_spec(leaf) for leaf in example.leaves()]
    if not inputs:
        return
    main, dtype = inputs[0], inputs[0].dtype
    if (objects := torchvision.detection_targets(model, inputs)) is not None:
        yield objects
        return
    if not dtype.is_floating_point:
        # The next token, for each token.
        yield InputSpec(main.shape, torch.long)
        dtype = torch.float32
    shapes = [shape for shape in output_shapes() if shape][:2]
    batch = (example.batch_size or 1,)
    for shape in shapes:
        # Classes come last, or in an image before the pixels.
        orders = [shape[:-1], shape[:1] + shape[2:]]
        for classes in orders if len(shape) <= 3 else orders[::-1]:
            yield InputSpec(classes or batch, torch.long)
        yield InputSpec(shape, dtype)
    yield InputSpec(batch, torch.long)
    for shape in (main.shape, *(shape[:-1] for shape in shapes), batch, (*batch, 1)):
        yield InputSpec(shape or batch, dtype)
    yield InputSpec(main.shape[:1] + main.shape[2:], torch.long)
    yield InputSpec(main.shape[:-1], torch.long)
