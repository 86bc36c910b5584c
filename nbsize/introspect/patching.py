"""Changing process-wide objects so that only the current thread notices."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbsize.introspect.private_api import TRACING


class _InForce(threading.local):
    def __init__(self) -> None:
        #: Each as its owner, its name, the original and what stands in its place.
        self.diversions: list[tuple[Any, str, Any, Any]] = []


_in_force = _InForce()
_INHERITED = object()


@contextmanager
def diverted(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls of ``owner.name`` go to ``replacement(original, ...)``."""
    original, thread = getattr(owner, name), threading.get_ident()
    # What a class holds may be a descriptor, which looking it up does not give back.
    held = vars(owner).get(name, _INHERITED) if isinstance(owner, type) else original
    is_active = True

    def divert(*args: Any, **kwargs: Any) -> Any:
        # Whoever has looked this function up may keep it for good.
        if is_active and threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    is_class = isinstance(original, type)
    stand_in = _class_like(original, divert) if is_class else functools.wraps(original)(divert)
    before = _in_force.diversions
    try:
        _in_force.diversions = [*before, (owner, name, held, stand_in)]
        setattr(owner, name, stand_in)
        yield
    finally:
        is_active = False
        _put(owner, name, held)
        _in_force.diversions = before


@contextmanager
def undiverted() -> Iterator[None]:
    """Put the originals back for a while: an import may file them away by identity."""
    suspended, _in_force.diversions = _in_force.diversions, []
    try:
        for owner, name, original, _ in reversed(suspended):
            _put(owner, name, original)
        yield
    finally:
        _in_force.diversions = suspended
        for owner, name, _, stand_in in suspended:
            setattr(owner, name, stand_in)


def _put(owner: Any, name: str, held: Any) -> None:
    if held is not _INHERITED:
        setattr(owner, name, held)
    elif name in vars(owner):
        delattr(owner, name)


def _class_like(original: type, make: Callable[..., Any]) -> type:
    """A class that has the same instances, and calls ``make`` for a new one."""

    class Likeness(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Likeness(original.__name__, (), {})


@contextmanager
def around_optimizer_steps(
    before: Callable[[Optimizer], object], after: Callable[[Optimizer], object]
) -> Iterator[None]:
    """Be told of each step that any optimizer takes in this thread."""
    thread = threading.get_ident()

    def tell(listener: Callable[[Optimizer], object], optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() == thread:
            listener(optimizer)

    with (
        register_optimizer_step_pre_hook(functools.partial(tell, before)),
        register_optimizer_step_post_hook(functools.partial(tell, after)),
    ):
        yield


@TRACING.uses("torch.Tensor", "_make_subclass")
def making_subclasses(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Divert the function with which the subclasses of ``Parameter`` wrap a tensor."""
    return diverted(Tensor, "_make_subclass", replacement)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a method that is switched off, or for a listener that nobody has set."""
