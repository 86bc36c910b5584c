"""Builds and steps the optimizer of a traced step, with the state that it has in a long run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer

from nbsize.introspect.tensors import tensors_in
from nbsize.libraries.optimizer_catalog import ForModel
from nbsize.records.errors import CannotTrain, one_line
from nbsize.records.trace import Assume

#: Optimizers that accept only some parameters: a test for those, and their name in a note.
_SELECTIVE: dict[Any, tuple[Callable[[torch.Tensor], bool], str]] = {
    optim.SparseAdam: (lambda p: p.grad is not None and p.grad.is_sparse, "sparse gradients"),
    optim.Muon: (lambda p: p.dim() == 2, "matrices"),
}
REGROUPED = "In nbsize's copy of your optimizer, the adapters replace the frozen parameters."


def build_optimizers(choice: Any, model: nn.Module, assume: Assume) -> list[optim.Optimizer]:
    """Call this after backward. If ``choice`` is an optimizer, it must be a copy of the user's."""
    everything = list(nn.Module.parameters(model))
    parameters = [parameter for parameter in everything if parameter.requires_grad]
    if not parameters:
        raise CannotTrain("No parameter requires grad.")
    if isinstance(choice, optim.Optimizer):
        optimizers = [_reset(choice)]
    elif isinstance(choice, type) and choice in _SELECTIVE:
        takes, what = _SELECTIVE[choice]
        taken = [parameter for parameter in parameters if takes(parameter)]
        rest = [parameter for parameter in parameters if not takes(parameter)]
        if not taken:
            raise CannotTrain(f"{choice.__name__} takes only {what}, and the model has none.")
        optimizers = [choice(taken)]
        if rest:
            assume(f"{choice.__name__} takes only {what}; AdamW steps the other parameters.", 0)
            optimizers.append(optim.AdamW(rest))
    elif isinstance(choice, ForModel):
        optimizers = [choice.build(model, parameters, assume)]
    else:
        optimizers = [_construct(choice, parameters)]
    ours = set(map(id, everything))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            # Any other tensor may be the user's own, which must not be stepped.
            group["params"][:] = [item for item in group["params"] if id(item) in ours]
        if not any(group["params"] for group in optimizer.param_groups):
            raise ValueError("The optimizer holds none of this model's parameters.")
        # A schedule-free optimizer has train and eval modes, and steps only in train mode.
        if callable(train := getattr(optimizer, "train", None)):
            train()
    return optimizers


def use_kernel(optimizer: optim.Optimizer, kernel: str, assume: Callable[[str], None]) -> None:
    """The ``optimizer_kernel`` option."""
    name, setting = type(optimizer).__name__, "fused" if kernel == "fused" else "foreach"
    for group in optimizer.param_groups:
        if setting not in group:
            assume(f"optimizer_kernel had no effect: {name} has no {setting} setting.")
            continue
        group["foreach"] = kernel == "foreach"
        if "fused" in group:
            group["fused"] = kernel == "fused"


def take_step(optimizer: optim.Optimizer) -> None:
    if not isinstance(optimizer, optim.LBFGS):
        optimizer.step()
        return
    if not optimizer.state:
        _fill_history(optimizer)
    # Each further iteration would repeat the forward and backward that have just run.
    optimizer.param_groups[0].update(max_iter=1, line_search_fn=None, tolerance_grad=-1.0)
    optimizer.step(lambda: torch.tensor(1.0))


def _construct(factory: Callable[..., Any], parameters: list[nn.Parameter]) -> optim.Optimizer:
    try:
        optimizer = factory(parameters)
    except Exception as error:
        raise ValueError(
            f"optimizer could not be built from the parameters: {one_line(error)} "
            "(If it needs arguments, pass optimizer=lambda params: Optimizer(params, ...).)"
        ) from error
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"optimizer must return an Optimizer, got {type(optimizer).__name__}.")
    return optimizer


def _reset(optimizer: optim.Optimizer) -> optim.Optimizer:
    # A scheduler replaces `step` with a wrapper that leads back to the user's optimizer.
    vars(optimizer).pop("step", None)
    # A state without tensors is kept, since it may hold settings, such as APOLLO's seeds.
    if tensors_in(list(optimizer.state.values())):
        optimizer.state.clear()
    if isinstance(optimizer, optim.Adagrad):
        # Only Adagrad creates its state in its constructor, and not at its first step.
        optim.Adagrad.__init__(optimizer, optimizer.param_groups, **optimizer.defaults)
    return optimizer


def _fill_history(optimizer: optim.LBFGS) -> None:
    """The state of LBFGS grows for ``history_size`` iterations. This gives it its final size."""
    group = optimizer.param_groups[0]
    first = group["params"][0]
    count = sum(parameter.numel() for parameter in group["params"])

    def vectors() -> list[torch.Tensor]:
        return [first.new_ones(count) for _ in range(group["history_size"])]

    optimizer.state[first].update(
        n_iter=1,
        d=first.new_ones(count),
        t=1.0,
        old_dirs=vectors(),
        old_stps=vectors(),
        ro=[1.0] * group["history_size"],
        H_diag=1.0,
        prev_flat_grad=first.new_zeros(count),
        prev_loss=2.0,
    )


def regroup(optimizers: list[Optimizer], twin: nn.Module, assume: Callable[[str], None]) -> None:
    """Makes optimizers that were built before ``lora`` or ``quantize`` train the new parameters.

    Each new parameter joins the group of the old parameter that is nearest to it in the model.
    """
    parameters = dict(nn.Module.named_parameters(twin))
    groups = {
        id(parameter): group
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    #: For each layer's path, the group of the first optimized parameter inside that layer.
    nearest: dict[str, dict[str, Any]] = {}
    for name, parameter in parameters.items():
        if id(parameter) in groups:
            for path in _enclosing(name):
                nearest.setdefault(path, groups[id(parameter)])
    if not nearest:
        return
    for name, parameter in parameters.items():
        if parameter.requires_grad and id(parameter) not in groups:
            group = next(nearest[path] for path in _enclosing(name) if path in nearest)
            group["params"].append(parameter)
            if "param_names" in group:
                group["param_names"].append(name)
            assume(REGROUPED)
    frozen = {id(parameter) for parameter in parameters.values() if not parameter.requires_grad}
    for optimizer in optimizers:
        _drop(optimizer, frozen)
    if not any(group["params"] for optimizer in optimizers for group in optimizer.param_groups):
        raise CannotTrain("Every parameter of the optimizer is frozen.")


def _drop(optimizer: Optimizer, frozen: set[int]) -> None:
    for parameter in [parameter for parameter in optimizer.state if id(parameter) in frozen]:
        del optimizer.state[parameter]
    for group in optimizer.param_groups:
        kept = [index for index, item in enumerate(group["params"]) if id(item) not in frozen]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in kept]


def _enclosing(name: str) -> list[str]:
    """The paths of the layers around a parameter, innermost first. The last is the model's."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]
