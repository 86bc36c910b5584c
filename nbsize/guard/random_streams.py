"""Random streams that belong to the run's thread.

Its calls of ``random.random``, ``np.random.seed``, ``torch.manual_seed`` and their kin go to
generators of its own. Those are seeded, which makes an answer repeatable. The global generators are
never touched, so other threads go on drawing from them undisturbed.
"""

import functools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbsize.guard.diversions import Diversions, Target
from nbsize.guard.steered_generators import (
    SteeredGenerator,
    SteeredRandom,
    SteeredRandomState,
    steered_copy,
)
from nbsize.introspect.own_generator import drawing_from
from nbsize.introspect.patching import do_nothing

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

_PYTHONS: Any = vars(random)["random"].__self__
_NUMPYS: Any = vars(np.random)["rand"].__self__
_TORCHS = torch.default_generator
#: Looked up now, since the name stands for another class during a trace.
_TORCH_GENERATOR = torch.Generator
_TORCH_METHODS = {
    "get_rng_state": "get_state",
    "initial_seed": "initial_seed",
    "seed": "seed",
    "set_rng_state": "set_state",
}


class _Streams(threading.local):
    #: By the identity of a global generator, the one that stands for it in this thread.
    own: dict[int, Any] | None = None


_streams = _Streams()


@contextmanager
def own_random_streams() -> Iterator[None]:
    generator = _TORCH_GENERATOR().manual_seed(0)
    own = {id(_PYTHONS): SteeredRandom(0), id(_NUMPYS): SteeredRandomState(0)}
    before, _streams.own = _streams.own, own | {id(_TORCHS): generator}
    try:
        with _DIVERSIONS.in_force(), _own_default_generator(), drawing_from(generator):
            yield
    finally:
        _streams.own = before


def copy_generator(generator: Any) -> Any:
    """A twin's copy of a generator. For a global generator, that is this thread's own stream."""
    if _streams.own and id(generator) in _streams.own:
        return _streams.own[id(generator)]
    is_torchs = isinstance(generator, _TORCH_GENERATOR)
    return generator.clone_state() if is_torchs else steered_copy(generator)


@contextmanager
def _own_default_generator() -> Iterator[None]:
    """``torch.default_generator`` is no function, so torch's ``__getattr__`` has to serve it."""
    names = vars(torch)
    if "default_generator" not in names:
        yield
        return
    original = names["__getattr__"]

    def look_up(name: str) -> Any:
        if name != "default_generator":
            return original(name)
        return _streams.own[id(_TORCHS)] if _streams.own else _TORCHS

    try:
        names["__getattr__"] = look_up
        del names["default_generator"]
        yield
    finally:
        names["default_generator"] = _TORCHS
        names["__getattr__"] = original


def _call_own(shared: Any, method: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(copy_generator(shared), method)(*args, **kwargs)


def _manual_seed(original: Any, seed: Any) -> Any:
    """The original would reseed every GPU too."""
    return copy_generator(_TORCHS).manual_seed(int(seed))


def _default_rng(original: Callable[..., Any], seed: Any = None) -> Any:
    if isinstance(seed, np.random.Generator):
        return seed
    if seed is None:
        seed = copy_generator(_NUMPYS).bytes(8)[0]
    return SteeredGenerator(original(seed).bit_generator)


def _new_random(original: Any, generator: Any, *args: Any, **kwargs: Any) -> None:
    original(generator, *args, **kwargs)
    if type(generator) is random.Random:
        generator.__class__ = SteeredRandom


def _targets() -> Iterator[Target]:
    for module, shared in ((random, _PYTHONS), (np.random, _NUMPYS)):
        for name in module.__all__:
            # `ranf` and `sample` are functions around the method that they stand for.
            is_alias = shared is _NUMPYS and name in ("ranf", "sample")
            method = "random_sample" if is_alias else name
            if hasattr(shared, method):
                yield module, name, functools.partial(_call_own, shared, method)
    yield np.random, "default_rng", _default_rng
    yield np.random, "RandomState", lambda original, *args, **kw: SteeredRandomState(*args, **kw)
    yield random.Random, "__init__", _new_random
    yield torch.random, "manual_seed", _manual_seed
    # Importing the compiler puts a wrapper in its place.
    yield torch, "manual_seed", _manual_seed
    for name, method in _TORCH_METHODS.items():
        yield torch.random, name, functools.partial(_call_own, _TORCHS, method)
    for name in ("manual_seed", "manual_seed_all", "seed", "seed_all"):
        yield torch.cuda.random, name, do_nothing


_DIVERSIONS = Diversions(_targets, lambda: _streams.own is not None)
