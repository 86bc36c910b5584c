"""Points optimizers that were built for the user's model at what its altered twin trains."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbsize.records.errors import CannotTrain

REGROUPED = "In nbsize's copy of your optimizer, the adapters replace the frozen parameters."


def regroup(optimizers: list[Optimizer], twin: nn.Module, assume: Callable[[str], None]) -> None:
    """Each new parameter joins the group that has the nearest of the old ones."""
    parameters = dict(nn.Module.named_parameters(twin))
    groups = {
        id(parameter): group
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    #: By the path of a layer, the group of the first parameter within it that has one.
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
