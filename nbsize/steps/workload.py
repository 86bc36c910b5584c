"""What a step is given to work on, and what it may ask of the backend that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from nbsize.examples.example import Resize
from nbsize.hardware.device import Hardware
from nbsize.options.declared import Options
from nbsize.parallel.ranks import Ranks
from nbsize.readers.tree import Node
from nbsize.records.trace import PassName
from nbsize.twin.copying import Copier, copy_sharing_tensors


class Backend(ABC):
    """The kind of memory that a workload runs on, and whatever watches it. It serves one run."""

    #: Copies objects, with tensors of this backend's kind.
    copy: Copier
    #: Whether it can leave a stretch of the run out of its figures.
    can_skip = False
    #: Set once a step has been seen to call backward or an optimizer itself.
    steps_itself = False
    #: Set once ``loss_chunks`` has been applied to a loss.
    has_chunked_loss = False
    #: Set while the run is a rank of a job.
    ranks: Ranks | None = None

    def __init__(self, options: Options, hardware: Hardware, report: Callable[[str], None]) -> None:
        self.options = options
        self.hardware = hardware
        #: Takes the name of something of the user's that the run has changed for good.
        self.report = report

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """A context for the whole run."""

    @abstractmethod
    def place(self, nodes: list[Node]) -> None:
        """Bring a new twin to the state that it would have on the device."""

    @abstractmethod
    def copying_inputs(self, resize: Resize | None) -> AbstractContextManager[None]:
        """A context in which ``copy`` makes tensors as the model is fed them."""

    @abstractmethod
    def start_round(self, inputs: Any) -> None:
        """What came before was preparation, or an earlier round."""

    @abstractmethod
    def wants_another_round(self, workload: "Workload") -> bool:
        """Called once what the round returned has been dropped."""

    # A backend that only reads the allocator needs none of the rest.

    def note_spread(self, nodes: list[Node]) -> None:  # noqa: B027
        """The twin has been spread over the ranks, or was so already."""

    def watch(self, nodes: list[Node], name: PassName) -> None:  # noqa: B027
        """The twin is complete, and has not been run."""

    def stepping(self) -> AbstractContextManager[None]:
        """A context for whatever may run the user's code."""
        return nullcontext()

    def start_step(self) -> None:  # noqa: B027
        pass

    def start_decoding(self) -> None:  # noqa: B027
        """Generation has read its prompt."""

    def start_skipping(self) -> None:  # noqa: B027
        """What is both made and freed from here on is no part of the step."""

    def stop_skipping(self, left_out: list[torch.Tensor]) -> None:  # noqa: B027
        """``left_out`` are still alive, but are no part of it either."""

    def end_round(self, result: Any) -> None:  # noqa: B027
        """``result`` is what the last step returned."""

    def clean_up(self) -> None:  # noqa: B027
        """Nothing of nbsize's refers to the twin any more."""

    def assume(self, assumption: str, could_add: float = 0) -> None:  # noqa: B027
        """Say in the notes what was made up, and by how many bytes that could raise the peak."""

    def count_as_input(self, tensor: torch.Tensor) -> None:  # noqa: B027
        """A tensor that the step has made stands for one that a real loop would be given."""

    def calling_model(self, what: str) -> AbstractContextManager[None]:
        """A context for the user's own code, whose errors name the layer that failed."""
        return nullcontext()

    def computing_loss(self) -> AbstractContextManager[None]:
        """A context in which ops belong to the ``(loss)`` row, even those of the model's layers."""
        return nullcontext()

    def caches(self) -> list[str]:
        """The folders that it really writes to."""
        return []

    @property
    def device_type(self) -> str:
        """The kind of device that its tensors say they are on."""
        return "cpu"


@dataclass
class Run:
    """What a step works on. All of it is a copy, so a step may change any of it."""

    backend: Backend
    twin: nn.Module
    nodes: list[Node]
    state: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    #: Every optimizer that the twin or the state refers to.
    optimizers: list[torch.optim.Optimizer]

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """In new containers, since a step may take from them or add to them."""
        args, kwargs = copy_sharing_tensors((self.args, self.kwargs))
        return args, kwargs

    def autocast(self) -> AbstractContextManager[Any]:
        """What a mixed ``precision`` puts around forward and the loss."""
        dtype = self.backend.options.autocast_dtype
        return torch.autocast(self.backend.device_type, dtype) if dtype else nullcontext()


@dataclass(frozen=True)
class Workload:
    """State, and a round of steps to take with it."""

    name: PassName
    #: It calls the backend's ``start_step`` before each step, and returns what the last returned.
    round: Callable[[Run], Any]
    #: Objects that the steps need. They are copied with the model, and so refer to the twin.
    state: Any = None
    #: Called once, before the first round.
    prepare: Callable[[Run], None] | None = None
    #: Called before each round. Only what it leaves behind counts.
    lead_in: Callable[[Run], None] | None = None
    #: Whether the model is put in ``train()`` or ``eval()`` mode first.
    sets_mode: bool = True
    #: When one round is enough. It is tidy if it leaves behind only a stock optimizer's state.
    trusts_first_round: Literal["always", "if tidy", "never"] = "if tidy"
