"""Refuses a config whose model would take minutes or gigabytes to build, even without weights.

The numbers whose keys are known are checked first. A library may call a count anything, so the
layers are also counted while they are built.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from nbsize.introspect.patching import diverted
from nbsize.introspect.stack import first_outside
from nbsize.libraries.built import cannot_build
from nbsize.records import limits

_DEPTH = re.compile(
    r"(?!max_|min_)(\w+_)?(layers?|depths?|blocks|stages|repeats|attention_types)|\w*layers_per_\w+"
)
_EXPERTS = re.compile(r"(\w+_)?experts")
#: By a pattern for its key, the most that a number may be. The first that matches counts.
_BOUNDS = (
    (_DEPTH, limits.MAX_REPEATS),
    (_EXPERTS, limits.MAX_EXPERTS),
    (re.compile(r"depth_(coefficient|multiplier)"), limits.MAX_DEPTH_FACTOR),
    (re.compile(r"num_(labels|classes)"), limits.MAX_LABELS),
    (re.compile(r"(\w+_)?heads?"), limits.MAX_HEADS),
    (re.compile(r"\w*vocab\w*"), limits.MAX_VOCABULARY),
    (
        re.compile(
            r"d_\w+|n_\w+|num_\w+|(\w+_)?(sizes?|dims?|width|channels|features|positions"
            r"|position_embeddings)"
        ),
        limits.MAX_WIDTH,
    ),
)


def check_config(content: Mapping[str, Any], origin: str) -> None:
    """It covers the configs inside this one too."""
    pending: list[tuple[str, str, Any, int]] = [("", "", content, 0)]
    entered = set()
    while pending:
        place, key, value, nesting = pending.pop()
        if nesting > limits.MAX_NESTING:
            raise cannot_build(origin, f"it is nested more than {limits.MAX_NESTING} deep.")
        if type(value) in (int, float) and value > limits.MAX_DEPTH_FACTOR:
            most = next((most for pattern, most in _BOUNDS if pattern.fullmatch(key)), value)
            if value > most:
                raise cannot_build(origin, f"its {place} is {value:,}, and the limit is {most:,}.")
        elif isinstance(value, Mapping | list | tuple) and id(value) not in entered:
            entered.add(id(value))
            if isinstance(value, Mapping):
                _check_experts(value, origin)
                prefix = f"{place}." if place else ""
                pending += [(f"{prefix}{k}", str(k), v, nesting + 1) for k, v in value.items()]
            else:
                pending += [(place, key, item, nesting + 1) for item in value]
        elif hasattr(type(value), "model_type") and id(value) not in entered:
            pending.append((place, key, vars(value), nesting + 1))


def _check_experts(config: Mapping[Any, Any], origin: str) -> None:
    numbers = {key: item for key, item in config.items() if type(key) is str and type(item) is int}
    blocks, experts = (
        max((item for key, item in numbers.items() if pattern.fullmatch(key)), default=0)
        for pattern in (_DEPTH, _EXPERTS)
    )
    if blocks <= limits.MAX_REPEATS and blocks * experts > limits.MAX_EXPERTS:
        cause = f"{blocks:,} blocks of {experts:,} experts are over the limit"
        raise cannot_build(origin, f"{cause} of {limits.MAX_EXPERTS:,} experts.")


@contextmanager
def counting_layers() -> Iterator[None]:
    """Stops this thread's constructors as soon as they have made too many layers or weights."""
    by_maker: Counter[FrameType] = Counter()
    total = parameters = 0

    def count(initialise: Callable[..., None], module: nn.Module, *args: Any, **kw: Any) -> None:
        nonlocal total
        maker = _maker_of(module, first_outside(sys._getframe()))
        by_maker[maker] += 1
        total += 1
        if by_maker[maker] > limits.MAX_REPEATS:
            raise limits.LimitError(
                f"It repeats {type(module).__name__} more than {limits.MAX_REPEATS:,} times."
            )
        if total > limits.MAX_LAYERS:
            raise limits.LimitError(f"It has more than {limits.MAX_LAYERS:,} layers.")
        initialise(module, *args, **kw)

    def weigh(register: Callable[..., None], module: nn.Module, name: str, param: Any) -> None:
        nonlocal parameters
        if isinstance(param, nn.Parameter) and not is_lazy(param):
            parameters += param.numel()
        if parameters > limits.MAX_PARAMETERS:
            raise limits.LimitError(f"It has more than {limits.MAX_PARAMETERS:,} parameters.")
        register(module, name, param)

    try:
        with (
            diverted(nn.Module, "__init__", count),
            diverted(nn.Module, "register_parameter", weigh),
        ):
            yield
    finally:
        by_maker.clear()


def _maker_of(module: nn.Module, frame: FrameType) -> FrameType:
    """The call that asked for a module, outside the constructors of its class and its bases."""
    while frame.f_back is not None and frame.f_locals.get("self") is module:
        frame = frame.f_back
    return frame
