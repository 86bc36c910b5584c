"""Gives one thread's real draws on the CPU a generator other than torch's global one.

A dispatch mode could do that, but autograd allocates differently under one. So the random ops get a
kernel under a dispatch key that only this thread enables, and that kernel passes the generator.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbsize.introspect.private_api import ISOLATION
from nbsize.introspect.spare_key import libraries_under
from nbsize.introspect.torch_internals import (
    Op,
    argument_names,
    excluded_keys,
    forcing_keys,
    included_keys,
)

_HIGHER_ORDER_OPS = ISOLATION.find("torch._ops._higher_order_ops")
_parse_key = ISOLATION.find("torch._C._dispatch_key_parse")
_CPU = ISOLATION.find("torch._C.DispatchKey.CPU")

#: torch keeps this key for its own tests, so no backend has a claim on it.
_KEY_NAME = "TESTING_ONLY_GenericMode"
#: Those that draw. ``rand``, ``dropout`` and the rest call one of these.
_DRAWING_OPS = """
    bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_
    bernoulli binomial multinomial normal poisson randperm rrelu_with_noise rrelu_with_noise_
    _sample_dirichlet _standard_gamma
"""


class _Chosen(threading.local):
    generator: torch.Generator | None = None


_chosen = _Chosen()


@contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Pass None for code that draws no real numbers, whose ops then skip the extra kernel."""
    ISOLATION.require()
    key = _key()
    for op in _HIGHER_ORDER_OPS.values():
        op.fallthrough(key)
    before, _chosen.generator = _chosen.generator, generator
    included = included_keys().remove(key) if generator is None else included_keys().add(key)
    try:
        with forcing_keys(included, excluded_keys().remove(key)):
            yield
    finally:
        _chosen.generator = before


@ISOLATION.uses("torch._ops.OpOverload", "_schema")
@functools.cache
def _key() -> Any:
    """The dispatch key. The first call registers its kernels."""
    kernels, _ = libraries_under(_KEY_NAME)
    for packet in (getattr(torch.ops.aten, name) for name in _DRAWING_OPS.split()):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if "generator" in argument_names(op):
                kernels.impl(op, functools.partial(_draw, op), _KEY_NAME, with_keyset=True)
    return _parse_key(_KEY_NAME)


def _draw(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
    is_given = len(args) > argument_names(op).index("generator") or kwargs.get("generator")
    if not is_given and keys.has(_CPU):
        kwargs["generator"] = _chosen.generator
    return op.redispatch(keys.remove(_key()), *args, **kwargs)
