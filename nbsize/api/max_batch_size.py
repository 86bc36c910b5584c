"""``nbsize.max_batch_size``."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from nbsize.analysis.batch_search import largest_batch
from nbsize.analysis.requirement import Demand
from nbsize.hardware.device import Hardware
from nbsize.inputs.first_layer import first_layers
from nbsize.options.declared import parse_for_one_pass
from nbsize.output.progress import Progress
from nbsize.records.errors import AssumptionWarning, TraceError
from nbsize.records.units import parse_bytes
from nbsize.workload.session import Session
from nbsize.workload.stand_ins import CPU_BY_DEFAULT

#: Where scratch memory comes from formulas, a prediction has been this far under the real peak.
_MARGIN = 0.02
_NOTABLE_CHANGE = 0.05
#: A budget from here up may well be a card's.
_SMALLEST_GPU = 2 * 10**9


def max_batch_size(
    model: object,
    /,
    *inputs: Any,
    memory: int | str | None = None,
    cuda_context: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> int:
    """The largest batch whose training step fits in ``memory``; 0 when none does.

    It takes the arguments of ``frame``; with ``mode="eval"`` it sizes inference. A batch fits
    when ``required_bytes`` of ``df.size_report.peak(cuda_context)`` is at most ``memory``, which
    is a number of bytes or text such as ``"24GiB"``, and by default that of the card that
    ``device`` names. On a GPU the step is also replayed in just that much. On a CPU, a model with
    convolutions or an LSTM is given 2% to spare.

    It warns with ``AssumptionWarning`` if what nbsize made up could move the answer by over 5%, or
    if each step leaves memory behind.
    """
    context = None if cuda_context is None else parse_bytes(cuda_context, "cuda_context")
    parsed = parse_for_one_pass(options)
    budget = _budget(memory, parsed.device)
    if parsed.batch_size is not None:
        raise TypeError("max_batch_size finds batch_size, so it cannot be given one.")
    session = Session(model, inputs, kwargs)
    if inputs or parsed.input_size:
        _warn_if_time_comes_first(session.source.module, options)
    traced: dict[int, Demand] = {}
    assumptions: dict[int, dict[str, float]] = {}

    def trace(batch_size: int) -> Demand:
        if batch_size not in traced:
            sizing = session.size(dataclasses.replace(parsed, batch_size=batch_size))
            name = sizing.required_pass()
            margin = _MARGIN if sizing.passes.traced[name].has_estimates else 0.0
            traced[batch_size] = Demand.of(name, sizing.footprints[name], sizing.hardware, margin)
            assumptions[batch_size] = sizing.assumptions
            progress.update(len(traced))
        return traced[batch_size]

    with Progress("Trying batch sizes") as progress:
        try:
            first = trace(1)
        except TraceError as error:
            # Batch norm, a `squeeze()` or a split into pairs may fail on one sample alone.
            try:
                first = trace(2)
            except TraceError:
                raise error from error.__cause__
        if context is None or not first.hardware.is_gpu:
            context = first.hardware.context_bytes
        answer = largest_batch(trace, budget - context, min(traced))
    nearest = max((batch for batch in traced if batch <= answer), default=min(traced))
    # The answer moves with the part of the peak that the further samples bring.
    scale = traced[nearest].schedule.peak_bytes() - first.schedule.peak_bytes() or budget
    doubts = [
        text
        for text, could_add in assumptions[nearest].items()
        if could_add > _NOTABLE_CHANGE * scale
        or (text == CPU_BY_DEFAULT and budget >= _SMALLEST_GPU)
        or (text == first.hardware.remark and memory is None)
    ]
    if doubts:
        warnings.warn(" ".join(doubts), AssumptionWarning, stacklevel=2)
    return answer


def _budget(memory: int | str | None, hardware: Hardware | None) -> int:
    if memory is not None:
        return parse_bytes(memory)
    if hardware is None or hardware.memory_bytes is None:
        raise TypeError('Pass a budget, such as memory="24GiB", or a card, such as device="T4".')
    return hardware.memory_bytes


def _warn_if_time_comes_first(model: nn.Module, options: Mapping[str, Any]) -> None:
    """A number has no notes in which to say what was assumed."""
    first = next(first_layers(model), None)
    if "batch_dim" not in options and getattr(first, "batch_first", True) is False:
        warnings.warn(
            f"{type(first).__name__} takes the batch in dimension 1, but max_batch_size varies "
            "dimension 0 of the inputs. Pass batch_dim=1, or batch_dim=0 if that is right.",
            AssumptionWarning,
            stacklevel=3,
        )
