"""Tensor parallelism on a twin, by ``tp_plan`` or by the model's own plan."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from typing import Any

from torch import nn

from nbsize.libraries import peft
from nbsize.libraries.transformers import tensor_parallel
from nbsize.records.errors import LayoutError, one_line
from nbsize.records.schema import abridged

_DIRECTIONS = {"ColwiseParallel": "colwise", "RowwiseParallel": "rowwise"}


def split(models: Mapping[str, nn.Module], mesh: Any, plan: Any) -> list[str]:
    """The first model is the user's, and the rest its step's. Returns sentences for the notes."""
    parts = _by_own_plan(models, mesh) if plan is None else _by_given_plan(models, mesh, plan)
    parameters = {item for model in models.values() for item in nn.Module.parameters(model)}
    whole = sum(item.numel() for item in parameters)
    share = sum(item.numel() for item in parameters if _is_split(item)) / (whole or 1)
    source = "the model's own plan" if plan is None else "tp_plan"
    notes = [
        f"With {source}, about {share:.0%} of the parameters are split over {mesh.size()} ranks. "
        "Those ranks all work on the same batch."
    ]
    others = [name for name, model in models.items() if parts.isdisjoint(nn.Module.modules(model))]
    if others:
        notes.append(f"That plan is not for {abridged(others)}, which is not split.")
    return notes


def _by_own_plan(models: Mapping[str, nn.Module], mesh: Any) -> set[nn.Module]:
    parts = [part for model in models.values() for part in tensor_parallel.planned_parts(model)]
    if not parts:
        raise LayoutError(
            "The model has no plan for tensor parallelism. Pass tp_plan=, a function of the model "
            "and a mesh such as lambda model, mesh: parallelize_module(model, mesh, {...})."
        )
    for part in parts:
        tensor_parallel.split(part, mesh)
    return set(parts)


def _by_given_plan(models: Mapping[str, nn.Module], mesh: Any, plan: Any) -> set[nn.Module]:
    from torch.distributed.tensor.parallel import parallelize_module

    first, *others = models.values()
    # Other models of the same build are split too, such as a reference model or an EMA copy.
    alike = [part for item in others for part in nn.Module.modules(item) if _is_like(part, first)]
    for part in dict.fromkeys([first, *alike]):
        if callable(plan):
            _call(plan, part, mesh)
        else:
            parallelize_module(part, mesh, _by_full_name(part, plan))
    return {first, *alike}


def _is_like(part: nn.Module, model: nn.Module) -> bool:
    def shapes(module: nn.Module) -> dict[str, Any]:
        return {name: item.shape for name, item in nn.Module.named_parameters(module)}

    return type(part) is type(model) and shapes(part) == shapes(model)


def _call(plan: Callable[..., Any], model: nn.Module, mesh: Any) -> None:
    try:
        plan(model, mesh)
    except NotImplementedError as error:
        if not any(map(peft.is_adapted, nn.Module.modules(model))):
            raise
        raise LayoutError(
            f"tp_plan failed on a model that has adapters: {one_line(error)} Pass the plan as a "
            "dict, or name base_layer and the adapters in it."
        ) from error


def _by_full_name(model: nn.Module, plan: Mapping[str, Any]) -> dict[str, Any]:
    """The plan by full layer names. A layer with adapters is replaced by its parts."""
    layers = list(nn.Module.named_modules(model, remove_duplicate=False))
    styles: dict[str, Any] = {}
    for pattern, style in plan.items():
        found = [item for item in layers if _matches(item[0], pattern)]
        if not found:
            raise LayoutError(f"tp_plan has {pattern!r}, which matches no layer of the model.")
        direction = _DIRECTIONS.get(type(style).__name__)
        for path, module in found:
            if direction and peft.is_adapted(module):
                styles |= dict.fromkeys(peft.parts_to_split(path, module, direction), style)
            else:
                styles[path] = style
    return styles


def _matches(path: str, pattern: str) -> bool:
    """As in ``parallelize_module``, where a star stays within one name."""
    if not path:
        return not pattern
    names, patterns = path.split("."), pattern.split(".")
    return len(names) == len(patterns) and all(map(fnmatch, names, patterns))


def _is_split(parameter: Any) -> bool:
    return any(not item.is_replicate() for item in getattr(parameter, "placements", ()))
