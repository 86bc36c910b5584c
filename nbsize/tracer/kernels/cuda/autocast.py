"""A GPU's autocast: its op lists, from torch's ``ATen/autocast_mode``, and its cache of weights.

MPS's lists are CUDA's, less some ops. It also runs batch norm in float32.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nbsize.hardware.device import Hardware
from nbsize.introspect import kernel_choice, torch_internals
from nbsize.introspect.patching import diverted
from nbsize.introspect.private_api import GPU
from nbsize.introspect.spare_key import Redispatch
from nbsize.tracer.kernels.cuda import recurrent
from nbsize.tracer.kernels.cuda.features import uses_cudnn
from nbsize.tracer.kernels.rules import Rules


@functools.cache
def cast_on(device_type: str) -> frozenset[str]:
    """The ops that the installed torch casts. It came to ``rms_norm``, for one, only lately."""
    key = f"Autocast{device_type.upper()}"
    return frozenset([] if GPU.missing else kernel_choice.ops_with_kernel(key))


def _names(text: str) -> frozenset[str]:
    return cast_on("cuda").intersection(text.split())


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
_FLOAT32_ON_MPS = "batch_norm"
_BANNED = "binary_cross_entropy"


class Autocast:
    """It follows the CPU's flag, since that is the device that phantoms claim."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._cast_ops = cast_on(hardware.device_type)
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def ambient(self) -> Iterator[None]:
        """The CPU's settings and the GPU's become one, so that code may set or read either."""
        gpu = self._hardware.device_type
        with ExitStack() as stack:
            stack.callback(self._cache.clear)
            stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
            torch.set_autocast_dtype("cpu", torch.get_autocast_dtype(gpu))
            stack.enter_context(as_one_device(gpu))
            # torch calls this on leaving the outermost autocast block.
            stack.enter_context(
                diverted(torch, "clear_autocast_cache", lambda _: self._cache.clear())
            )
            yield

    def around(self, choices: Rules) -> Rules:
        """Interceptors that autocast, and then choose a kernel as ``choices`` do."""
        listed = {*LOWER_PRECISION, *FLOAT32, *FLOAT32_RESULT, *WIDEST, _FLOAT32_ON_MPS}
        names = {*listed & self._cast_ops, *choices}
        # The CPU's own lists must not apply, so their ops are intercepted as well.
        names.update(cast_on("cpu"))
        return {name: functools.partial(self._call, name, choices.get(name)) for name in names}

    def _call(
        self,
        name: str,
        choose: Callable[..., Any] | None,
        proceed: Redispatch,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        run = proceed if choose is None else functools.partial(choose, proceed)
        if not torch.is_autocast_enabled("cpu"):
            return run(*args, **kwargs)
        proceed.skip_cpu_autocast()
        lower = torch.get_autocast_dtype("cpu")
        if name in recurrent.LAYERS and self._hardware.is_cuda:
            # cuDNN's own rule casts to float16 whatever autocast's dtype is, and copies the weights
            # into a new buffer on every call.
            is_cudnn = uses_cudnn(args[0].dtype, self._hardware)
            args = self._cast(args, torch.float16 if is_cudnn else lower, may_cache=False)
        elif name not in self._cast_ops:
            return run(*args, **kwargs)
        elif name == _BANNED:
            raise RuntimeError("CUDA autocast refuses BCELoss. Use BCEWithLogitsLoss.")
        elif name in LOWER_PRECISION:
            args = self._cast(args, lower)
        elif name in FLOAT32 or name == _FLOAT32_ON_MPS:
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


@contextmanager
def as_one_device(gpu: str = "cuda") -> Iterator[None]:
    """Whatever sets autocast for the CPU or for this type of GPU sets it for both."""
    with (
        diverted(torch, "set_autocast_enabled", functools.partial(_set_both, gpu)),
        diverted(torch, "set_autocast_dtype", functools.partial(_set_both, gpu)),
        diverted(torch.autocast, "__init__", functools.partial(on_cpu, gpu)),
    ):
        yield


def _set_both(gpu: str, setter: Callable[..., None], *args: Any) -> None:
    """Without a device, the setting is CUDA's."""
    named = args[0] if len(args) > 1 else "cuda"
    for device in ("cpu", gpu) if named in ("cpu", gpu) else (named,):
        setter(device, args[-1])


def on_cpu(
    gpu: str, initialise: Any, self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """``torch.autocast("cuda")`` would turn itself off for want of a GPU."""
    initialise(self, "cpu" if device_type == gpu else device_type, *args, **kwargs)


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
