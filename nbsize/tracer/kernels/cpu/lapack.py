"""LAPACK's workspaces, which serve one matrix of a batch at a time.

Their sizes are those that MKL asks for, in values of the matrix's dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbsize.introspect.tensors import logical_bytes
from nbsize.tracer.kernels import linear_algebra
from nbsize.tracer.kernels.linear_algebra import matrices_of
from nbsize.tracer.kernels.rules import Bound, Rules, for_ops

#: ``workspace(rows, columns, named arguments)``
Workspace = Callable[[int, int, dict[str, Any]], int]

#: A blocked factorization works on a panel of about so many rows.
_PANEL = 32
#: For each row: a general eigenproblem's back-substitution, and the levels of divide and conquer.
_EIGENVECTOR_PANEL, _DIVIDE_AND_CONQUER = 386, 130

OUTSIDE_THE_ALLOCATOR = (
    "The SVD allocates its workspace outside torch's allocator, so that memory is in the margin "
    "and not in the peak."
)
FOR_EACH_THREAD = (
    "LAPACK's workspace grows with the number of threads, and the margin allows for that."
)


def _panel(rows: int, columns: int, args: dict[str, Any]) -> int:
    return _PANEL * (max(rows, columns) if args.get("mode") == "complete" else columns)


def _symmetric(rows: int, columns: int, args: dict[str, Any]) -> int:
    """For complex matrices, one of the two squares is of real numbers twice as many."""
    return 2 * rows**2 + 11 * rows if args["compute_v"] else _PANEL * rows


def _least_squares(rows: int, columns: int, args: dict[str, Any]) -> int:
    """The drivers that take an SVD first reduce a wide matrix to a square one."""
    driver, side, targets = args["driver"], min(rows, columns), args["b"].shape[-1]
    if driver not in ("gelsd", "gelss"):
        return _PANEL * columns
    square = side**2 if columns > rows else 0
    return int(square + side * (targets + _DIVIDE_AND_CONQUER * (driver == "gelsd")))


def _svd(result: Any, args: dict[str, Any]) -> int:
    """What LAPACK documents for ``gesdd``, with room for the complex routine's real array."""
    matrices = matrices_of(args)
    short, long = sorted(matrices.shape[-2:])
    squares = 4 * short**2 + (short * long if matrices.is_complex() else 0)
    values = 2 * _PANEL * (short + long) + (squares if args.get("compute_uv", True) else 0)
    return int(values * matrices.itemsize)


def _for_more_threads(result: Any, args: dict[str, Any]) -> int:
    """MKL's QR takes two more panels with a second thread."""
    matrices = matrices_of(args)
    panels = 2 * (torch.get_num_threads() - 1)
    return int(panels * _PANEL * max(matrices.shape[-2:]) * matrices.itemsize)


_WORKSPACES: dict[str, Workspace] = {
    **for_ops("linalg_qr geqrf ormqr linalg_householder_product", _panel),
    **for_ops("_linalg_eigvals linalg_ldl_factor_ex", _panel),
    "_linalg_eigh": _symmetric,
    "linalg_eig": lambda rows, columns, args: _EIGENVECTOR_PANEL * rows,
    "linalg_lstsq": _least_squares,
}
#: For every matrix at once: the scales of reflections, the parts of eigenvalues, and ranks.
_VALUES_FOR_EACH_ROW = {"linalg_qr": 1, "linalg_eig": 2, "linalg_lstsq": 2}


def _with_workspace(name: str, result: Any, args: dict[str, Any]) -> int:
    matrices, copies = matrices_of(args), linear_algebra.COPIES.get(name)
    workspace = _WORKSPACES[name](matrices.shape[-2], matrices.shape[-1], args) * matrices.itemsize
    vectors = (
        _VALUES_FOR_EACH_ROW.get(name, 0) * logical_bytes(matrices) // max(matrices.shape[-1], 1)
    )
    return workspace + vectors + (copies(result, args) if copies else 0)


SCRATCH: Rules = {f"{name}.*": functools.partial(_with_workspace, name) for name in _WORKSPACES}
BOUNDS = for_ops(
    "_linalg_svd.* linalg_pinv.* linalg_polar.*", Bound(OUTSIDE_THE_ALLOCATOR, _svd)
) | {f"{name}.*": Bound(FOR_EACH_THREAD, _for_more_threads) for name in _WORKSPACES}
