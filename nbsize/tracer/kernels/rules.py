"""The five kinds of rule for a device's kernels. Each is keyed by an op name such as ``mm``.

A key of ``scratch`` or ``bounds`` may also be ``mean.*``, for every overload.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from nbsize.introspect import kernel_choice, torch_internals
from nbsize.introspect.stack import came_from_torch
from nbsize.introspect.tensors import tensors_in
from nbsize.introspect.torch_internals import Op
from nbsize.records.errors import RuleError, one_line

Rule = TypeVar("Rule")
Rules = Mapping[str, Callable[..., Any]]
#: Ops whose kernels call other ops. Many more do, but hold only their results, so are not run.
_BUILT_OF_OTHERS = frozenset(
    """
    _euclidean_dist _trilinear affine_grid_generator binary_cross_entropy_with_logits count_nonzero
    isinf linalg_pinv logsumexp soft_margin_loss soft_margin_loss_backward
    """.split()  # noqa: SIM905
)
#: A kernel that runs more is in a loop, whose later turns are like its first.
_MOST_OPS = 100


class Assume(Protocol):
    """Adds a sentence to the notes. It is for interceptors: other rules' results are cached."""

    def __call__(self, assumption: str, could_add: float = 0, /) -> None: ...


class TraceAccess(NamedTuple):
    """What an expansion may ask of the trace."""

    #: ``as_layer(weight, function, *args)`` calls a function as the layer that owns a weight.
    as_layer: Callable[..., Any]
    #: A phantom's values, if they follow cheaply from the inputs alone.
    peek: Callable[[torch.Tensor], torch.Tensor | None]
    #: A context whose ops can be replayed for their values, but take no memory.
    unrecorded: Callable[[], AbstractContextManager[None]]
    assume: Assume


class InvalidCall(RuntimeError):
    """What a rule raises for arguments that the real kernel would refuse."""


class Bound(NamedTuple):
    """Memory that a kernel may take beyond its scratch rule. It goes into the margin."""

    #: The sentence for the notes.
    reason: str
    #: ``rule(result, named arguments)`` gives the bytes.
    rule: Callable[..., int]


@dataclass(frozen=True, kw_only=True)
class KernelRules:
    #: ``rule(op, *args)`` on meta tensors, in place of a meta kernel that is wrong or missing.
    kernels: Rules
    #: ``rule(result, named arguments)``: bytes that a kernel holds only while it runs.
    scratch: Rules
    #: For kernels whose working memory a closed library decides.
    bounds: Mapping[str, Bound]
    #: The scratch rule of the elementwise ops that have none of their own.
    elementwise_scratch: Callable[..., int] | None = None
    #: ``rule(tracing, named arguments)``: a fused kernel as the ops it runs inside, to be traced.
    #: It returns ``NotImplemented`` to leave a call to the op itself.
    expansions: Rules
    #: ``rule(proceed, *args)`` above autograd, where torch chooses between kernels.
    interceptors: Rules
    #: A context for the whole pass.
    ambient: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: Given a name such as ``aten::convolution``, the note for any trace that has this op.
    caveat: Callable[[str], str | None] = lambda name: None
    #: Ops whose scratch memory comes from formulas that have been seen to fall short.
    estimated_ops: frozenset[str] = frozenset()

    def run_kernel(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The op's result on meta tensors."""
        name = rule_name(op)
        rule = self.kernels.get(name)
        if rule is None and name.startswith("_foreach_"):
            rule = self.kernels.get("_foreach_*")
        if rule is None:
            return op(*args, **kwargs)
        try:
            return rule(op, *args, **kwargs)
        except Exception as error:
            if isinstance(error, InvalidCall) or came_from_torch(error):
                raise
            raise rule_error(name, error) from error

    def scratch_bytes(
        self, op: Op, result: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> int:
        name = rule_name(op)
        rule = find_rule(self.scratch, name)
        try:
            if rule is None and (kernel := _building_kernel(op)):
                return _inner_scratch(kernel, self, result, args, kwargs)
            if rule is None and torch.Tag.pointwise in op.tags:
                rule = self.elementwise_scratch
            if rule is None:
                return 0
            return int(rule(result, torch_internals.named_arguments(op, args, kwargs)))
        except InvalidCall:
            raise
        except Exception as error:
            raise rule_error(name, error) from error


def for_ops(names: str, rule: Rule) -> dict[str, Rule]:
    """Entries of a table that give several ops one rule. Spaces separate the names."""
    return dict.fromkeys(names.split(), rule)


def find_rule(table: Mapping[str, Rule], name: str) -> Rule | None:
    return table.get(name) or table.get(f"{name.partition('.')[0]}.*")


def rule_error(name: str, error: Exception) -> RuleError:
    return RuleError(
        f"nbsize's rule for {name} failed, which is a fault of nbsize and not of the model: "
        f"{one_line(error)}"
    )


def rule_name(op: Op) -> str:
    """``mm`` or ``add.Tensor`` for aten's ops, ``library::op`` for others."""
    return str(op.name()).removeprefix("aten::")


# Ops that torch builds of other ops


def _building_kernel(op: Op) -> Callable[..., Any] | None:
    is_listed = op.overloadpacket.__name__ in _BUILT_OF_OTHERS and op.namespace == "aten"
    return kernel_choice.kernel_for_every_device(op) if is_listed else None


class _SeenEnough(Exception):
    pass


class _InnerMeter(torch_internals.DispatchMode):
    def __init__(self, rules: KernelRules, operands: list[torch.Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._rules = rules
        self._op_count = 0
        self._given = _storages(operands)
        self._made: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if composite := torch_internals.composite_kernel(func) or _building_kernel(func):
            with self:
                return composite(*args, **kwargs)
        self._op_count += 1
        if self._op_count > _MOST_OPS:
            raise _SeenEnough
        made = self._made.items()
        self._made = {key: item for key, item in made if not torch_internals.has_no_tensor(item)}
        result = self._rules.run_kernel(func, args, kwargs)
        scratch = self._rules.scratch_bytes(func, result, args, kwargs)
        self._made |= {k: item for k, item in _storages(result).items() if k not in self._given}
        self.peak = max(self.peak, scratch + sum(item.nbytes() for item in self._made.values()))
        return result


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    storages = [tensor.untyped_storage() for tensor in tensors_in(value)]
    return {torch_internals.storage_identity(storage): storage for storage in storages}


def _inner_scratch(
    kernel: Callable[..., Any], rules: KernelRules, result: Any, args: Any, kwargs: dict[str, Any]
) -> int:
    """A dispatch mode sees ``logsumexp`` as one op, though it subtracts, exponentiates and sums.

    So such a kernel is run on meta tensors, and what its ops allocate is followed. The figure then
    suits the installed torch, and takes in the device's own rules for those ops.
    """
    meter = _InnerMeter(rules, tensors_in([args, kwargs]))
    with kernel_choice.with_dispatch(), meter, suppress(_SeenEnough):
        kernel(*args, **kwargs)
    return max(0, meter.peak - sum(storage.nbytes() for storage in _storages(result).values()))
