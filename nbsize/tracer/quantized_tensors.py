"""Answers torch.ao's kernels at any batch size, by running them on a sample or two of zeros.

They have no meta kernels, their weights are in C++ objects, and a quantized tensor cannot be a
phantom. A large one is given address space that is never touched, and so takes no memory.
"""

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import dtype_name, tensors_in
from nbsize.introspect.torch_internals import Op
from nbsize.libraries.quantization.torch_ao import packed_kernel_scratch
from nbsize.records.trace import Allocation
from nbsize.tracer.kernels.flops import count_flops
from nbsize.tracer.op_cache import map_tensors, written_tensors
from nbsize.tracer.phantom import phantom_over
from nbsize.tracer.real_ops import run_for_real
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.storage import Version
from nbsize.tracer.values.reads import ASSUMED_VALUES

#: Ops whose meta kernels return a tensor that is not quantized.
QUANTIZING_OPS = ("quantize_per_tensor", "quantize_per_tensor.tensor_qparams")

_METADATA_OPS = ("q_", "qscheme", "_unsafe_view")
_RECURRENT_OPS = ("aten::quantized_lstm.input", "aten::quantized_gru.input")
#: Linux's MAP_NORESERVE, without which a mapping may not be larger than the machine's memory.
_UNRESERVED = 0x4000

Sizes = Sequence[int]
#: A result's dtype and quantization, with the shape and strides it has at full size.
Prediction = tuple[torch.Tensor, Sizes, Sizes]


class _UntouchedStorage(torch.UntypedStorage):
    """Address space of a result's full size, which no kernel has written."""


def run_uncached(recorder: Recorder, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace an op that takes or makes something other than dense tensors."""
    name = op.overloadpacket.__name__
    inputs = tensors_in([args, kwargs])
    untouched = [tensor for tensor in inputs if _is_untouched(tensor)]
    is_ours = untouched or op.namespace == "quantized" or name.startswith("quantize")
    if not is_ours or not inputs or op.is_view or name.startswith(_METADATA_OPS):
        return run_for_real(recorder, op, args, kwargs)
    written = list(written_tensors(op, args, kwargs))
    if untouched and len(written) == 1 and written[0] is untouched[0]:
        if name.endswith("_") and torch.Tag.inplace_view not in op.tags:
            return untouched[0]
    elif not written and (predictions := _predict(op, args, kwargs, inputs[0])):
        return _allocate(recorder, op, args, kwargs, predictions)
    if untouched:
        recorder.trace.assume(ASSUMED_VALUES)
        recorder.values.spend(sum(tensor.numel() for tensor in untouched))
    return run_for_real(recorder, op, args, kwargs)


def _predict(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], first: torch.Tensor
) -> list[Prediction]:
    """Empty if the op's results do not follow from a small run."""
    if not first.dim() or not first.numel():
        return []
    if op.name() in _RECURRENT_OPS:
        return _recurrent(torch_internals.named_arguments(op, args, kwargs))
    if op.namespace == "quantized" and op.overloadpacket.__name__.startswith("linear"):
        rows = first.shape[:-1]
        result = _sample(op, args, kwargs, first, lambda shape: (*[1] * len(rows), shape[-1]))
        return [] if result is None else [_contiguous(result, (*rows, result.shape[-1]))]
    batch = len(first)
    results = [
        _sample(op, args, kwargs, first, lambda shape, size=size: (size, *shape[1:]))  # type: ignore[misc]
        for size in ([batch] if batch <= 2 else [1, 2])
    ]
    one, last = results[0], results[-1]
    if one is None or last is None:
        return []
    if batch <= 2:
        return [(last, last.shape, last.stride())]
    if (
        last.dim()
        and last.shape == (2 * len(one), *one.shape[1:])
        and last.stride(0) == max(last.stride())
    ):
        return [(last, (batch * len(one), *one.shape[1:]), last.stride())]
    return []


def _sample(
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    first: torch.Tensor,
    shrink: Callable[[Sizes], Sizes],
) -> torch.Tensor | None:
    """The op's result when the arguments that share the first one's batch are shrunk."""

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        shape: Sizes = tensor.shape
        if tensor.dim() == first.dim() and shape[0] == first.shape[0]:
            shape = shrink(shape)
        # Ones serve as scales and variances, and zeros as indices.
        made = torch.full(shape, int(tensor.is_floating_point()), dtype=_plain_dtype(tensor))
        if tensor.is_quantized:
            made = torch.quantize_per_tensor(
                made, tensor.q_scale(), tensor.q_zero_point(), tensor.dtype
            )
        is_channels_last = tensor.dim() == 4 and tensor.is_contiguous(
            memory_format=torch.channels_last
        )
        return made.contiguous(memory_format=torch.channels_last) if is_channels_last else made

    with torch_internals.plain_torch():
        try:
            small_kwargs = {key: map_tensors(stand_in, value) for key, value in kwargs.items()}
            result = op(*map_tensors(stand_in, args), **small_kwargs)
        except (RuntimeError, IndexError):
            # Sizes among its arguments may no longer fit. If the call is wrong, it fails again.
            return None
        if not isinstance(result, torch.Tensor):
            return None
        return (
            None if result.is_quantized and result.qscheme() != torch.per_tensor_affine else result
        )


def _recurrent(arguments: dict[str, Any]) -> list[Prediction]:
    states, sequence = tensors_in(arguments["hx"]), arguments["input"]
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    shapes = [(*sequence.shape[:2], width), *(state.shape for state in states)]
    return [_contiguous(sequence, shape) for shape in shapes]


def _contiguous(like: torch.Tensor, shape: Sizes) -> Prediction:
    return like, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _allocate(
    recorder: Recorder,
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    predictions: list[Prediction],
) -> Any:
    with torch_internals.plain_torch():
        first = torch.empty(predictions[0][1], device="meta")
        flops = count_flops(op, first, args, kwargs)
    recorded = recorder.op(op.name(), flops=flops)
    results = []
    for like, shape, strides in predictions:
        nbytes = math.prod(shape) * like.element_size()
        if like.is_quantized:
            result = _untouched(like, shape, strides, nbytes)
            torch_internals.change_class(result.untyped_storage(), _UntouchedStorage)
            recorder.allocate_real(result, recorded)
        else:
            form = tuple(shape), dtype_name(like.dtype)
            storage = recorder.new_storage(Version(nbytes, like.dtype, True, None), recorded, form)
            result = phantom_over(storage, (shape, strides, 0, like.dtype))
        results.append(result)
    named = torch_internals.named_arguments(op, args, kwargs)
    if recorder.is_recording and (scratch := packed_kernel_scratch(op, results[0], named)):
        recorder.free(recorder.allocate(Allocation(scratch, recorded, recorded.layer, "scratch")))
    return results[0] if len(results) == 1 else tuple(results)


def _untouched(like: torch.Tensor, shape: Sizes, strides: Sizes, nbytes: int) -> torch.Tensor:
    if sys.platform == "linux":
        pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | _UNRESERVED)
    else:
        pages = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
    with torch_internals.plain_torch():
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return torch.empty_quantized([0], like).set_(storage, 0, shape, strides)


def _is_untouched(tensor: torch.Tensor) -> bool:
    return tensor.is_quantized and isinstance(tensor.untyped_storage(), _UntouchedStorage)


def _plain_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_quantized else tensor.dtype
