"""Bounds on workspaces that cuDNN, cuFFT and cuSOLVER size for themselves, for the margin.

Convolutions and recurrent layers are elsewhere: their workspaces are large enough to be estimated
in the peak itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect.tensors import logical_bytes, tensors_in
from nbsize.tracer.kernels.linear_algebra import batch_size, matrices_of
from nbsize.tracer.kernels.rules import Bound, for_ops
from nbsize.tracer.kernels.strides import channels_last_format

_FLOAT = torch.float32.itemsize
#: More blocks than any card runs at once, each with two sums for a channel.
_BATCH_NORM_SUMS = 2 * 2048
#: cuFFT has direct kernels for lengths that are products of these.
_RADICES = (2, 3, 5, 7)
#: Complex copies of the signal. NVIDIA documents one to eight, and torch may clone the input.
_DIRECT_FFT_COPIES, _PADDED_FFT_COPIES = 2, 9
#: cuDNN's CTC takes targets of up to this length.
_LONGEST_CTC_TARGET = 255

UNKNOWN_WORKSPACE = (
    "cuSOLVER's workspace for linear algebra is not known, so the margin allows for several times "
    "the size of the matrices."
)
#: LAPACK's divide-and-conquer routines take up to four squares. This leaves as much again, for
#: padding and for the singular vectors that torch allocates even when only values are wanted.
_SPECTRAL_COPIES = 8
#: A factorization or a solve works in place, beside a panel or a transposed copy.
_DIRECT_COPIES = 2
#: The batched routines work on tiles of 32 x 32, however small the matrices are.
_SMALLEST_SIDE = 32
#: The batched symmetric solver overflows a 32-bit count at about 32,000 matrices of 3 x 3, so it
#: takes some 65,000 values for each. This has a quarter to spare.
_BATCHED_EIGH_VALUES = 80 * 1024
#: Any call may take a few fixed buffers.
_FIXED_BYTES = 4 * 2**20


# cuDNN and cuFFT


def _reason(library: str, kernel: str) -> str:
    return f"{library}'s workspace for {kernel} is not known, so the margin allows for it."


def _batch_norm(result: Any, args: dict[str, Any]) -> int:
    """Only the channels-last kernels for training have one, for their blocks' partial sums."""
    images = args["input"]
    if not args.get("training", args.get("train")) or not channels_last_format(images):
        return 0
    return int(min(_BATCH_NORM_SUMS * images.shape[1], images.numel()) * _FLOAT)


def _attention(result: Any, args: dict[str, Any]) -> int:
    """As much as a float32 output, which is what a kernel that splits the keys would need."""
    return int(_FLOAT * result[0].numel())


def _ctc(result: Any, args: dict[str, Any]) -> int:
    """cuDNN computes the gradient with the loss, and torch keeps that until backward.

    It takes only int32 targets, but torch has widened them by the time that a rule sees them.
    """
    scores = args["log_probs"]
    table = args["log_alpha"] if "log_alpha" in args else result[1]
    is_taken = torch.backends.cudnn.enabled and not args["blank"] and scores.dtype == torch.float32
    if not is_taken or table.shape[2] > 2 * _LONGEST_CTC_TARGET + 1:
        return 0
    return 2 * logical_bytes(scores, table)


def _has_small_factors(length: int) -> bool:
    for radix in _RADICES:
        while length and not length % radix:
            length //= radix
    return length <= 1


def _fft(result: Tensor, args: dict[str, Any]) -> int:
    """Any other length is padded to a power of two, at least twice as long."""
    signal = max(args["self"], result, key=torch.numel)
    is_direct = all(_has_small_factors(signal.shape[dim]) for dim in args["dim"])
    spectrum = max(logical_bytes(args["self"]), logical_bytes(result))
    if is_direct:
        return _DIRECT_FFT_COPIES * spectrum
    return _PADDED_FFT_COPIES * spectrum * (1 if signal.is_complex() else 2)


# cuSOLVER. Its workspaces come from torch's allocator, beside the copies in linear_algebra.py.


def _direct(result: Any, args: dict[str, Any]) -> int:
    """With an array of pointers to the matrices of each operand."""
    operands = tensors_in(args)
    pointers = len(operands) * batch_size(matrices_of(args)) * torch.long.itemsize
    return _FIXED_BYTES + _DIRECT_COPIES * logical_bytes(*operands) + pointers


def _spectral(result: Any, args: dict[str, Any]) -> int:
    matrices = matrices_of(args)
    values = math.prod(matrices.shape[-2:])
    tiles = batch_size(matrices) * max(_SPECTRAL_COPIES * values, 2 * _SMALLEST_SIDE**2)
    # With `full_matrices` a factor can be far larger than the matrix.
    return _FIXED_BYTES + tiles * matrices.itemsize + logical_bytes(*tensors_in(result))


def _symmetric(result: Any, args: dict[str, Any]) -> int:
    matrices = matrices_of(args)
    is_batched = batch_size(matrices) > 1 and args.get("hermitian", True)
    each = _BATCHED_EIGH_VALUES * matrices.itemsize if is_batched else 0
    return _spectral(result, args) + batch_size(matrices) * each


_CUSOLVER = {
    _direct: """
        linalg_cholesky_ex cholesky cholesky_inverse cholesky_solve linalg_inv_ex _linalg_solve_ex
        _linalg_det _linalg_slogdet linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_qr geqrf
        ormqr linalg_householder_product linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq
    """,
    _spectral: "_linalg_svd linalg_eig _linalg_eigvals linalg_polar",
    _symmetric: "_linalg_eigh linalg_matrix_sqrth linalg_pinv",
}


BOUNDS = {
    **for_ops(
        "native_batch_norm native_batch_norm_backward",
        Bound(_reason("cuDNN", "channels-last batch norm"), _batch_norm),
    ),
    "_scaled_dot_product_cudnn_attention": Bound(_reason("cuDNN", "attention"), _attention),
    **for_ops("_ctc_loss _ctc_loss_backward.*", Bound(_reason("cuDNN", "CTC"), _ctc)),
    **for_ops("_fft_r2c _fft_c2c _fft_c2r", Bound(_reason("cuFFT", "a transform"), _fft)),
    **{
        f"{name}.*": Bound(UNKNOWN_WORKSPACE, rule)
        for rule, names in _CUSOLVER.items()
        for name in names.split()
    },
}
