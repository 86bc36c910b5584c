"""The longest input that both fits in memory and is one that the model takes."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from nbsize.advice.fitting import Budget, Trials
from nbsize.analysis.batch_search import largest_batch
from nbsize.analysis.requirement import Demand
from nbsize.examples.example import InputSpec, leaves
from nbsize.examples.lengths import length_dim, no_length
from nbsize.libraries.transformers.length_limits import longest_prompt
from nbsize.options.declared import Options
from nbsize.records.errors import TraceError
from nbsize.records.inventory import Shape
from nbsize.run.session import Session
from nbsize.run.sizing import Sizing

#: Where the search stops for a model that has no limit and hardly grows.
_LONGEST = 2**24


class _Fails(Exception):
    def __init__(self, length: int, cause: str) -> None:
        self.length, self.cause = length, cause


def sequence_input(sizing: Sizing) -> InputSpec | torch.Tensor | None:
    """The main input, if its first dimension beside the batch is surely a length."""
    example = sizing.passes.example
    found = leaves([example.args, example.kwargs]) if example else ()
    tensors = (item for item in found if not getattr(item, "is_nested", False))
    main = next((item for item in tensors if len(item.shape) > 1), None)
    if example is None or main is None:
        return None
    if not main.dtype.is_floating_point:
        return main if len(main.shape) == 2 else None
    # A convolution has its channels there.
    convolves = any("Conv" in (layer.type or "") for layer in sizing.inventory.layers)
    return main if len(main.shape) == 3 and not convolves and not example.origin else None


def sequence_length_of(sizing: Sizing) -> int | None:
    """That of ``sequence_input``, if there is one."""
    main = sequence_input(sizing)
    return None if main is None else main.shape[length_dim(sizing.options.batch_dim)]


def with_a_length(session: Session, options: Options) -> tuple[Options, int]:
    """Options whose inputs can be stretched, and a length at which they are known to run."""
    sizing = session.size(options)
    example = sizing.passes.traced[sizing.required_pass()].example
    main = next(
        (item for item in leaves([example.args, example.kwargs]) if len(item.shape) > 1), None
    )
    # Only for ids is it sure that what nbsize assumed has a length.
    if main is None or (example.origin and main.dtype.is_floating_point):
        raise no_length("max_sequence_length")
    if example.origin:
        sizes: dict[int | str, Shape] = {0: tuple(main.shape)}
        options = dataclasses.replace(options, input_size=sizes, dtypes=[main.dtype])
    return options, main.shape[length_dim(options.batch_dim)]


def longest_input(
    trials: Trials, budget: Budget, start: int, model: nn.Module, options: Options
) -> tuple[int, list[str]]:
    """The answer, and a sentence if it is the model's limit and not the memory's."""
    trials.demand(start)

    def trace(length: int) -> Demand:
        try:
            demand = trials.demand(length)
        except TraceError as error:
            raise _Fails(length, str(error)) from None
        # A prompt that is too short for its image is sized without one. A lone token has no mask.
        if missing := trials.keywords[start] - trials.keywords[length] - {"attention_mask"}:
            raise _Fails(length, f"The prompt is too short for {', '.join(sorted(missing))}.")
        return demand

    declared = longest_prompt(model, options.generate)
    ceiling = declared or _LONGEST
    why = (
        "The model's config, or the generate option, allows no longer input"
        if declared
        else "nbsize did not try a longer input"
    )
    shortest = min(start, ceiling)
    if budget.load(trials.demand(shortest)) > budget.nbytes:
        shortest = _edge(trace, runs=shortest, fails=0)
    while True:
        try:
            answer = largest_batch(trace, budget.load, budget.nbytes, shortest, ceiling)
        except _Fails as failure:
            shorter = (length for length in trials.traced if shortest <= length < failure.length)
            runs = max(shorter, default=shortest)
            ceiling = _edge(trace, runs, failure.length)
            if ceiling == start and start > 1 and not _runs(trace, start - 1):
                raise TraceError(
                    f"The model runs on these inputs only while dimension "
                    f"{length_dim(options.batch_dim)} is {start:,}. Either that dimension is not "
                    "a sequence length, or nbsize resized another dimension of the same size "
                    f"along with it. {failure.cause}"
                ) from None
            why = f"The model fails on {failure.length:,}: {failure.cause.rstrip('.')}"
        else:
            remark = f"The limit of {answer:,} is the model's own, not a limit of memory. {why}."
            return answer, [remark] if answer == ceiling else []


def _edge(trace: Callable[[int], Demand], runs: int, fails: int) -> int:
    """The length nearest to one that fails at which the model still runs."""
    # Most often that is the very next one.
    guess = fails + (1 if fails < runs else -1)
    while abs(fails - runs) > 1:
        runs, fails = (guess, fails) if _runs(trace, guess) else (runs, guess)
        guess = (runs + fails) // 2
    return runs


def _runs(trace: Callable[[int], Demand], length: int) -> bool:
    try:
        trace(length)
    except _Fails:
        return False
    return True
