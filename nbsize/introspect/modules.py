"""What a module's forward takes, replacing its methods, and wrapping another framework's layer."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

Parameters = Mapping[str, inspect.Parameter]


def parameters_of(model: nn.Module) -> Parameters:
    """The parameters of the model's ``forward`` method, without ``self``."""
    return dict(list(inspect.signature(type(model).forward).parameters.items())[1:])


def is_required(name: str, accepted: Parameters) -> bool:
    return name in accepted and accepted[name].default is inspect.Parameter.empty


def override(module: nn.Module, **methods: Any) -> None:
    """Replace methods of one module. A copy gets the old methods: these would call the original."""
    state = vars(module)
    if not isinstance(state.get("__getstate__"), _StateWithoutOverrides):
        state["__getstate__"] = _StateWithoutOverrides(module)
    for name in methods:
        state["__getstate__"].replaced.setdefault(name, state.get(name, _ABSENT))
    state.update(methods)


def overridden(module: nn.Module) -> Iterable[str]:
    """The names of the attributes that ``override`` has set. It must have set some."""
    replaced: dict[str, Any] = vars(module)["__getstate__"].replaced
    return replaced.keys()


_ABSENT = object()


class _StateWithoutOverrides:
    __slots__ = ("_module", "replaced")

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.replaced: dict[str, Any] = {"__getstate__": _ABSENT}

    def __call__(self) -> Any:
        state = type(self._module).__getstate__(self._module)
        if not isinstance(state, dict):
            return state
        return {key: item for key, item in (state | self.replaced).items() if item is not _ABSENT}


class ForeignLayer(nn.Module):
    """A module that stands for ``layer``, which is not one. Its children form a sequence."""

    layer: Any

    def __init__(self, layer: Any) -> None:
        super().__init__()
        # Past `__setattr__`, which would make a child of it.
        vars(self)["layer"] = layer
