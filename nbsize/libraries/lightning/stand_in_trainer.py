"""What a twin has in place of a trainer, and the parts of a step that a real one would drive."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nbsize.guard.messages import Nothing
from nbsize.introspect.patching import do_nothing
from nbsize.libraries.lightning.declarations import is_module, overrides

_STEPS_IN_A_RUN, _EPOCHS = 10_000, 10


class _Trainer:
    """A trainer in the first step of a run on one device. The run's length is for schedulers."""

    def __init__(self, real: Any) -> None:
        vars(self).update(
            real=real,
            accumulate_grad_batches=1,
            estimated_stepping_batches=_STEPS_IN_A_RUN,
            global_rank=0,
            global_step=0,
            gradient_clip_val=None,
            is_global_zero=True,
            is_last_batch=False,
            local_rank=0,
            logger=Nothing(),
            loggers=[],
            lr_scheduler_configs=[],
            max_epochs=_EPOCHS,
            max_steps=_STEPS_IN_A_RUN,
            num_devices=1,
            num_nodes=1,
            num_training_batches=_STEPS_IN_A_RUN // _EPOCHS,
            optimizers=[],
            save_checkpoint=do_nothing,
            sanity_checking=False,
            training=True,
            world_size=1,
        )

    @property
    def current_epoch(self) -> Any:
        """It follows the count of steps, so that nbsize skips to the epochs that the code tests."""
        return self.global_step

    def __getattr__(self, name: str) -> Any:
        """Other attributes, such as the data module, come from the real trainer if there is one."""
        if vars(self).get("real") is None:
            raise AttributeError(f"nbsize's placeholder for Lightning's trainer has no {name}.")
        return getattr(self.real, name)


def disconnect(module: nn.Module) -> None:
    if is_module(module):
        vars(module).update(
            _trainer=_Trainer(vars(module).get("_trainer")),
            log=do_nothing,
            log_dict=do_nothing,
            print=do_nothing,
            all_gather=lambda data, *args, **kwargs: data,
        )


def as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        return kwargs if not args else (*args, *kwargs.values())
    return args[0] if len(args) == 1 else args


class TrainerLoop:
    """Drives a twin that has been disconnected."""

    def __init__(self, module: Any) -> None:
        self.is_automatic: bool = module.automatic_optimization
        self._module = module
        self._batch: Any = None
        self._batch_number = 0

    def configure_optimizers(self) -> list[Optimizer]:
        module = self._module
        if not overrides(module, "configure_optimizers"):
            return []
        found = _flattened(module.configure_optimizers())
        optimizers = [item for item in found if isinstance(item, Optimizer)]
        schedulers = [item for item in found if item not in optimizers and hasattr(item, "step")]
        module.trainer.lr_scheduler_configs = [SimpleNamespace(scheduler=s) for s in schedulers]
        return optimizers

    def start(self, optimizers: list[Optimizer]) -> None:
        module = self._module
        module.trainer.optimizers = optimizers
        vars(module).update(
            optimizers=lambda *_, **__: optimizers[0] if len(optimizers) == 1 else optimizers,
            manual_backward=functools.partial(_backward, module),
            clip_gradients=_clip_gradients,
        )

    def training_step(self, batch: Any) -> Any:
        module = self._module
        self._batch = batch = module.on_after_batch_transfer(batch, 0)
        module.on_train_batch_start(batch, self._batch_number)
        if len(inspect.signature(module.training_step).parameters) == 1:
            return module.training_step(batch)
        return module.training_step(batch, self._batch_number)

    def zero_grad(self, optimizer: Optimizer) -> None:
        self._module.on_before_zero_grad(optimizer)
        self._module.optimizer_zero_grad(0, self._batch_number, optimizer)

    def backward(self, loss: torch.Tensor) -> None:
        _backward(self._module, loss)

    def before_step(self, optimizer: Optimizer) -> None:
        self._module.on_before_optimizer_step(optimizer)

    def end_batch(self, result: Any) -> None:
        outputs = {"loss": result} if isinstance(result, torch.Tensor) else result
        if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), torch.Tensor):
            outputs = {**outputs, "loss": outputs["loss"].detach()}
        self._module.on_train_batch_end(outputs, self._batch, self._batch_number)
        self._batch = None
        self._batch_number += 1
        self._module.trainer.global_step += 1


def _backward(module: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    module.on_before_backward(loss)
    module.backward(loss, *args, **kwargs)
    module.on_after_backward()


def _clip_gradients(
    optimizer: Optimizer,
    gradient_clip_val: float | None = None,
    gradient_clip_algorithm: str | None = None,
) -> None:
    by_value = gradient_clip_algorithm == "value"
    clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
    if gradient_clip_val:
        clip(
            [item for group in optimizer.param_groups for item in group["params"]],
            gradient_clip_val,
        )


def _flattened(configured: Any) -> list[Any]:
    """Lightning takes optimizers and schedulers alone, in lists or in dicts."""
    if isinstance(configured, Mapping):
        configured = list(configured.values())
    if isinstance(configured, Sequence) and not isinstance(configured, str):
        return [leaf for item in configured for leaf in _flattened(item)]
    return [configured]
