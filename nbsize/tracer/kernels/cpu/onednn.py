"""Memory that the CPU's convolution, LSTM and bfloat16 kernels take beyond their results.

Most of it is oneDNN's: it copies operands into a blocked layout and back. The formulas follow the
allocations that the profiler shows for torch 2.9 to 2.16 on x86-64.
"""

import functools
import math
import os
import platform
from typing import Any

import torch
from torch import Tensor

from nbsize.introspect import kernel_choice, torch_internals
from nbsize.introspect.spare_key import Redispatch
from nbsize.introspect.tensors import HALF, logical_bytes, tensors_in
from nbsize.introspect.torch_internals import Op
from nbsize.records.units import round_up
from nbsize.tracer.kernels import linear_algebra
from nbsize.tracer.kernels.cpu.onednn_convolution import (
    AmxConvolution,
    Avx2Convolution,
    Avx512Convolution,
    Bfloat16Convolution,
    Float16Convolution,
)
from nbsize.tracer.kernels.cpu.operand_copies import is_onednn_on, summed_in_float32
from nbsize.tracer.kernels.rules import Bound, InvalidCall, Rules, for_ops
from nbsize.tracer.kernels.strides import (
    channels_last_format,
    copied_bytes,
    made_contiguous,
    working_format,
)

#: The formulas for these leave out small buffers that depend on the processor.
ESTIMATED_OPS = frozenset({"aten::convolution", "aten::mkldnn_rnn_layer"})
UNUSUAL_CONVOLUTION = (
    "The CPU has several kernels for some of these convolutions, so the margin allows for one that "
    "takes more memory than the usual choice."
)
HALF_PRECISION = (
    "This processor multiplies in half precision with buffers for each thread, whose size depends "
    "on its caches. The margin allows for them."
)
#: The least and the most that a thread is allowed for a product. The most seen is 4.2 MiB.
_FIXED_BUFFER_BYTES, _LARGEST_BUFFER_BYTES = 128 * 1024, 6 * 2**20
#: Smaller batches have the gates of all time steps computed in one product.
_MERGED_GATES_BATCH = 128
#: The older LSTM sets aside this many times what its gates and outputs need.
_OLDER_GATE_COPIES = 5
_LSTM_MODE = 2
#: oneDNN's names for instruction sets.
_BEFORE_AVX512 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2")
_AVX512_BEFORE_BFLOAT16 = ("AVX512_CORE", "AVX512_CORE_VNNI")


def _instruction_limit() -> str:
    """The newest instruction set that the environment lets oneDNN use, or "" for any."""
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def _uses_avx512() -> bool:
    """oneDNN chooses for itself, whatever ``ATEN_CPU_CAPABILITY`` tells torch's own kernels."""
    is_allowed = _instruction_limit() not in _BEFORE_AVX512
    return is_allowed and torch_internals.processor_has("avx512_bw")


def _emulates_bfloat16() -> bool:
    """With AVX-512 but not its bfloat16 instructions. With less, torch does without oneDNN."""
    is_allowed = _instruction_limit() not in _AVX512_BEFORE_BFLOAT16
    return _uses_avx512() and not (is_allowed and torch_internals.processor_has("avx512_bf16"))


def _uses_amx() -> bool:
    limit = _instruction_limit()
    is_allowed = limit in ("", "ALL", "DEFAULT") or "AMX" in limit
    return is_allowed and torch_internals.processor_has("amx_bf16")


def _convolves_with_onednn(args: dict[str, Any]) -> bool:
    try:
        return kernel_choice.convolves_with_onednn(args)
    except RuntimeError as error:
        # Before it chooses a kernel, torch checks the shapes more strictly than on meta tensors.
        raise InvalidCall(str(error)) from error


def _kernels_for(output: Tensor, args: dict[str, Any]) -> Avx2Convolution:
    """The rules of the kernels that oneDNN takes for this call on this processor."""
    kernels = Avx2Convolution.of(output, args)
    if not _uses_avx512():
        return kernels
    kinds = {
        torch.float16: Float16Convolution,
        torch.bfloat16: (
            AmxConvolution if _uses_amx() and not kernels.is_depthwise() else Bfloat16Convolution
        ),
    }
    return kinds.get(output.dtype, Avx512Convolution).of(output, args)


def _convolution(output: Tensor, args: dict[str, Any]) -> int:
    images, weight = args["input"], args["weight"]
    if not _convolves_with_onednn(args):
        return _unfolded_forward(output, args)
    kernels, has_bias = _kernels_for(output, args), args["bias"] is not None
    if layout := channels_last_format(images, weight):
        held = kernels.in_channels_last(transposed=args["transposed"], has_bias=has_bias)
        return copied_bytes(layout, images, weight) + held
    peak = kernels.to_source(has_bias) if args["transposed"] else kernels.to_target()
    return made_contiguous("input")(output, args) + peak - logical_bytes(output)


def _convolution_backward(gradients: tuple[Tensor | None, ...], args: dict[str, Any]) -> int:
    images, weight, incoming = args["input"], args["weight"], args["grad_output"]
    if not _convolves_with_onednn(args):
        return _unfolded_backward(gradients, args)
    for_input, for_weight = logical_bytes(gradients[0]), logical_bytes(gradients[1])
    kernels = _kernels_for(incoming, args)
    if layout := channels_last_format(images, weight):
        buffers = for_weight and max(kernels.for_weight_in_channels_last(), 2 * for_weight)
        return copied_bytes(layout, incoming, images) + logical_bytes(weight) + buffers
    to_input = kernels.to_target if args["transposed"] else kernels.to_source
    peak = max(for_input and to_input(), for_input + (for_weight and kernels.to_weight()))
    return made_contiguous("grad_output", "input")(gradients, args) + peak - for_input - for_weight


def _row_bytes(width: int, itemsize: int) -> int:
    """Rows fill whole cache lines, and one more where they would alias in the cache."""
    per_line = 64 // itemsize
    padded = round_up(width, per_line)
    return (padded + per_line * (padded % 256 == 0)) * itemsize


@functools.cache
def _has_older_lstm() -> bool:
    """oneDNN's LSTM once took several times the memory, which its real workspace gives away."""
    steps, size = 63, 16
    with torch_internals.plain_torch(), torch.inference_mode(False), torch.enable_grad():
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device="cpu")
        weights = zeros(4 * size, size), zeros(4 * size, size), zeros(4 * size), zeros(4 * size)
        state = zeros(size, size)
        *_, workspace = torch.mkldnn_rnn_layer(
            zeros(steps, size, size),
            *weights,
            state,
            state,
            reverse=False,
            batch_sizes=[],
            mode=_LSTM_MODE,
            hidden_size=size,
            num_layers=1,
            has_biases=True,
            bidirectional=False,
            batch_first=False,
            train=True,
        )
    # Of the rows that it keeps for each token, the newer has 15 and the older 19.
    return workspace.numel() > 17 * (steps + 1) * size * _row_bytes(size, 4)


def _state_bytes(features: int, size: int, itemsize: int) -> int:
    """Of one token's input and states."""
    rows = 3 if _has_older_lstm() else 1
    return rows * _row_bytes(max(features, size), itemsize) + size * itemsize


def _lstm_layer(op: Op, *args: Any) -> tuple[Tensor, ...]:
    """In training the kernel returns a workspace for backward, which the meta kernel omits."""
    output, hidden, cell, workspace = op(*args)
    tokens, is_training = args[0], args[-1]
    if is_training:
        (steps, batch, features), size = tokens.shape, output.shape[-1]
        itemsize, widest = tokens.element_size(), max(features, size)
        gates_and_outputs = _row_bytes(4 * size, itemsize) + _row_bytes(size, itemsize)
        states = _state_bytes(features, size, itemsize)
        state_gradients = 2 * _row_bytes(widest, 4) + size * 4
        per_sample = steps * gates_and_outputs + 2 * (steps + 1) * (states + state_gradients)
        workspace = workspace.new_empty(batch * per_sample, dtype=torch.uint8)
    return output, hidden, cell, workspace


def _lstm_by_grad_mode(proceed: Redispatch, *args: Any) -> Any:
    """The kernel keeps a workspace if grad is enabled, whatever its last argument says."""
    return proceed(*args[:-1], torch.is_grad_enabled())


def _lstm_scratch(result: Any, args: dict[str, Any]) -> int:
    tokens, size = args["input"], args["hidden_size"]
    steps, batch, features = tokens.shape
    itemsize = tokens.element_size()
    weights = 4 * size * (features + size) * itemsize
    copies = _OLDER_GATE_COPIES if _has_older_lstm() else 1
    gates = copies * batch * _row_bytes(4 * size, 4)
    outputs = copies * batch * _row_bytes(size, 4)
    if "grad_output" in args:
        return int(2 * weights + steps * gates + 2 * outputs + logical_bytes(args["grad_output"]))
    if args["train"]:
        return int(weights + 2 * outputs + gates * (steps if batch < _MERGED_GATES_BATCH else 1))
    states = _state_bytes(features, size, itemsize)
    return int(weights + gates + outputs + 2 * (steps + 1) * batch * states)


def _matrix_product(result: Tensor, args: dict[str, Any]) -> int:
    return linear_algebra.copied_factors(result, args) + _emulated_sums(result)


def _batch_of_products(result: Tensor, args: dict[str, Any]) -> int:
    """A batch that BLAS cannot read is multiplied one pair of matrices at a time."""
    copies = logical_bytes(*(factor[:1] for factor in linear_algebra.unreadable_factors(args)))
    return copies + _emulated_sums(result[: torch.get_num_threads()])


def _emulated_sums(result: Tensor) -> int:
    """Emulated bfloat16 accumulates in float32: a whole matrix, or one for each thread."""
    is_emulated = result.dtype == torch.bfloat16 and is_onednn_on() and _emulates_bfloat16()
    return 4 * result.numel() if is_emulated else 0


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _product_buffers(result: Tensor, args: dict[str, Any]) -> int:
    """Where half precision is native, each thread packs blocks of the factors to fit its cache."""
    is_native = (_uses_avx512() and not _emulates_bfloat16()) or not _is_x86()
    if result.dtype not in HALF or not (is_onednn_on() and is_native):
        return 0
    small = _FIXED_BUFFER_BYTES + 2 * logical_bytes(result, *tensors_in(args))
    return torch.get_num_threads() * min(small, _LARGEST_BUFFER_BYTES)


def _packed_keys(result: Any, args: dict[str, Any]) -> int:
    """With AMX, attention in half precision may first repack its keys and values for every head."""
    query, key = args["query"], args["key"]
    if query.dtype not in HALF or not (_uses_avx512() and _uses_amx()):
        return 0
    packed = logical_bytes(key, args["value"]) * query.shape[1] // max(key.shape[1], 1)
    return int(packed + torch.get_num_threads() * _FIXED_BUFFER_BYTES)


def _other_convolution(result: Any, args: dict[str, Any]) -> int:
    in_backward, output = "grad_output" in args, args.get("grad_output", result)
    if not _convolves_with_onednn(args):
        # In channels-last, torch's own kernels copy groups and transposed operands back and forth.
        is_dense = args["input"].is_contiguous() and args["weight"].is_contiguous()
        is_copied = not is_dense and (args["transposed"] or args["groups"] > 1)
        return logical_bytes(args["input"], output) if is_copied else 0
    kernels = _kernels_for(output, args)
    if kernels.is_ordinary() and not args["transposed"] and _is_x86():
        return kernels.thread_buffers() if in_backward and max(kernels.stride) > 1 else 0
    return kernels.unforeseen_bytes(in_backward=in_backward)


# torch's own convolutions, which unfold their input into columns and multiply matrices. They take
# the calls that oneDNN does not: small ones, and half precision on most processors.


def _column_bytes(output: Tensor, args: dict[str, Any]) -> int:
    """One group of one sample, unfolded. A plain 1x1 filter needs no unfolding."""
    weight = args["weight"]
    if max(*weight.shape[2:], *args["stride"]) == 1 and not any(args["padding"]):
        return 0
    positions = (args["input"] if args["transposed"] else output).shape[2:]
    return int(math.prod(positions) * logical_bytes(weight[0]))


def _with_groups(columns: int, operands: list[Tensor], results: int, args: dict[str, Any]) -> int:
    """Groups are convolved one at a time, on copies, and their results are then joined."""
    layout, groups = working_format(args["input"], args["weight"]), args["groups"]
    if groups == 1:
        return copied_bytes(layout, *operands, args["weight"]) + columns
    one_group = logical_bytes(*operands) // groups if len(operands[0]) > 1 else 0
    return int(copied_bytes(layout, args["input"]) + max(one_group + columns, results))


def _is_plain_volume(args: dict[str, Any]) -> bool:
    """Its kernel unfolds all the groups of all the samples at once, and has no channels-last."""
    return args["input"].dim() == 5 and max(args["dilation"]) == 1 and not args["transposed"]


def _volume_columns(output: Tensor, args: dict[str, Any]) -> int:
    """With groups, even a 1x1x1 filter has its input unfolded, which is a copy."""
    columns: int = _column_bytes(output, args) * len(output) * args["groups"]
    return columns or (logical_bytes(args["input"]) if args["groups"] > 1 else 0)


def _unfolded_forward(output: Tensor, args: dict[str, Any]) -> int:
    if _is_plain_volume(args):
        return made_contiguous("input", "weight")(output, args) + _volume_columns(output, args)
    is_by_sample = max(args["dilation"]) > 1 and not args["transposed"]
    columns = _column_bytes(output, args) * (1 if is_by_sample else len(output))
    return _with_groups(columns, [args["input"]], logical_bytes(output), args)


def _unfolded_backward(gradients: tuple[Tensor | None, ...], args: dict[str, Any]) -> int:
    incoming = args["grad_output"]
    if _is_plain_volume(args):
        # The input's gradient is folded from columns even where the filter is a single point.
        columns = _volume_columns(incoming, args)
        for_input = columns or logical_bytes(gradients[0])
        for_weight = columns + made_contiguous("input")(gradients, args)
        copies = made_contiguous("grad_output", "weight")(gradients, args)
        return copies + max(for_input, for_weight)
    columns = _column_bytes(incoming, args)
    is_dilated = max(args["dilation"]) > 1
    if not is_dilated and not args["transposed"]:
        columns *= 0 if gradients[1] is None else len(incoming)
    sums_whole_batch = gradients[2] is not None and not is_dilated
    if sums_whole_batch and summed_in_float32(incoming, [0, *range(2, incoming.dim())]):
        columns = max(columns, 4 * incoming.numel() // args["groups"])
    return _with_groups(columns, [incoming, args["input"]], logical_bytes(*gradients), args)


KERNELS: Rules = {"mkldnn_rnn_layer": _lstm_layer}
INTERCEPTORS: Rules = {"mkldnn_rnn_layer": _lstm_by_grad_mode}
SCRATCH: Rules = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "mkldnn_rnn_layer": _lstm_scratch,
    "mkldnn_rnn_layer_backward": _lstm_scratch,
    "mm": _matrix_product,
    "addmm": _matrix_product,
    **dict.fromkeys(linear_algebra.BATCHED_PRODUCTS, _batch_of_products),
}
BOUNDS = {
    **for_ops("convolution convolution_backward", Bound(UNUSUAL_CONVOLUTION, _other_convolution)),
    **dict.fromkeys(
        linear_algebra.SINGLE_PRODUCTS + linear_algebra.BATCHED_PRODUCTS,
        Bound(HALF_PRECISION, _product_buffers),
    ),
    "_scaled_dot_product_flash_attention_for_cpu": Bound(HALF_PRECISION, _packed_keys),
}
