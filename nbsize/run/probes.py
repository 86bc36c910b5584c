"""Counts on a twin what a config does not say, such as how many tokens an image becomes."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from nbsize.examples.example import Example, Probe
from nbsize.records.errors import TraceError
from nbsize.run.passes import Tracing
from nbsize.steps.workload import Run, Workload

_Count = Callable[[Any, dict[str, Any]], int]


class Probes:
    """It serves one model, and asks each question once."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, int | None] = {}

    def through(self, tracing: Tracing) -> Probe:
        return functools.partial(self._answer, tracing)

    def _answer(self, tracing: Tracing, count: _Count, example: Example) -> int | None:
        key = count, example.describe()
        if key not in self._answers:
            self._answers[key] = _count_on_twin(tracing, count, example)
        return self._answers[key]


def _count_on_twin(tracing: Tracing, count: _Count, example: Example) -> int | None:
    counts = []

    def take_round(run: Run) -> None:
        run.backend.start_step()
        with torch.no_grad(), run.autocast(), run.backend.calling_model("The model"):
            counts.append(count(run.twin, run.kwargs))

    try:
        tracing(Workload("inference", take_round, trusts_first_round="always"), example, False)
    except TraceError:
        return None
    return counts[-1]
