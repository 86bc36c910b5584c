"""The interface between a step and the backend that runs it, on fake tensors or on real ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from nbsize.examples.example import Resize
from nbsize.hardware.device import Hardware
from nbsize.libraries.fused.hub_layers import HubLayers
from nbsize.options.declared import Options
from nbsize.parallel.pipeline.microbatches import Microbatches
from nbsize.parallel.pipeline.split import Stage
from nbsize.parallel.ranks import Ranks
from nbsize.readers.tree import Node
from nbsize.records.trace import PassName
from nbsize.twin.copying import Copier, copy_sharing_tensors


class Backend(ABC):
    """Provides the tensors that a workload runs on, and records their memory. It is used once."""

    #: Copies objects, with tensors of this backend's kind.
    copy: Copier
    #: Whether it supports ``start_skipping`` and ``stop_skipping``.
    can_skip = False
    #: Set once a step has been seen to call backward or an optimizer itself.
    steps_itself = False
    #: Set once ``loss_chunks`` has been applied to a loss.
    has_chunked_loss = False
    #: Set while the run acts as one rank of a distributed job.
    ranks: Ranks | None = None
    #: What stands in for the hub's kernels. Without it, their layers run torch's ops.
    hub_layers: HubLayers | None = None
    #: Gives the context in which the twin uses the kernels that the ``kernels`` option names.
    with_kernels: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __init__(self, options: Options, hardware: Hardware, report: Callable[[str], None]) -> None:
        self.options = options
        self.hardware = hardware
        #: Called with the name of each user object that the run has changed and cannot restore.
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
        """Called before each round, which is one optimizer step with its accumulation steps."""

    @abstractmethod
    def wants_another_round(self, workload: "Workload") -> bool:
        """Called after each round, once the round's result has been freed."""

    # The methods below are optional. A backend that only reads the real allocator needs none.

    def note_spread(self, nodes: list[Node]) -> None:  # noqa: B027
        """Called once the twin is distributed over the ranks."""

    def watch(self, nodes: list[Node], name: PassName) -> None:  # noqa: B027
        """Called when the twin is complete, before it first runs."""

    def note_ready(self) -> None:  # noqa: B027
        """Called after that, once the workload has prepared the twin."""

    def stepping(self) -> AbstractContextManager[None]:
        """A context for whatever may run the user's code."""
        return nullcontext()

    def start_step(self) -> None:  # noqa: B027
        """Called before each iteration of the loop."""

    def start_decoding(self) -> None:  # noqa: B027
        """Called once ``generate()`` has processed its prompt."""

    def start_skipping(self) -> None:  # noqa: B027
        """Memory that is allocated and freed again before ``stop_skipping`` does not count."""

    def stop_skipping(self, left_out: list[torch.Tensor]) -> None:  # noqa: B027
        """The tensors in ``left_out`` do not count either, although they are still alive."""

    def end_round(self, result: Any) -> None:  # noqa: B027
        """``result`` is what the last step returned."""

    def clean_up(self) -> None:  # noqa: B027
        """Called once nbsize holds no more references to the twin."""

    def assume(self, assumption: str, could_add: float = 0) -> None:  # noqa: B027
        """Adds an assumption to the notes. If it is wrong, the peak could rise by ``could_add``."""

    def count_as_input(self, tensor: torch.Tensor) -> None:  # noqa: B027
        """Counts a tensor that the step generated, such as a target, as one of the inputs."""

    def calling_model(self, what: str) -> AbstractContextManager[None]:
        """A context for the user's own code, whose errors name the layer that failed."""
        return nullcontext()

    def computing_loss(self) -> AbstractContextManager[None]:
        """A context in which ops belong to the ``(loss)`` row, even those of the model's layers."""
        return nullcontext()

    def microbatches(self) -> Microbatches:
        """What runs one chunk of a pipeline's stage on its microbatches."""
        return Microbatches()

    def caches(self) -> list[str]:
        """The folders that the run may really write to."""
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
        """The inputs in new lists and dicts, since a step may remove items or add some."""
        args, kwargs = copy_sharing_tensors((self.args, self.kwargs))
        return args, kwargs

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for the forward and the loss: autocast, if ``precision`` is a mixed one."""
        dtype = self.backend.options.autocast_dtype
        return torch.autocast(self.backend.device_type, dtype) if dtype else nullcontext()


@dataclass(frozen=True)
class Workload:
    """A training or inference loop: its state, and a function that runs one round of it."""

    name: PassName
    #: Calls the backend's ``start_step`` before each step, and returns the last step's result.
    round: Callable[[Run], Any]
    #: Objects that the steps need. They are copied with the model, and so refer to the twin.
    state: Any = None
    #: Called once, before the first round.
    prepare: Callable[[Run], None] | None = None
    #: Called before each round, as to accumulate gradients. Only the memory that it leaves counts.
    lead_in: Callable[[Run], object] | None = None
    #: Whether the model is put in ``train()`` or ``eval()`` mode first.
    sets_mode: bool = True
    #: When one round is enough. "If tidy" means if it leaves only a torch optimizer's state behind.
    trusts_first_round: Literal["always", "if tidy", "never"] = "if tidy"
    #: Whether nbsize wrote the step, and so knows that it treats all weights and blocks alike.
    is_default: bool = False
    #: Under ``pp``, the stage to run.
    stage: Stage | None = None
