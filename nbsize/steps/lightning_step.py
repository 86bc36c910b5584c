"""The training step of a LightningModule, with its hooks in the order of Lightning's Trainer."""

from dataclasses import dataclass, field
from typing import Any

import torch

from nbsize.libraries.lightning.stand_in_trainer import TrainerLoop, as_batch
from nbsize.options.declared import Options
from nbsize.records.errors import CannotTrain, one_line
from nbsize.steps.default_steps import Updater, apply_recomputation, bytes_to_train, or_cannot_train
from nbsize.steps.loss import own_loss
from nbsize.steps.own_step import Repeater
from nbsize.steps.workload import Run, Workload


@dataclass
class _Fitting:
    updater: Updater
    repeater: Repeater
    loop: TrainerLoop = field(init=False)


def lightning_training(options: Options) -> Workload:
    state = _Fitting(Updater(options.optimizer), Repeater())
    lead_in = _accumulate if options.accumulation_steps > 1 else None
    return Workload("train", _train, state, _prepare, lead_in, trusts_first_round="never")


def _prepare(run: Run) -> None:
    apply_recomputation(run)
    state, options = run.state, run.backend.options
    state.loop = loop = TrainerLoop(run.twin)
    if not loop.is_automatic:
        run.backend.steps_itself = True
        options.refuse(("optimizer", "accumulation_steps"), "optimizes manually")
        with run.backend.calling_model("configure_optimizers"):
            state.updater.optimizers = loop.configure_optimizers()
    elif "optimizer" not in options.given:
        why, could_add = "gives no optimizer", 0
        try:
            state.updater.optimizers = loop.configure_optimizers()
        except Exception as error:
            why = f"failed ({one_line(error)})"
            # Optimizers such as AMSGrad and Adan keep one or two more moments than AdamW.
            could_add = 2 * bytes_to_train(run.twin.parameters())
        if not state.updater.optimizers:
            run.backend.assume(f"configure_optimizers {why}, so nbsize assumed AdamW.", could_add)
    loop.start(state.updater.optimizers)


def _accumulate(run: Run) -> None:
    run.state.loop.end_batch(_step_and_backward(run, zeroes_gradients=True))


def _train(run: Run) -> None:
    state = run.state

    def manual_step() -> bool:
        state.loop.end_batch(_training_step(run))
        return True

    if state.loop.is_automatic:
        is_first_batch = run.backend.options.accumulation_steps == 1
        result = _step_and_backward(run, zeroes_gradients=is_first_batch)
        state.updater.step(run, state.loop.before_step)
        with or_cannot_train("on_train_batch_end"):
            state.loop.end_batch(result)
    else:
        with run.backend.calling_model("training_step"):
            state.repeater.repeat(manual_step, state.updater.optimizers, run)


def _step_and_backward(run: Run, *, zeroes_gradients: bool) -> Any:
    loop = run.state.loop
    result = _training_step(run)
    loss = result if isinstance(result, torch.Tensor) else own_loss(result)
    if loss is None or not loss.requires_grad:
        raise CannotTrain("training_step returns no loss that needs grad.")
    with or_cannot_train("backward"):
        # Lightning zeroes them this late, so the last step's gradients are alive during forward.
        if zeroes_gradients:
            for optimizer in run.state.updater.optimizers:
                loop.zero_grad(optimizer)
        loop.backward(loss)
    return result


def _training_step(run: Run) -> Any:
    run.backend.start_step()
    with run.autocast(), run.backend.calling_model("training_step"):
        return run.state.loop.training_step(as_batch(*run.inputs()))
