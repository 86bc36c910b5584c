"""Answers the ops that talk to other processes, so that none of them ever runs.

Every other rank is taken to hold the same values as this one. Each collective is then a few local
ops, and a step that reads a gathered length or a reduced count gets a sensible one.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbsize.introspect import distributed_internals, torch_internals
from nbsize.introspect.distributed_internals import group_size
from nbsize.introspect.patching import diverted
from nbsize.introspect.tensors import logical_bytes, tensors_in
from nbsize.introspect.torch_internals import Op
from nbsize.records.trace import Allocation
from nbsize.records.units import round_up
from nbsize.tracer.phantom import Phantom, alias, records_in
from nbsize.tracer.recorder import Recorder

if TYPE_CHECKING:
    from nbsize.tracer.dispatch import Tracer

Arguments = dict[str, Any]

_NAMESPACES = ("_dtensor", "symm_mem")


def handler_for_collective(op: Op) -> Callable[..., Any] | None:
    """The handler of a collective or of FSDP's copies around one, and None for any other op."""
    if op.namespace == "fsdp":
        copy = _FSDP_COPIES.get(op.overloadpacket.__name__)
        return functools.partial(_by_name, op, copy) if copy else None
    if op.namespace == "c10d":
        return functools.partial(_in_place, op)
    if "c10d" in op.namespace or op.namespace in _NAMESPACES:
        return functools.partial(_functional, op)
    return None


def _by_name(op: Op, rule: Callable[..., Any], tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
    return rule(tracer, torch_internals.named_arguments(op, args, kwargs))


def _forget_values(tensors: list[Tensor]) -> None:
    for record in (record for tensor in tensors for record in records_in(tensor)):
        record.forget_values()


def _note_reads(tracer: "Tracer", tensors: list[Tensor]) -> None:
    for record in (record for tensor in tensors for record in records_in(tensor)):
        tracer.recorder.note_read(record)


def _hold_for_a_moment(tracer: "Tracer", name: str, nbytes: int) -> None:
    recorder = tracer.recorder
    if nbytes and recorder.is_recording:
        op = recorder.op(name, flops=0)
        recorder.free(recorder.allocate(Allocation(nbytes, op, op.layer, "communication")))


# The ops behind `dist.all_reduce` and the like, which write into tensors that they are given.


def _in_place(op: Op, tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
    named = torch_internals.named_arguments(op, args, kwargs)
    name = op.overloadpacket.__name__.strip("_")
    size = group_size(named["process_group"]) if "process_group" in named else 1
    tracer.recorder.has_collectives = True
    _note_reads(tracer, tensors_in(args[:2]))
    if name in ("allgather", "reduce_scatter") and tracer.hardware.family.has_nccl:
        # Given a list of tensors, NCCL works in one flat copy of them.
        listed = tensors_in(args[0] if name == "allgather" else args[1])
        _hold_for_a_moment(tracer, op.name(), logical_bytes(*listed))
    outputs, inputs = tensors_in(args[0]), tensors_in(args[1:2])
    is_sum = "reduce_op" in named and distributed_internals.is_sum(named["reduce_op"])
    if name.startswith("recv"):
        _forget_values(outputs)
    elif all(isinstance(item, Phantom) for item in outputs):
        with tracer:
            _copy_across(outputs, inputs)
            for output in outputs if is_sum else []:
                _sum_over_ranks(output, size)
    results = [
        distributed_internals.finished_work() if kind.endswith("Work") else args[0]
        for kind in torch_internals.result_types(op)
    ]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _copy_across(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """A larger output gets the input once for each rank, and a smaller one the first part of it."""
    if not inputs:
        return
    for index, output in enumerate(outputs):
        source = inputs[index % len(inputs)]
        wanted, given = output.numel(), source.numel()
        if not (wanted and given and output.is_contiguous() and source.is_contiguous()):
            _forget_values([output])
        elif wanted <= given:
            output.view(-1).copy_(source.view(-1)[:wanted])
        elif wanted % given or records_in(output) == records_in(source):
            _forget_values([output])
        else:
            output.view(-1, given).copy_(source.view(-1))


def _sum_over_ranks(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.dtype == torch.bool else tensor.mul_(size)


# The ops behind DTensor and `_functional_collectives`, which return their results.


def _functional(op: Op, tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        return alias(args[0], Phantom) if isinstance(args[0], Phantom) else args[0]
    recorder = tracer.recorder
    recorder.has_collectives = True
    start = len(recorder.trace.events)
    rule = _FUNCTIONAL.get(name) if "_c10d" in op.namespace else None
    if rule is None:
        # Its meta kernel gives the shapes. A result without a history can never be replayed.
        result = tracer.run(op, args, kwargs)
        _forget_values(tensors_in(result))
    else:
        with tracer:
            result = rule(args[0], torch_internals.named_arguments(op, args, kwargs))
    for record in (record for tensor in tensors_in(result) for record in records_in(tensor)):
        if record.allocation is not None and record.allocation >= start:
            recorder.hold(record.allocation, "communication")
    return result


def _reduced(tensor: Tensor, named: Arguments) -> Tensor:
    is_sum = distributed_internals.is_sum(named["reduce_op"])
    return _sum_over_ranks(tensor, group_size(named["group_name"])) if is_sum else tensor


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _gathered(tensor: Tensor, named: Arguments) -> Tensor:
    source = torch.atleast_1d(tensor.contiguous())
    gathered: Tensor = source.new_empty((named["group_size"] * len(source), *source.shape[1:]))
    _copy_across([gathered], [source])
    return gathered


def _scattered(tensor: Tensor, named: Arguments) -> Tensor:
    source = tensor.contiguous()
    return _reduced(_dense_copy(source[: len(source) // named["group_size"]]), named)


_FUNCTIONAL: dict[str, Callable[[Tensor, Arguments], Tensor]] = {
    "all_reduce": lambda tensor, named: _reduced(_dense_copy(tensor), named),
    "all_reduce_": _reduced,
    "all_gather_into_tensor": _gathered,
    "reduce_scatter_tensor": _scattered,
    "broadcast": lambda tensor, named: _dense_copy(tensor),
    "broadcast_": lambda tensor, named: tensor,
}


# FSDP's copies into and out of its flat buffers. Their schemas do not tell all that they write.


def _copy_in(tracer: "Tracer", named: Arguments) -> tuple[Tensor, Tensor]:
    output, count = named["all_gather_output"], named["all_gather_input_numel"]
    _note_reads(tracer, named["all_gather_inputs"])
    _forget_values([output])
    with tracer:
        return output.narrow(0, count * named["rank"], count), output


def _copy_out(tracer: "Tracer", named: Arguments) -> None:
    _forget_values(named["out"])


def _chunk_cat(tracer: "Tracer", named: Arguments) -> None:
    """CUDA has one kernel for this. Elsewhere each gradient that does not divide is padded."""
    tensors, count = named["tensors"], named["num_chunks"]
    if not (tracer.hardware.is_cuda and all(item.is_contiguous() for item in tensors)):
        padded = sum(
            round_up(len(item), count) * math.prod(item.shape[1:]) * item.element_size()
            for item in tensors
            if len(item) % count or not item.is_contiguous()
        )
        _hold_for_a_moment(tracer, "fsdp::chunk_cat", padded)
    _forget_values([named["out"]])


_FSDP_COPIES: dict[str, Callable[["Tracer", Arguments], Any]] = {
    "all_gather_copy_in": _copy_in,
    "split_with_sizes_copy": _copy_out,
    "chunk_cat": _chunk_cat,
}


# DTensor and FSDP, beyond their collectives.

_LIST_OPS = ("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd")


def has_dtensor_lists(op: Op, args: Sequence[Any]) -> bool:
    first = args[0] if args else None
    return (
        isinstance(first, list | tuple)
        and len(first) > 1
        and distributed_internals.is_dtensor(first[0])
        and op.name().startswith(_LIST_OPS)
        # One tensor of scalars would have to be taken apart too.
        and not (op.name().endswith(".Tensor") and "scalars" in torch_internals.argument_names(op))
    )


def one_at_a_time(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a ``foreach`` op on DTensors one tensor at a time, which takes the same memory.

    DTensor plans such an op in time that is quadratic in the lists' length, and never reuses the
    plan. A model has few distinct shapes, so nearly all plans for single tensors are cached.
    """
    count = len(args[0])

    def part(value: Any, index: int) -> Any:
        is_per_tensor = isinstance(value, list | tuple) and len(value) == count
        return value[index : index + 1] if is_per_tensor else value

    # DTensor gets at least the first, so that it can refuse an op that it does not know.
    through_dtensor = 1 if op.overloadpacket.__name__.endswith("_") and not kwargs else count
    results = []
    for index in range(count):
        own = [part(item, index) for item in args]
        own = own if index < through_dtensor else _on_local_parts(own)
        results.append(op(*own, **{name: part(item, index) for name, item in kwargs.items()}))
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _on_local_parts(args: list[Any]) -> list[Any]:
    """DTensor would only pass an elementwise op on to its parts, if all are split in one way."""
    first, parts = args[0][0], []
    for value in args:
        is_list = isinstance(value, list | tuple)
        item = value[0] if is_list else value
        if not isinstance(item, Tensor):
            parts.append(value)
        elif is_list and _are_split_alike(item, first):
            parts.append([distributed_internals.local_part(item)])
        else:
            return args
    return parts


def _are_split_alike(tensor: Any, other: Any) -> bool:
    return (
        distributed_internals.is_dtensor(tensor)
        and tensor.device_mesh == other.device_mesh
        and tensor.placements == other.placements
        and tensor.shape == other.shape
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def following_streams(recorder: Recorder) -> AbstractContextManager[None]:
    """Record which of FSDP's streams each op runs on, since each has its own allocator pools.

    FSDP sees phantoms on the CPU, so it uses ``torch.cpu``'s streams where it would use CUDA's.
    """
    numbers: dict[object, int] = {torch.cpu.current_stream(): 0}

    @contextmanager
    def running_on(original: object, stream: object) -> Iterator[None]:
        before, recorder.stream = recorder.stream, numbers.setdefault(stream, len(numbers))
        try:
            yield
        finally:
            recorder.stream = before

    return diverted(torch.cpu, "stream", running_on)
