"""Where torch writes into a tensor that it has just made, except while a dispatch mode watches.

Under the tracer these paths would make a second tensor, which a real run never has. So would those
that skip a result which only backward needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect import torch_internals
from nbsize.introspect.private_api import private_op
from nbsize.introspect.tensors import HALF, tensors_in
from nbsize.tracer.kernels.rules import Rules

aten = torch.ops.aten

#: By op, the autograd nodes that fill their zeros with its in-place form.
_NODES = {
    "scatter.src": ("Max", "Min", "Median", "Nanmedian", "Mode", "Kthvalue", "Topk", "Sort"),
    "scatter_add": ("Gather", "Cummax", "Cummin"),
    "index_add": ("IndexSelect",),
    "index_put": ("Index",),
    "masked_scatter": ("MaskedSelect",),
}


def _are_ordinary(tensors: list[Tensor]) -> bool:
    """With a library's subclass among them, or under vmap, a real run is out of place too."""
    # Phantoms of every class, parameters among them, share this function.
    dispatchers = {getattr(type(item).__torch_dispatch__, "__func__", None) for item in tensors}
    return len(dispatchers) == 1 and not any(
        item.is_nested or item.layout != torch.strided or torch_internals.is_batched(item)
        for item in tensors
    )


def _fill_gradient(name: str, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    node = torch_internals.running_node_name().partition("Backward")[0]
    # Recomputation runs a model's own code inside a node, but with grad enabled.
    if node not in _NODES[name] or torch.is_grad_enabled() or not _are_ordinary(tensors_in(args)):
        return proceed(*args, **kwargs)
    return getattr(aten, f"{name.partition('.')[0]}_")(*args, **kwargs)


def _linear(
    proceed: Callable[..., Any], tokens: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    """An input that cannot be viewed as a matrix has the bias added to its product afterwards."""
    if bias is None or tokens.dim() < 3 or tokens.is_contiguous():
        return proceed(tokens, weight, bias)
    if bias.dtype != weight.dtype or not _are_ordinary([tokens, weight, bias]):
        return proceed(tokens, weight, bias)
    product = proceed(tokens, weight, None)
    # Autocast has narrowed the product, and would have narrowed the bias.
    return product.add_(bias.to(product.dtype))


def _values_only(
    kernel: Callable[..., Tensor], proceed: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Singular vectors and eigenvectors are computed only if backward will need them."""
    matrices = args[0]
    is_differentiated = matrices.requires_grad and torch.is_grad_enabled()
    if is_differentiated or matrices.dtype in HALF or not _are_ordinary([matrices]):
        return proceed(*args, **kwargs)
    return kernel(*args, **kwargs)


_WITHOUT_VECTORS: dict[str, Callable[..., Tensor]] = {
    "linalg_svdvals": lambda a, **driver: private_op("_linalg_svd")(a, False, False, **driver)[1],
    "linalg_eigvalsh": lambda a, half="L": private_op("_linalg_eigh")(a, half, False)[0],
    "linalg_eigvals": private_op("_linalg_eigvals"),
}


def _chained(first: Callable[..., Any], then: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proceed, *args, **kwargs: first(functools.partial(then, proceed), *args, **kwargs)


def around(interceptors: Rules) -> Rules:
    """A device's interceptors, with these rules ahead of those for the same ops."""
    rules: dict[str, Callable[..., Any]] = {"linear": _linear}
    rules |= {name: functools.partial(_fill_gradient, name) for name in _NODES}
    rules |= {name: functools.partial(_values_only, run) for name, run in _WITHOUT_VECTORS.items()}
    for name in rules.keys() & interceptors.keys():
        rules[name] = _chained(rules[name], interceptors[name])
    return {**interceptors, **rules}
