"""The copies that matrix products make of operands that BLAS cannot read as they lie.

The commonest is the gradient of a sum, which is one number expanded to the shape of the output.
"""

from typing import Any

from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.tracer.kernels.rules import Rules

SINGLE = ("mm", "addmm", "addmm_", "_addmm_activation", "mv", "addmv", "addmv_")
BATCHED = ("bmm", "baddbmm", "baddbmm_")
#: What the ops call their matrices. The first that fits is right: `addmm`'s `self` is its bias.
_FACTOR_NAMES = (("mat1", "mat2"), ("batch1", "batch2"), ("self", "mat2"), ("mat",), ("self",))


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


SCRATCH: Rules = dict.fromkeys(SINGLE + BATCHED, copied_factors)
