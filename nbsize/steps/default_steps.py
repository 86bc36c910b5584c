"""The workloads that nbsize runs when the user gives no step: inference, and a training step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.nn.parameter import is_lazy

from nbsize.examples.example import Example
from nbsize.introspect.tensors import logical_bytes, stored_parts
from nbsize.libraries import quirks
from nbsize.libraries.transformers.pretrained import find_pretrained
from nbsize.options.declared import Options
from nbsize.records.errors import CannotTrain, as_cause
from nbsize.records.limits import LimitError
from nbsize.steps import pipelined
from nbsize.steps.loss import Loss, language_models_in, next_token_loss
from nbsize.steps.optimizers import build_optimizers, take_step
from nbsize.steps.recomputation import recompute_blocks
from nbsize.steps.workload import Run, Workload

PLAIN_LOOP = (
    "nbsize sized a plain training loop. The Trainer of transformers needs less memory, because "
    "it frees the output before backward, turns the KV cache off and uses fused AdamW."
)


@dataclass
class Updater:
    """Builds optimizers from the ``optimizer`` option at the first step, and steps them."""

    choice: Any
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)

    def step(self, run: Run, before: Callable[[Any], None] | None = None) -> None:
        # Built this late because only a backward shows which gradients are sparse.
        if not self.optimizers:
            self.optimizers = build_optimizers(self.choice, run.twin, run.backend.assume)
        for optimizer in self.optimizers:
            with or_cannot_train(f"{type(optimizer).__name__}.step()"):
                if before:
                    before(optimizer)
                take_step(optimizer)

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()


@dataclass
class _Training:
    loss: Loss
    updater: Updater
    #: If the user's target goes to the forward and not to the loss, the keyword that takes it.
    target_keyword: str | None


def inference(example: Example) -> Workload:
    return Workload("inference", _infer, trusts_first_round=_trust(example), is_default=True)


def training(example: Example, options: Options, target_keyword: str | None = None) -> Workload:
    """Its step raises ``CannotTrain`` if the forward works but backward or the optimizer fails."""
    state = _Training(Loss(options.loss), Updater(options.optimizer), target_keyword)
    # One earlier batch is enough, since every batch after the first starts with gradients.
    lead_in = _forward_and_backward if options.accumulation_steps > 1 else None
    return Workload(
        "train",
        _train,
        state,
        _prepare,
        lead_in,
        trusts_first_round=_trust(example),
        is_default=True,
    )


def _prepare(run: Run) -> None:
    apply_recomputation(run)
    if keyword := run.state.target_keyword:
        run.kwargs[keyword], run.target = run.target, None
    if find_pretrained(run.twin) is not None and not run.backend.options.stage_count:
        run.backend.assume(PLAIN_LOOP)


def apply_recomputation(run: Run) -> None:
    """Applies ``checkpointing`` and ``loss_chunks`` to the model, whichever step then runs it."""
    backend = run.backend
    recompute_blocks(run.nodes, backend.options.checkpointing)

    def loss_function(logits: torch.Tensor, labels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        backend.has_chunked_loss = True
        return next_token_loss(backend.options.loss_chunks or 1, logits, labels)

    if backend.options.loss_chunks:
        for model in language_models_in(run.twin):
            model.loss_function = loss_function


def bytes_to_train(parameters: Iterable[torch.Tensor]) -> int:
    """The size of the parameters that require grad. If they are sharded, of this rank's shards."""
    trained = {id(item): item for item in parameters if item.requires_grad and not is_lazy(item)}
    return logical_bytes(*(part for item in trained.values() for _, part in stored_parts(item)))


@contextmanager
def or_cannot_train(action: str) -> Iterator[None]:
    try:
        yield
    except (CannotTrain, LimitError):
        raise
    except Exception as error:
        raise CannotTrain(f"{action} failed: {as_cause(error)}") from error


def _trust(example: Example) -> Literal["always", "if tidy"]:
    """A KV cache among the inputs grows with each call. A second round would look like a leak."""
    return "always" if quirks.has_cache(example.args, example.kwargs) else "if tidy"


def _infer(run: Run) -> Any:
    if run.backend.options.stage_count:
        with torch.no_grad():
            return pipelined.take_step(run, None)
    with torch.no_grad(), run.autocast():
        return _forward(run, is_last=True)


def _train(run: Run) -> None:
    # An ordinary loop still has these in its variables while the optimizer steps.
    output, loss = _forward_and_backward(run, is_last=True)
    if pipelined.has_weights_to_step(run):
        run.state.updater.step(run)
        run.state.updater.zero_grad()
    del output, loss


def _forward_and_backward(run: Run, *, is_last: bool = False) -> tuple[Any, torch.Tensor | None]:
    if run.backend.options.stage_count:
        return pipelined.take_step(run, run.state.loss), None
    with run.autocast():
        output = _forward(run, is_last=is_last)
        with run.backend.computing_loss():
            loss = run.state.loss(output, run.target, run.backend)
    with or_cannot_train("backward"):
        loss.backward()
    return output, loss


def _forward(run: Run, *, is_last: bool) -> Any:
    run.backend.start_step()
    # A KV cache frees its old tensors as it grows, which it cannot do if the original inputs still
    # hold them. So the last call gets the original inputs and not a copy.
    uses_them_up = is_last and quirks.has_cache(run.args, run.kwargs)
    args, kwargs = (run.args, run.kwargs) if uses_them_up else run.inputs()
    with run.backend.calling_model("The model's forward"):
        return run.twin(*args, **kwargs)
