"""What autograd's graph tells of how a tensor was computed."""

import re
from collections.abc import Iterable
from typing import Any

import torch

#: Also the functions of quantized layers, such as bitsandbytes' ``MatMul4Bit``.
_PRODUCTS = re.compile(r"(Addmm|Mm)Backward|.*(Linear|Mat[Mm]ul)")
#: Between a product and the scores, these change only the layout, the dtype, a bias or a scale.
_KEEP_SCORES = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Transpose|Permute|Select|Slice|Clone|ToCopy"
    r"|Add|Mul|Div)Backward"
)
_COMPARES = re.compile(r"Loss|Entropy|LogSoftmax|LogSigmoid|^(Sub|Rsub|Gather|Index)")


def is_result_of_linear(tensor: torch.Tensor) -> bool:
    node: Any = tensor.grad_fn
    while node is not None and _KEEP_SCORES.match(node.name()):
        computed = [item for item in _operands(node) if not _is_leaf(item)]
        node = computed[0] if len(computed) == 1 else None
    return node is not None and bool(_PRODUCTS.match(node.name()))


def leaves_behind(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The identities of the tensors that backward from these would give a gradient."""
    return {id(node.variable) for node in _nodes_behind(tensors) if _is_leaf(node)}


def compares_with_a_target(losses: Iterable[torch.Tensor], output: torch.Tensor) -> bool:
    """Whether these losses use an op that can compare ``output`` with a target."""
    own = _nodes_behind(losses) - _nodes_behind([output])
    return any(_COMPARES.search(node.name()) for node in own)


def _nodes_behind(tensors: Iterable[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(pending)
    while pending:
        unseen = set(_operands(pending.pop())) - seen
        seen |= unseen
        pending += unseen
    return seen


def _operands(node: Any) -> list[Any]:
    return [item for item, _ in node.next_functions if item is not None]


def _is_leaf(node: Any) -> bool:
    return not node.next_functions and hasattr(node, "variable")
