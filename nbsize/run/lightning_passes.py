"""The passes of a Lightning module, whose input may suit ``training_step``, ``forward`` or both."""

import dataclasses

import torch
from torch import nn

from nbsize.examples.example import Example, InputSpec
from nbsize.libraries.lightning import declarations as lightning
from nbsize.options.declared import Options
from nbsize.records.errors import CannotTrain
from nbsize.records.schema import INPUT
from nbsize.records.trace import UNBOUNDED, Trace
from nbsize.run.passes import Pass, Passes, Tracing, default_passes, infer, needs_two_samples
from nbsize.run.phantom_backend import ForwardError
from nbsize.steps.lightning_step import lightning_training

#: A step that computes less than this part of what forward does has not been fed the whole input.
_LEAST_SHARE = 0.75


def lightning_passes(
    tracing: Tracing, example: Example, options: Options, model: nn.Module
) -> Passes:
    passes = Passes(example)
    has_forward = lightning.overrides(model, "forward")
    is_lone_tensor = len(example.args) == 1 and isinstance(
        example.args[0], torch.Tensor | InputSpec
    )
    if not has_forward:
        passes.reasons["inference"] = "The module has no forward."
    elif options.mode != "train" or is_lone_tensor:
        try:
            passes.add(_infer_on_batch(tracing, example, options))
        except ForwardError as error:
            if options.mode == "eval":
                raise
            passes.reasons["inference"] = f"The input does not suit forward. {error}"
    if options.mode == "eval":
        return passes
    try:
        traced = tracing(lightning_training(options), example, True)
    except CannotTrain as error:
        passes.reasons["training"] = str(error)
        return passes
    except ForwardError as error:
        if not has_forward or "inference" in passes.reasons or needs_two_samples(error):
            raise
        return _forward_instead(tracing, example, options, model, str(error))
    # `x, y = batch` takes a lone tensor apart into samples, and may then run on just one of them.
    expected = _output_elements(passes.calls) if is_lone_tensor and passes.calls else 0
    if _output_elements(traced.trace) < _LEAST_SHARE * expected:
        return _forward_instead(
            tracing, example, options, model, "training_step uses only a part of the input."
        )
    if options.mode == "train":
        passes = Passes(example)
    passes.add(traced)
    return passes


def _infer_on_batch(tracing: Tracing, example: Example, options: Options) -> Pass:
    """A training batch may have a target after the input, which forward does not take."""
    try:
        return infer(tracing, example, options)
    except ForwardError as error:
        batch = example.args[0] if len(example.args) == 1 else example.args
        if example.kwargs or not isinstance(batch, list | tuple) or not batch:
            raise
        try:
            traced = infer(tracing, dataclasses.replace(example, args=(batch[0],)), options)
        except ForwardError:
            raise error from error.__cause__
    traced.trace.assume("Inference calls forward on the first item of the batch.")
    return traced


def _forward_instead(
    tracing: Tracing, example: Example, options: Options, model: nn.Module, why: str
) -> Passes:
    try:
        passes = default_passes(tracing, example, options, model)
    except ForwardError as error:
        raise ForwardError(f"{why} The input does not suit forward either.") from error.__cause__
    if traced := passes.traced.get("train"):
        traced.trace.assume(
            "The input does not suit training_step, so nbsize sized forward with its default "
            f"loss and optimizer. Pass a training batch to size the real step. {why}",
            UNBOUNDED,
        )
    return passes


def _output_elements(trace: Trace) -> int:
    return sum(call.output_elements for call in trace.calls() if call.layer != INPUT)
