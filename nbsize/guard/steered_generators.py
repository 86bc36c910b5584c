"""Python's and NumPy's generators, with draws that ``guard/draws.py`` can steer.

Each method first draws as it would, which checks its arguments. Its rule may then replace the
result. A rule takes that result, followed by the method's own arguments.
"""

import copy
import functools
import numbers
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbsize.guard import draws

_Rule = Callable[..., Any]

#: A distribution without ends is sized at the lowest and the highest of this many draws.
_SAMPLES = 1000


def _like(natural: Any, value: Any) -> Any:
    if isinstance(natural, np.ndarray):
        return np.full_like(natural, value)
    return type(natural)(value) if isinstance(natural, np.generic) else value


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, numbers.Real) for value in values)


def _unit(natural: Any, *args: Any, **kwargs: Any) -> Any:
    return (
        _like(natural, draws.steered_uniform(natural)) if _are_numbers(natural) else _fill(natural)
    )


def _fill(natural: np.ndarray, low: float = 0, high: float = 1) -> np.ndarray:
    if (quantile := draws.steered_quantile()) is not None:
        natural[...] = low + quantile * (high - low)
    return natural


def _uniform(natural: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None, **ends: Any) -> Any:
    low, high = ends.get("a", low), ends.get("b", high)
    if not _are_numbers(low, high):
        return natural
    if isinstance(natural, np.ndarray):
        return _fill(natural, low, high)
    return draws.steered_uniform(natural, low, high)


def _randrange(natural: Any, start: int, stop: int | None = None, step: int = 1) -> Any:
    start, stop, step = map(int, (0, start, step) if stop is None else (start, stop, step))
    count = -((start - stop) // step)
    # A few integers may be the indices of a list, in any order.
    index = draws.steered_index(count, is_ordered=count > draws.MOST_OUTCOMES)
    return natural if index is None else _like(natural, start + index * step)


def _integers(
    natural: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = None, endpoint: int = 0
) -> Any:
    low, high = (0, low) if high is None else (low, high)
    return _randrange(natural, low, int(high) + endpoint) if _are_numbers(low, high) else natural


def _binomial(natural: Any, n: Any, p: Any, size: Any = None) -> Any:
    return _randrange(natural, n + 1) if _are_numbers(n, p) and 0 < p < 1 else natural


def _picks(items: Any, weights: Any, count: int, *, are_distinct: bool) -> list[int] | None:
    """The positions of the items to pick, or None to leave that to chance."""
    if len(items) > draws.LONGEST_ARRAY:
        ends = None if weights is not None or are_distinct else _ends_of(items)
        index = draws.steered_index(2) if ends else None
        return None if ends is None or index is None else [ends[index]] * count
    possible = [index for index in range(len(items)) if weights is None or weights[index] > 0]
    # Small numbers may be indices, and larger ones are sizes.
    are_sizes = _are_numbers(*items) and max(items) >= min(len(items), draws.MOST_OUTCOMES)
    if are_sizes:
        possible.sort(key=items.__getitem__)
    first = draws.steered_index(len(possible), is_ordered=are_sizes)
    if first is None:
        return None
    return [possible[first - offset * are_distinct] for offset in range(count)]


def _ends_of(items: Any) -> tuple[int, int] | None:
    if isinstance(items, range):
        return 0, len(items) - 1
    is_numeric = _are_numbers(items[0], items[-1]) and np.asarray(items).dtype.kind in "iuf"
    return (int(np.argmin(items)), int(np.argmax(items))) if is_numeric else None


def _choice(natural: Any, seq: Sequence[Any]) -> Any:
    picks = _picks(seq, None, 1, are_distinct=False)
    return natural if picks is None else seq[picks[0]]


def _choices(
    natural: Any, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1
) -> Any:
    weights = weights if cum_weights is None else np.diff([0, *cum_weights])
    # An iterator of weights has been used up.
    if weights is not None and not hasattr(weights, "__getitem__"):
        return natural
    picks = _picks(population, weights, k, are_distinct=False)
    return natural if picks is None else [population[index] for index in picks]


def _sample(natural: Any, population: Any, k: int, *, counts: Any = None) -> Any:
    picks = None if counts else _picks(population, None, k, are_distinct=True)
    return natural if picks is None else [population[index] for index in picks]


def _array_choice(
    natural: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None, **rest: Any
) -> Any:
    items: Any = range(a) if isinstance(a, numbers.Integral) else np.asarray(a)
    if getattr(items, "ndim", 1) != 1:
        return natural
    picks = _picks(items, p, 1 if size is None else natural.size, are_distinct=not replace)
    if picks is None:
        return natural
    if size is None:
        return items[picks[0]]
    natural.flat[:] = [items[index] for index in picks]
    return natural


def _shuffle(draw: Callable[..., None], x: Any, **rest: Any) -> None:
    """Shuffling works in place, so unlike the other rules this one makes the draw itself."""
    before = list(x[: draws.MOST_OUTCOMES]) if isinstance(x, list | np.ndarray) else []
    draw(x, **rest)
    _permutation(x, before)


def _permutation(natural: Any, x: Any, **rest: Any) -> Any:
    """The items in order, rotated so that each in turn comes first."""
    is_flat = isinstance(natural, list) or getattr(natural, "ndim", 0) == 1
    if not is_flat or len(natural) > draws.MOST_OUTCOMES:
        return natural
    items = list(range(int(x)) if isinstance(x, numbers.Integral) else x)
    if (first := draws.steered_index(len(items))) is not None:
        natural[:] = items[first:] + items[:first]
    return natural


def _is_steerable(natural: Any) -> bool:
    if isinstance(natural, np.ndarray):
        return natural.ndim <= 1 and natural.size <= draws.LONGEST_ARRAY
    return not isinstance(natural, list) or len(natural) <= draws.LONGEST_ARRAY


def _steered(draw: Callable[..., Any], rule: _Rule | None) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # One method may be built on another, which must then draw as it would.
        caller = sys._getframe(1).f_globals
        is_inner = caller is globals() or caller is vars(random)
        if rule is _shuffle:
            return _shuffle(functools.partial(draw, self), *args, **kwargs)
        natural = draw(self, *args, **kwargs)
        if is_inner or not draws.is_steering() or not _is_steerable(natural):
            return natural
        if rule is not None:
            return rule(natural, *args, **kwargs)
        if not _are_numbers(natural) or (quantile := draws.steered_quantile()) is None:
            return natural
        samples = [draw(self, *args, **kwargs) for _ in range(_SAMPLES)]
        return sorted(samples)[int(quantile * _SAMPLES)]

    method.__name__ = draw.__name__
    return method


def _subclass(base: type, rules: dict[str, _Rule], others: str) -> Any:
    every = rules | dict.fromkeys(others.split())
    methods = {name: _steered(getattr(base, name), rule) for name, rule in every.items()}
    return type(base.__name__, (base,), {"__module__": __name__, **methods})


_ARRAY_RULES: dict[str, _Rule] = {
    "random": _unit,
    "uniform": _uniform,
    "choice": _array_choice,
    "binomial": _binomial,
    "shuffle": _shuffle,
    "permutation": _permutation,
}
_ARRAY_OTHERS = (
    "beta exponential gamma geometric lognormal normal poisson standard_normal triangular"
)

SteeredRandom = _subclass(
    random.Random,
    {
        "random": _unit,
        "uniform": _uniform,
        "getrandbits": lambda natural, k: _randrange(natural, 2**k),
        "randrange": _randrange,
        "randint": lambda natural, a, b: _randrange(natural, a, b + 1),
        "choice": _choice,
        "choices": _choices,
        "sample": _sample,
        "shuffle": _shuffle,
    },
    "betavariate expovariate gammavariate gauss lognormvariate normalvariate triangular",
)
SteeredRandomState = _subclass(
    np.random.RandomState,
    _ARRAY_RULES | {"rand": _unit, "random_sample": _unit, "randint": _integers},
    f"{_ARRAY_OTHERS} randn",
)
SteeredGenerator = _subclass(
    np.random.Generator, _ARRAY_RULES | {"integers": _integers}, _ARRAY_OTHERS
)


def steered_copy(generator: Any) -> Any:
    """A steerable copy of a generator in its current state.

    A user's own subclass is only copied.
    """
    kind = type(generator)
    if kind is random.SystemRandom:
        return SteeredRandom(0)
    if kind in (random.Random, SteeredRandom):
        twin = SteeredRandom()
        twin.setstate(generator.getstate())
    elif kind in (SteeredRandomState.__base__, SteeredRandomState):
        state = generator.get_state(legacy=False)
        twin = SteeredRandomState(getattr(np.random, state["bit_generator"])())
        twin.set_state(state)
    elif kind in (np.random.Generator, SteeredGenerator):
        twin = SteeredGenerator(copy.deepcopy(generator.bit_generator))
    else:
        twin = generator if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)
    return twin
