"""Skips ahead to the steps in which a counter sets off more work.

Take ``if state["step"] % 200 == 0: update_preconditioner()``. An integer that a step has changed is
replaced by one that notes such tests. It is then set to the value that passes the test, and one
more step is run.
"""

import math
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch

from nbsize.introspect import torch_internals
from nbsize.run.worst_step.run_variables import Variable, plain_settings, variables_in
from nbsize.run.worst_step.watched_ints import VISITS, WARM_UP, Tally, Trigger, WatchedInt
from nbsize.steps.workload import Run

#: ``periodic`` is work that comes round again. ``limit`` is the end of a warm-up, or of training.
Jump = Literal["periodic", "limit"]

#: An optimizer may branch on a float that it computes from its counter, as RAdam does. No test of
#: the counter shows that, so it is also taken to this step.
_WARMED_UP = 1000
#: A list of losses is made as long as it would be after a jump, but no longer than this.
_LONGEST_HISTORY = 10_000
#: A tensor cannot note its tests, so it is known by its name and set to a multiple of each period.
_COUNTER_NAME = re.compile(r"(^|_)(step|iter|iteration|count|counter)s?(_|$)|^_?[kt]$", re.I)
_USUAL_PERIODS = (1000, 64, 3, 7, 9, 11)
_EXACT_IN_FLOAT32 = 2**24 - 8


_Variables = Iterable[tuple[Variable, Any]]


class _Length:
    """Holds the length of a list of numbers as its one item, as a ``Variable`` expects."""

    def __init__(self, history: list[Any]) -> None:
        self._history = history

    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: int) -> int:
        return len(self._history)

    def __setitem__(self, key: int, length: int) -> None:
        missing = min(int(length), _LONGEST_HISTORY) - len(self._history)
        self._history += self._history[-1:] * missing


class Counters:
    """Make it before the first round."""

    def __init__(self, run: Run) -> None:
        self._run = run
        found = ((node.module, plain_settings(node.module)) for node in run.nodes)
        #: Most layers hold only a few integers. They are not searched unless one of those changes.
        self._plain = [(layer, settings) for layer, settings in found if settings is not None]
        self._settings = {id(vars(layer)): settings for layer, settings in self._plain}
        variables = list(variables_in(run, (layer for layer, _ in self._plain)))
        self._before = {item.path: _reading(value) for item, value in _candidates(variables)}
        self._tallies: list[Tally] = []
        self._tensors: list[Variable] = []
        self._lengths = {item.path: len(value) for item, value in _histories(variables)}
        #: Whether work that has come round a second time has again left more tensors behind.
        self.keeps_more_each_time = False
        #: The number of steps between the times at which the latest jump's work comes round.
        self.period = 0

    @property
    def are_replaced(self) -> bool:
        return bool(self._tallies)

    def watch(self) -> bool:
        """After the first round. Returns whether they call for a second."""
        is_needed = False
        variables = self._variables_that_may_have_changed()
        for variable, value in _candidates(variables):
            before = self._first_reading(variable)
            is_likely = before is not None or _is_named_like_one(variable)
            # Most new integers are settings. A new counter has counted one step at most.
            if _reading(value) == before or not (is_likely or value in (0, 1)):
                continue
            is_needed |= is_likely
            if type(value) is int:
                is_rising = not isinstance(before, int) or value > before
                self._tallies.append(Tally(variable, is_rising=is_rising))
                self._tallies[-1].watch(value)
            else:
                self._tensors.append(variable)
        self._watch_lengths(variables)
        return is_needed

    def _variables_that_may_have_changed(self) -> list[tuple[Variable, Any]]:
        same = (layer for layer, settings in self._plain if plain_settings(layer) == settings)
        return list(variables_in(self._run, same))

    def _first_reading(self, variable: Variable) -> Any:
        """From before the first round. None if there was no such variable."""
        settings = self._settings.get(id(variable.holder))
        return self._before.get(variable.path) if settings is None else settings.get(variable.key)

    def _watch_lengths(self, variables: _Variables) -> None:
        """For `if len(losses) % 100 == 0`, the twin gets a ``len`` of its own."""
        tallies: dict[int, Tally] = {}
        for variable, history in _histories(variables):
            if len(history) > self._lengths.get(variable.path, math.inf):
                length = Variable((variable.path, "len"), _Length(history), 0)
                tallies[id(history)] = Tally(length, len(history))

        def length_of(value: Any, /) -> int:
            tally = tallies.get(id(value))
            return len(value) if tally is None else WatchedInt(len(value), tally)

        if tallies:
            self._tallies += tallies.values()
            self._run.backend.copy.builtins["len"] = length_of

    def jumps(self) -> Iterator[Jump]:
        """After the second round. Each item has set the counters for one more."""
        tables = self._optimizers_tables() if self._tallies else set()
        for tally in self._tallies:
            # A setting that the first step stored, and no counter.
            if type(value := tally.variable.get()) is WatchedInt and int(value) == tally.start:
                tally.variable.set(tally.start)
                tally.tests.clear()
            elif (
                type(value) is WatchedInt
                and tally.is_rising
                and id(tally.variable.holder) in tables
            ):
                tally.tests[WARM_UP] = Trigger(_WARMED_UP, visits=1)
        yield from self._follow_triggers(may_be_last=False)
        reached = [(tally, tally.variable.get()) for tally in self._tallies]
        if (yield from self._follow_triggers(may_be_last=True)):
            # Past the end of its data a step may get an empty batch, and so is no ordinary one.
            for tally, value in reached:
                if isinstance(value, int):
                    tally.watch(int(value))
        self.period = 0
        for _ in range(VISITS if self._tensors else 0):
            value, held = self._multiple_of_periods() - 1, self._tensor_count()
            with torch.no_grad():
                for variable in self._tensors:
                    variable.get().fill_(value)
            # It may be tested before it is raised, or after.
            yield "periodic"
            yield "periodic"
            if self._tensor_count() == held:
                return

    def _follow_triggers(self, *, may_be_last: bool) -> Generator[Jump, None, bool]:
        """Returns whether there were any."""
        has_jumped = False
        while tests := self._jump(may_be_last=may_be_last):
            self.period = max(test.period or abs(test.value) + 1 for test in tests)
            held, has_jumped = self._tensor_count(), True
            yield "periodic" if any(test.period for test in tests) else "limit"
            is_repeat = all(test.is_repeat for test in tests)
            self.keeps_more_each_time |= is_repeat and self._tensor_count() > held
            self._watch_new_counters()
        return has_jumped

    def was_reset(self) -> bool:
        """Whether the latest round has set a counter back, as in ``if n == k: n = 0``."""
        values = ((tally, tally.variable.get()) for tally in self._tallies if tally.tests)
        return any(
            isinstance(value, int) and tally.is_rising and int(value) < tally.start
            for tally, value in values
        )

    def _watch_new_counters(self) -> None:
        """Such as an epoch's number, which only the periodic work of another counter raises."""
        known = {tally.variable.path for tally in self._tallies}
        for variable, value in _candidates(self._variables_that_may_have_changed()):
            before = self._first_reading(variable)
            if variable.path not in known and type(before) is type(value) is int and value > before:
                for tally in self._tallies:
                    tally.revisit_periods()
                self._tallies.append(Tally(variable))
                self._tallies[-1].watch(value)

    def _lengthen_histories(self, steps: int) -> None:
        """After a jump, the step may look back as in ``losses[-100]``."""
        for variable, history in _histories(variables_in(self._run)):
            if len(history) > self._lengths.get(variable.path, math.inf):
                history += history[-1:] * min(steps, _LONGEST_HISTORY - len(history))

    def _tensor_count(self) -> int:
        return sum(isinstance(value, torch.Tensor) for _, value in variables_in(self._run))

    def _jump(self, *, may_be_last: bool) -> list[Trigger]:
        values = [(tally, tally.variable.get()) for tally in self._tallies if tally.tests]
        chosen = [
            (tally, value, tally.next_test(int(value), may_be_last=may_be_last))
            for tally, value in values
            if isinstance(value, int)
        ]
        tests = [test for _, _, test in chosen if test]
        for tally, value, test in chosen if tests else ():
            if test and not isinstance(tally.variable.holder, _Length):
                self._lengthen_histories(abs(test.value - int(value)))
            # One that wraps round may be an index.
            wraps_at, target = getattr(value, "period", 0), test.value if test else int(value)
            tally.watch(target % wraps_at if wraps_at else target)
        return tests

    def _optimizers_tables(self) -> set[int]:
        """The identities of the dicts in which optimizers keep their counters."""
        found = (value for _, value in variables_in(self._run))
        optimizers = [item for item in found if issubclass(type(item), torch.optim.Optimizer)]
        return {
            id(table) for item in optimizers for table in (*item.state.values(), *item.param_groups)
        }

    def _multiple_of_periods(self) -> int:
        """Any integer that the run holds may be a period, and one that is named so probably is."""
        settings = {
            (not re.search("freq|every|interval|period|gap|step|^k$", str(item.key)), int(value))
            for item, value in variables_in(self._run)
            if type(value) is int and type(item.key) is str and value > 1
        }
        named = [value for is_unnamed, value in sorted(settings) if not is_unnamed]
        multiple = 1
        for period in [*named, *_USUAL_PERIODS, *(value for _, value in sorted(settings))]:
            if math.lcm(multiple, period) <= _EXACT_IN_FLOAT32:
                multiple = math.lcm(multiple, period)
        return multiple


def _candidates(variables: _Variables) -> Iterable[tuple[Variable, Any]]:
    for variable, value in variables:
        if issubclass(type(value), np.integer):
            yield variable, int(value)
        elif type(value) is int or (
            isinstance(value, torch.Tensor)
            and _is_named_like_one(variable)
            and not isinstance(value, torch.nn.UninitializedBuffer)
            and value.numel() == 1
            and not value.requires_grad
        ):
            yield variable, value


def _histories(variables: _Variables) -> Iterator[tuple[Variable, list[Any]]]:
    for variable, value in variables:
        if type(value) is list and (not value or issubclass(type(value[-1]), int | float)):
            yield variable, value


def _is_named_like_one(variable: Variable) -> bool:
    return type(variable.key) is str and bool(_COUNTER_NAME.search(variable.key))


def _reading(value: Any) -> Any:
    """A value to compare before and after a step, which differs if the counter has changed."""
    return value if type(value) is int else (id(value), torch_internals.write_count(value))
