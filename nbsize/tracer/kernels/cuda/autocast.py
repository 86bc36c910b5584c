"""CUDA autocast: its op lists, from torch's ``ATen/autocast_mode.h``, and its cache of weights."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect import torch_internals
from nbsize.introspect.patching import diverted
from nbsize.introspect.spare_key import Redispatch
from nbsize.tracer.kernels.cuda import recurrent
from nbsize.tracer.kernels.rules import Rules


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOWER_PRECISION = _names("""
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum
    mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
""")
FLOAT32 = _names("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa
""")
#: These produce float32 through their ``dtype`` argument, unless the caller has set it.
FLOAT32_RESULT = _names("""
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
""")
WIDEST = _names("""
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
""")
_BANNED = "binary_cross_entropy"


class Autocast:
    """It follows the CPU's flag, since that is the device that phantoms claim.

    A decorator made for ``"cuda"`` before the trace switches it off by CUDA's flag instead.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def ambient(self) -> Iterator[None]:
        """CUDA's flag stays on through backward, where checkpointing restores only the CPU's."""
        before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        try:
            torch.set_autocast_enabled("cuda", self._dtype is not None)
            torch.set_autocast_dtype("cuda", self._dtype or before[1])
            # torch calls this on leaving the outermost autocast block.
            with diverted(torch, "clear_autocast_cache", lambda _: self._cache.clear()):
                yield
        finally:
            self._cache.clear()
            torch.set_autocast_enabled("cuda", before[0])
            torch.set_autocast_dtype("cuda", before[1])

    def around(self, choices: Rules) -> Rules:
        """Interceptors that autocast, and then choose a kernel as ``choices`` do."""
        names = {*LOWER_PRECISION, *FLOAT32, *FLOAT32_RESULT, *WIDEST, *choices}
        # The CPU's own lists must not apply, so their ops are intercepted as well.
        names.update(torch_internals.ops_with_kernel("AutocastCPU"))
        return {name: functools.partial(self._call, name, choices.get(name)) for name in names}

    def _call(
        self,
        name: str,
        choose: Callable[..., Any] | None,
        proceed: Redispatch,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return proceed(*args, **kwargs) if choose is None else choose(proceed, *args, **kwargs)
        run = proceed if choose is None else functools.partial(choose, proceed)
        proceed.skip_cpu_autocast()
        if self._dtype is not None and not torch.is_autocast_enabled("cuda"):
            return run(*args, **kwargs)
        lower = torch.get_autocast_dtype("cpu")
        if name == _BANNED:
            raise RuntimeError("CUDA autocast refuses BCELoss. Use BCEWithLogitsLoss.")
        if name in LOWER_PRECISION:
            args = self._cast(args, lower)
        elif name in recurrent.LAYERS:
            # cuDNN's own rule copies the weights into a new buffer on every call.
            args = self._cast(args, lower, may_cache=False)
        elif name in FLOAT32:
            args = self._cast(args, torch.float32)
        elif name in WIDEST:
            has_float32 = any(getattr(arg, "dtype", None) == torch.float32 for arg in args)
            args = self._cast(args, torch.float32 if has_float32 else lower)
        elif name in FLOAT32_RESULT:
            given = torch_internals.named_arguments(proceed.op, args, kwargs)["dtype"]
            if given is None and _is_eligible(args[0]):
                kwargs["dtype"] = torch.float32
        else:
            return run(*args, **kwargs)
        torch.set_autocast_enabled("cpu", False)
        try:
            return run(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)

    def _cast(self, value: Any, dtype: torch.dtype, may_cache: bool = True) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(item, dtype, may_cache) for item in value]
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.requires_grad and value.is_leaf and not torch_internals.is_view(value)
        is_caching = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (may_cache and is_caching and is_weight) or value.dtype != torch.float32:
            return value.to(dtype)
        if id(value) not in self._cache:
            self._cache[id(value)] = value, value.to(dtype)
        return self._cache[id(value)][1]


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
