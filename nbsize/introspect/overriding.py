"""Replacing the methods of one module, so that a copy of it has the old ones."""

from typing import Any

from torch import nn


def override(module: nn.Module, **methods: Any) -> None:
    """Replace methods of one module. A copy of it has the old ones, as these lead back to it."""
    state = vars(module)
    if not isinstance(state.get("__getstate__"), _StateWithoutOverrides):
        state["__getstate__"] = _StateWithoutOverrides(module)
    for name in methods:
        state["__getstate__"].replaced.setdefault(name, state.get(name, _ABSENT))
    state.update(methods)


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
