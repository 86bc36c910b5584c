"""What the searches for the largest batch and the longest input have in common."""

from collections.abc import Callable

from nbsize.analysis.requirement import Demand
from nbsize.hardware.card_names import parse_amount
from nbsize.options.declared import Options
from nbsize.records.notes import CPU_BY_DEFAULT, NOTABLE_CHANGE, SMALLEST_GPU
from nbsize.records.units import format_bytes, parse_bytes
from nbsize.workload.session import Session


class Budget:
    def __init__(
        self, memory: int | str | None, cuda_context: int | str | None, options: Options
    ) -> None:
        self.is_the_cards = memory is None
        if memory is not None:
            self.nbytes = parse_amount(memory)
        elif options.device is not None and options.device.memory_bytes is not None:
            self.nbytes = options.device.memory_bytes
        else:
            raise TypeError('Pass a budget, such as memory="24GiB", or a card, as in device="T4".')
        self._context = None if cuda_context is None else parse_bytes(cuda_context, "cuda_context")

    def needed(self, demand: Demand) -> int:
        """The exact figure to hold against it."""
        outside = self.nbytes - self.available(demand)
        return demand.needed(self.available(demand) + demand.hardware.outside_bytes) + (
            outside - demand.hardware.outside_bytes
        )

    def available(self, demand: Demand) -> int:
        """What the context leaves for the allocator."""
        if self._context is not None and demand.hardware.is_gpu:
            return self.nbytes - self._context - demand.hardware.nccl_bytes
        return self.nbytes - demand.hardware.outside_bytes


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
        self._assumptions: dict[int, dict[str, float]] = {}

    def demand(self, size: int) -> Demand:
        """Raises ``TraceError`` unless all its figures are known."""
        if size not in self.traced:
            sizing = self._session.size(self._options_at(size))
            name = sizing.required_pass()
            self.traced[size] = sizing.demand()
            self.keywords[size] = set(sizing.passes.traced[name].example.kwargs)
            self._assumptions[size] = sizing.assumptions
            self._on_trace(len(self.traced))
        return self.traced[size]

    def doubts(self, answer: int, budget: Budget) -> list[str]:
        """The notes on what could move the answer by over 5%."""
        smallest = min(self.traced)
        nearest = max((size for size in self.traced if size <= answer), default=smallest)
        first, last = self.traced[smallest], self.traced[nearest]
        # The answer moves with the part of the peak that grows with the size.
        scale = last.schedule.peak_bytes() - first.schedule.peak_bytes() or budget.nbytes
        doubts = [
            text
            for text, could_add in self._assumptions[nearest].items()
            if could_add > NOTABLE_CHANGE * scale
            or (text == CPU_BY_DEFAULT and budget.nbytes >= SMALLEST_GPU)
            or (text == first.hardware.remark and budget.is_the_cards)
        ]
        card = first.hardware
        if card.memory_bytes is not None and budget.nbytes > card.memory_bytes:
            doubts.append(
                f"The budget is more than the {format_bytes(card.memory_bytes)} that the "
                f"{card.name} has. Leave memory out to use that."
            )
        return doubts
