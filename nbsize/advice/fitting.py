"""What the searches for the largest batch and the longest input have in common."""

import dataclasses
from collections.abc import Callable

from nbsize.analysis.requirement import Demand
from nbsize.analysis.verdict import PASS_LABELS, Verdict, judge, ordinary_host_bytes, within_card
from nbsize.hardware.card_names import parse_amount
from nbsize.options.declared import Options
from nbsize.records.units import parse_bytes
from nbsize.run.session import Session


class Budget:
    def __init__(
        self, memory: int | str | None, cuda_context: int | str | None, options: Options
    ) -> None:
        if memory is not None:
            self._asked = parse_amount(memory)
        elif options.device is not None and options.device.memory_bytes is not None:
            self._asked = options.device.memory_bytes
        else:
            raise TypeError('Pass a budget, such as memory="24GiB", or a GPU, as in device="T4".')
        self.nbytes = within_card(self._asked, options.device)
        self._context = None if cuda_context is None else parse_bytes(cuda_context, "cuda_context")

    def verdict(self, demand: Demand, *, is_rough: bool = False) -> Verdict:
        """A rough one is as right about whether it fits, but its figures may be far off."""
        need = self._with_context(demand).need(self.nbytes if is_rough else None)
        return judge(need, self._asked)

    def load(self, demand: Demand) -> int:
        """For a search: it grows with the demand, and is over ``nbytes`` if that does not fit.

        Doubts without a bound are left out, since no size would settle them.
        """
        bounded = dataclasses.replace(demand.without_unbounded_doubts(), host_bytes=0)
        spare = self.verdict(bounded, is_rough=True).spare_bytes
        assert spare is not None
        on_host = -(-self.nbytes * demand.host_bytes // ordinary_host_bytes(demand.hardware))
        return max(self.nbytes - spare, on_host)

    def available(self, demand: Demand) -> int:
        """The most that the allocator could take, and leave room for the error on that."""
        hardware = self._with_context(demand).hardware
        room = (self.nbytes - hardware.context_bytes) / (1 + demand.error.share)
        return int(room) - hardware.nccl_bytes

    def _with_context(self, demand: Demand) -> Demand:
        if self._context is None or not demand.hardware.is_gpu:
            return demand
        hardware = dataclasses.replace(demand.hardware, context_bytes=self._context)
        return dataclasses.replace(demand, hardware=hardware)


class Trials:
    """One model traced at various sizes, each once. ``options_at`` gives the options for a size."""

    def __init__(
        self,
        session: Session,
        options_at: Callable[[int], Options],
        on_trace: Callable[[int], None],
    ) -> None:
        self.traced: dict[int, Demand] = {}
        #: The keyword arguments that the model was given at each size.
        self.keywords: dict[int, set[str]] = {}
        self._session, self._options_at, self._on_trace = session, options_at, on_trace

    def demand(self, size: int) -> Demand:
        """Raises ``TraceError`` unless all its figures are known."""
        if size not in self.traced:
            sizing = self._session.size(self._options_at(size))
            name = sizing.required_pass()
            self.traced[size] = sizing.demand()
            self.keywords[size] = set(sizing.passes.traced[name].example.kwargs)
            self._on_trace(len(self.traced))
        return self.traced[size]

    def settle(self, found: int, budget: Budget, noun: str) -> tuple[int, list[str]]:
        """The answer to give for the size that a search has found, and what to warn of.

        Only a size whose own trace fits is an answer. ``noun`` is such as ``batch``.
        """
        size = found or min(self.traced)
        demand = self.demand(size)
        verdict = budget.verdict(demand, is_rough=True)
        remarks = [*filter(None, [verdict.card_limit]), *verdict.premises]
        if found and verdict.fits:
            return found, remarks
        verdict = budget.verdict(demand)
        if verdict.outcome == "does not fit":
            return 0, remarks
        smaller = sorted((item for item in self.traced if item < size), reverse=True)
        fitting = (i for i in smaller if budget.verdict(self.traced[i], is_rough=True).fits)
        answer = next(fitting, 0)
        why = verdict.reason(f"{PASS_LABELS[demand.name]} at a {noun} of {size:,}")
        return answer, [f"The answer is {answer:,}, since no larger {noun} is sure to fit.", why]
