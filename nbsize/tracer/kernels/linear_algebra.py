"""The copies that ``torch.linalg`` and matrix products make on every device.

LAPACK and cuSOLVER overwrite the matrix that they are given, and read it column by column. So torch
hands them a copy, unless a result can serve as one. Their own workspaces are in ``cpu/lapack.py``
and ``cuda/closed_workspaces.py``. Backward needs no rules: its formulas are ops, which are traced.

A matrix product copies any operand whose strides BLAS cannot read. The commonest is the gradient of
a sum, which is one number expanded to the shape of the output.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.introspect.torch_internals import Op
from nbsize.tracer.kernels.rules import InvalidCall, Rules, for_ops
from nbsize.tracer.kernels.strides import ScratchRule, first_result

#: The exponential holds five powers of its input, five sums of them, and for one matrix two more.
_EXPONENTIAL_COPIES = 10
SINGLE_PRODUCTS = ("mm", "addmm", "addmm_", "_addmm_activation", "mv", "addmv", "addmv_")
BATCHED_PRODUCTS = ("bmm", "baddbmm", "baddbmm_")
#: What the ops call their matrices. The first that fits is right: `addmm`'s `self` is its bias.
_FACTOR_NAMES = (("mat1", "mat2"), ("batch1", "batch2"), ("self", "mat2"), ("mat",), ("self",))


# torch.linalg


def matrices_of(args: dict[str, Any]) -> Tensor:
    """The operand that an op factors or solves with."""
    names = "A", "LU", "LD", "input", "self"
    return next(args[name] for name in names if name in args)  # type: ignore[no-any-return]


def batch_size(matrices: Tensor) -> int:
    return math.prod(matrices.shape[:-2])


def _by_columns(model: Tensor, *shape: int) -> Tensor:
    return model.new_empty((*shape[:-2], shape[-1], shape[-2])).mT


def _householder_factors(op: Op, matrices: Tensor) -> tuple[Tensor, Tensor]:
    if matrices.dim() < 2:
        raise InvalidCall(f"geqrf needs matrices, got {matrices.dim()} dimensions.")
    scales = matrices.new_empty((*matrices.shape[:-2], min(matrices.shape[-2:])))
    return _by_columns(matrices, *matrices.shape), scales


def _least_squares(
    op: Op, matrices: Tensor, targets: Tensor, rcond: Any = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """The solution is written over a copy of the targets. Residuals are as for a full rank."""
    is_vector = targets.dim() == 1 or targets.shape == matrices.shape[:-1]
    columns = targets[..., None] if is_vector else targets
    if min(matrices.dim(), columns.dim()) < 2 or matrices.shape[-2] != columns.shape[-2]:
        raise InvalidCall(
            f"lstsq got matrices of {tuple(matrices.shape)} and targets of {tuple(targets.shape)}."
        )
    if matrices.dtype != targets.dtype:
        raise InvalidCall(f"lstsq needs one dtype, got {matrices.dtype} and {targets.dtype}.")
    batch = torch.broadcast_shapes(matrices.shape[:-2], columns.shape[:-2])
    (rows, unknowns), count = matrices.shape[-2:], columns.shape[-1]
    solution = _by_columns(matrices, *batch, max(rows, unknowns), count)[..., :unknowns, :]
    driver, real = driver or "gelsy", matrices.dtype.to_real()
    has_residuals = rows > unknowns and driver != "gelsy"
    spectrum = (*matrices.shape[:-2], min(rows, unknowns)) if driver in ("gelsd", "gelss") else 0
    return (
        solution[..., 0] if is_vector else solution,
        matrices.new_empty((*batch, count) if has_residuals else 0, dtype=real),
        matrices.new_empty(0 if driver == "gels" else matrices.shape[:-2], dtype=torch.long),
        matrices.new_empty(spectrum, dtype=real),
    )


def _with_vectors(copies: int, nbytes: int) -> ScratchRule:
    """A rule for some copies plus ``nbytes`` for each row, which matter in small matrices."""

    def scratch(result: Any, args: dict[str, Any]) -> int:
        matrices = matrices_of(args)
        return int(copies * logical_bytes(matrices) + nbytes * matrices.shape[:-1].numel())

    return scratch


def _for_each_solution(matrices: Tensor, result: Any) -> int:
    """One matrix is copied for every right-hand side that it is broadcast to."""
    count = max(batch_size(matrices), batch_size(first_result(result)))
    return count * math.prod(matrices.shape[-2:]) * matrices.itemsize


def _unless_by_columns(result: Any, args: dict[str, Any]) -> int:
    matrices = matrices_of(args)
    return 0 if matrices.mT.is_contiguous() else logical_bytes(matrices)


def _triangular_solve(result: Tensor, args: dict[str, Any]) -> int:
    matrices = args["self"]
    is_dense = matrices.is_contiguous() or matrices.mT.is_contiguous()
    is_broadcast = batch_size(matrices) < batch_size(result)
    is_readable = is_dense or (matrices.dim() == 2 and is_blas_matrix(matrices))
    return 0 if is_readable and not is_broadcast else _for_each_solution(matrices, result)


def _qr(result: tuple[Tensor, Tensor], args: dict[str, Any]) -> int:
    """Whichever factor has the matrix's shape is its working copy."""
    matrices, triangle = args["A"], result[1]
    has_room = any(factor.shape == matrices.shape for factor in result)
    # The triangle of a tall matrix is cut from a slice, which has gaps between its matrices.
    is_sliced = matrices.dim() > 2 and triangle.shape != matrices.shape
    return logical_bytes(None if has_room else matrices, triangle if is_sliced else None)


def _triangle(result: Any, args: dict[str, Any]) -> int:
    """``tril`` and ``triu`` step from one matrix to the next as if there were no gaps."""
    matrices = matrices_of(args)
    dense = [math.prod(matrices.shape[dim + 1 :]) for dim in range(matrices.dim() - 2)]
    is_readable = matrices.is_contiguous() or list(matrices.stride()[:-2]) == dense
    return 0 if is_readable else logical_bytes(matrices)


def _eig(result: tuple[Tensor, Tensor], args: dict[str, Any]) -> int:
    """The eigenvectors of a real matrix are first found as real numbers."""
    return logical_bytes(args["self"]) * (1 if args["self"].is_complex() else 2)


def _exponential(result: Tensor, args: dict[str, Any]) -> int:
    """For the longest series, which a batch always takes, and one matrix from a norm of 3."""
    if result.shape[-1] == 1:
        return 0
    return logical_bytes(result) * (_EXPONENTIAL_COPIES + 2 * (batch_size(result) == 1))


def _polar(result: tuple[Tensor, Tensor], args: dict[str, Any]) -> int:
    """The factors of an SVD, and the products that are made of them."""
    tall, square = map(logical_bytes, result)
    return tall + 2 * square + max(tall, 2 * square)


# Matrix products


def is_blas_matrix(matrices: Tensor) -> bool:
    """Its rows or its columns have no gaps, and do not overlap one another."""
    (rows, columns), (row_step, column_step) = matrices.shape[-2:], matrices.stride()[-2:]
    by_rows = column_step == 1 and (rows == 1 or row_step >= columns)
    by_columns = row_step == 1 and (columns == 1 or column_step >= rows)
    return by_rows or by_columns


def unreadable_factors(args: dict[str, Any]) -> list[Tensor]:
    names = next(names for names in _FACTOR_NAMES if all(name in args for name in names))
    return [args[name] for name in names if not is_blas_matrix(args[name])]


def copied_factors(result: Tensor, args: dict[str, Any]) -> int:
    return logical_bytes(*unreadable_factors(args))


KERNELS: Rules = {"geqrf": _householder_factors, "linalg_lstsq": _least_squares}
#: By name, for every overload.
COPIES: dict[str, ScratchRule] = {
    "_linalg_svd": lambda result, args: logical_bytes(args["A"]),
    # The pivots, as int32. A determinant's sign comes from counting those that moved, as int64.
    **for_ops("linalg_inv_ex linalg_lu", _with_vectors(1, 4 + 1)),
    **for_ops("_linalg_det _linalg_slogdet", _with_vectors(0, 1 + 8 + 4)),
    # The eigenvalues' real and imaginary parts, before they are joined.
    "_linalg_eigvals": _with_vectors(1, 2 * 4),
    **for_ops("linalg_lu_solve linalg_ldl_solve ormqr", _unless_by_columns),
    "_linalg_eigh": lambda result, args: 0 if args["compute_v"] else logical_bytes(args["A"]),
    **for_ops("tril triu linalg_cholesky_ex linalg_ldl_factor_ex", _triangle),
    "linalg_eig": _eig,
    "linalg_qr": _qr,
    "linalg_lstsq": lambda result, args: _for_each_solution(args["self"], result),
    "cholesky_solve": lambda result, args: _for_each_solution(args["input2"], result),
    "linalg_solve_triangular": _triangular_solve,
    "linalg_matrix_exp": _exponential,
    "linalg_matrix_sqrth": lambda result, args: 3 * logical_bytes(result),
    "linalg_polar": _polar,
}
SCRATCH: Rules = {
    **{f"{name}.*": rule for name, rule in COPIES.items()},
    **dict.fromkeys(SINGLE_PRODUCTS + BATCHED_PRODUCTS, copied_factors),
}
