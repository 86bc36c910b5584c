"""Intercepting ops above autograd, through torch's private dispatch keys.

Attention, dropout and autocast choose their kernels before a dispatch mode sees them. The autocast
key of the retired IPU backend sits above all three and has no kernels, so ours go there. They are
inert except in a thread that is inside ``intercepting()``.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbsize.introspect.private_api import TRACING
from nbsize.introspect.torch_internals import (
    CPU_AUTOCAST,
    SPARE_KEY,
    Op,
    excluded_keys,
    forcing_keys,
    included_keys,
)

_keys_after = TRACING.find("torch._C._dispatch_keyset_full_after")


@functools.cache
def libraries_under(key_name: str) -> tuple[torch.library.Library, torch.library.Library]:
    """One for aten's kernels under a key, and one that lets all other ops pass through that key.

    They are cached also because a library's kernels last only as long as it does.
    """
    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, key_name)
    return torch.library.Library("aten", "IMPL"), fallback


class Redispatch:
    """Call it to continue an intercepted op, as if it had not been intercepted."""

    __slots__ = ("_keys", "op")

    def __init__(self, op: Op, keys: Any) -> None:
        self.op, self._keys = op, keys

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op.redispatch(self._keys, *args, **kwargs)

    def skip_cpu_autocast(self) -> None:
        self._keys = self._keys.remove(CPU_AUTOCAST)


def register_interceptor(op: Op, interceptor: Callable[..., Any]) -> None:
    """Have ``interceptor(proceed, *args, **kwargs)`` receive calls of ``op``. Once per op."""
    later_keys = _keys_after(SPARE_KEY)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Under the compiler's Python dispatcher ``keys`` also has those that were passed already.
        return interceptor(Redispatch(op, keys & later_keys), *args, **kwargs)

    libraries_under(SPARE_KEY.name)[0].impl(op, kernel, SPARE_KEY.name, with_keyset=True)


@TRACING.uses("torch._ops", "_higher_order_ops OperatorBase.py_kernels OperatorBase.py_impl")
def register_higher_order(kernel_for: Callable[[str], Callable[..., Any]]) -> None:
    """Have ``kernel_for(name)`` stand in for each op that takes functions, such as ``cond``."""
    for name, op in torch._ops._higher_order_ops.items():
        if SPARE_KEY not in op.py_kernels:
            op.py_impl(SPARE_KEY)(kernel_for(name))


@contextmanager
def not_intercepting() -> Iterator[None]:
    with forcing_keys(included_keys().remove(SPARE_KEY), excluded_keys().add(SPARE_KEY)):
        yield


@contextmanager
def intercepting() -> Iterator[None]:
    libraries_under(SPARE_KEY.name)
    with forcing_keys(included_keys().add(SPARE_KEY), excluded_keys().remove(SPARE_KEY)):
        yield
