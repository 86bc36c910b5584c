"""Ops that the tracer cannot answer from its cache, on any device."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.private_api import private_op
from nbsize.introspect.stack import is_called_by
from nbsize.introspect.torch_internals import Op
from nbsize.tracer.dispatch import Handler, Tracer, traced
from nbsize.tracer.kernels.rules import KernelRules, TraceAccess
from nbsize.tracer.op_cache import form_of, layout_of
from nbsize.tracer.phantom import Phantom, is_dense, new_phantom, phantom_over, point_at
from nbsize.tracer.quantized_tensors import QUANTIZING_OPS, run_uncached
from nbsize.tracer.spaces import Residence
from nbsize.tracer.storage import PhantomStorage, Version, record_of
from nbsize.tracer.values.replay import TooLargeError

aten = torch.ops.aten

_MOST_CHECKED_INDICES = 2**20
#: Their results are as long as the input has distinct values.
_UNIQUE_OPS = (
    private_op("_unique.default"),
    private_op("_unique2.default"),
    aten.unique_consecutive.default,
    aten.unique_dim.default,
    aten.unique_dim_consecutive.default,
)
ALL_DISTINCT = (
    "The input of torch.unique is too large for nbsize to compute, so it assumes that all the "
    "values are distinct, which takes the most memory."
)


def handlers_for(rules: KernelRules, as_layer: Callable[..., Any]) -> dict[Op, Handler]:
    handlers: dict[Op, Handler] = {
        aten.lift_fresh.default: _lift_fresh,
        aten.ones_like.default: _ones_like,
        private_op("_local_scalar_dense.default"): _item,
        private_op("_is_all_true.default"): _passes_validation,
        aten.index.Tensor: _index,
        aten.nonzero.default: _nonzero,
        private_op("_ctc_loss.Tensor"): _ctc_loss,
        private_op("_amp_foreach_non_finite_check_and_unscale_.default"): _finds_no_overflow,
        aten.masked_select.default: functools.partial(traced, _masked_select),
        aten.embedding.default: _embedding,
        private_op("_conj.default"): _conjugate,
        aten.set_.source_Storage: _set_storage,
        aten.set_.source_Storage_storage_offset: _set_storage,
    }
    handlers |= {op: functools.partial(_unique, op) for op in _UNIQUE_OPS}
    for quantize in filter(None, map(torch_internals.find_op, QUANTIZING_OPS)):
        handlers[quantize] = functools.partial(_uncached, quantize)
    for name, rule in rules.expansions.items():
        if op := torch_internals.find_op(name):
            handlers[op] = functools.partial(_expand, op, rule, as_layer)
    return handlers


def _expand(
    op: Op,
    rule: Callable[..., Any],
    as_layer: Callable[..., Any],
    tracer: Tracer,
    *args: Any,
    **kwargs: Any,
) -> Any:
    named = torch_internals.named_arguments(op, args, kwargs)
    recorder = tracer.recorder

    def peek(tensor: torch.Tensor) -> torch.Tensor | None:
        return recorder.values.peek(recorder.adopt(tensor))

    tracing = TraceAccess(as_layer, peek, tracer.unrecorded, recorder.trace.assume)
    with tracer:
        result = tracer.run_rule(op.name(), rule, tracing, named)
    return tracer.run(op, args, kwargs) if result is NotImplemented else result


def _uncached(op: Op, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return run_uncached(tracer.recorder, op, args, kwargs)


def _lift_fresh(tracer: Tracer, tensor: torch.Tensor) -> torch.Tensor:
    """``torch.tensor(...)`` has made a real tensor already, and announces it with this op."""
    recorder = tracer.recorder
    if isinstance(tensor, Phantom) or not is_dense(tensor):
        return tensor
    real = tensor.untyped_storage()
    # `from_numpy` announces itself too, though its memory is NumPy's.
    if not recorder.spaces.has_host and not real.resizable():
        borrowed = recorder.adopt(tensor)
        record_of(borrowed).unregistered_bytes = 0
        return borrowed
    version = Version(real.nbytes(), tensor.dtype, tensor.is_meta, None)
    version.data = None if tensor.is_meta else real
    # Optimizers keep their step counters on the host.
    is_counter = recorder.position.phase == "optimizer" and tensor.dim() == 0
    usual = Residence("default") if is_counter or not real.resizable() else None
    op = recorder.op("tensor")
    record = recorder.new_record(version, op, form=form_of(tensor))
    recorder.spaces.settle(record, recorder.spaces.destination(usual))
    return new_phantom(record, layout_of(tensor))


def _ones_like(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    if is_called_by(torch_internals.SEEDS_BACKWARD, sys._getframe()):
        tracer.recorder.position.before_seed_gradient()
    return tracer.run(aten.ones_like.default, args, kwargs)


def _item(tracer: Tracer, tensor: torch.Tensor) -> Any:
    if isinstance(tensor, Phantom):
        tensor = tracer.recorder.read(tensor)
    elif is_dense(tensor):
        tensor = tracer.recorder.read(tracer.recorder.adopt(tensor))
    with torch_internals.plain_torch():
        return tensor.item()


def _passes_validation(tracer: Tracer, tensor: torch.Tensor) -> Any:
    """Distributions validate their arguments with this op, and assumed values would fail."""
    return traced(tensor.new_ones, tracer, ())


def _index(tracer: Tracer, tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    """Turn masks into positions, as the kernel does, so that only the masks' values are needed."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
            continue
        covered = tensor.shape[len(positions) : len(positions) + index.dim()]
        if index.shape != covered:
            raise IndexError(
                f"A mask of shape {tuple(index.shape)} cannot index dimensions {tuple(covered)}."
            )
        with tracer:
            positions += index.nonzero().unbind(1)
    return tracer.run(aten.index.Tensor, (tensor, positions), {})


def _nonzero(tracer: Tracer, tensor: torch.Tensor) -> Any:
    try:
        return tracer.run(aten.nonzero.default, (tensor,), {})
    except TooLargeError:
        share = tracer.recorder.values.share_of_nonzero(tracer.recorder.adopt(tensor))
        if share is None:
            raise
    count, op = round(share * tensor.numel()), tracer.recorder.op("aten::nonzero")
    version = Version(count * tensor.dim() * torch.long.itemsize, torch.long, True, None)
    layout = (count, tensor.dim()), (1, count), 0, torch.long
    return phantom_over(tracer.recorder.new_storage(version, op, (layout[0], "int64")), layout)


def _ctc_loss(tracer: Tracer, scores: Any, targets: Any, *args: Any) -> Any:
    """Read the lengths, since the loss's memory depends on the longest target."""
    real = tracer.recorder.values.read_all([tracer.recorder.adopt(item) for item in args[:2]])
    with torch_internals.plain_torch():
        lengths = [item.flatten().tolist() for item in real]
    return tracer.run(private_op("_ctc_loss.default"), (scores, targets, *lengths, *args[2:]), {})


def _finds_no_overflow(tracer: Tracer, *args: Any) -> None:
    """After an overflow GradScaler would skip the optimizer, which must be sized."""


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    tensor, mask = torch.broadcast_tensors(*torch.atleast_1d(tensor, mask))
    return aten.index.Tensor(tensor, [mask])


def _conjugate(tracer: Tracer, tensor: torch.Tensor) -> Any:
    with tracer.unrecorded():
        conjugate = tracer.run(private_op("_conj_physical.default"), (tensor,), {})
    tracer.working_memory.conjugates[record_of(conjugate)] = tensor.untyped_storage()
    return conjugate


def _embedding(tracer: Tracer, weight: torch.Tensor, ids: torch.Tensor, *args: Any) -> Any:
    """Check known ids, so that a sequence past the position table fails as it would for real."""
    result = tracer.run(aten.embedding.default, (weight, ids, *args), {})
    checkable = isinstance(ids, Phantom) and 0 < ids.numel() <= _MOST_CHECKED_INDICES
    if checkable and (real := tracer.recorder.values.peek(ids)) is not None:
        with torch_internals.plain_torch():
            lowest, highest = int(real.min()), int(real.max())
        if lowest < 0 or highest >= len(weight):
            wrong = lowest if lowest < 0 else highest
            raise IndexError(f"Index {wrong} is outside an embedding of {len(weight)} rows.")
    return result


def _set_storage(tracer: Tracer, tensor: torch.Tensor, storage: Any, *layout: Any) -> torch.Tensor:
    if not isinstance(storage, PhantomStorage):
        with torch_internals.plain_torch():
            real = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        storage = tracer.recorder.adopt(real).untyped_storage()
        # This is how `torch.load` hands over what it has read.
        tracer.recorder.note_read(storage.record)
    offset, shape, *strides = layout or (0, [storage.nbytes() // tensor.element_size()])
    point_at(tensor, storage, (shape, strides[0] if strides else [], offset, tensor.dtype))
    return tensor


def _unique(op: Op, tracer: Tracer, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    named = torch_internals.named_arguments(op, args, kwargs)
    try:
        results: tuple[torch.Tensor, ...] = tracer.run(op, args, kwargs)
    except TooLargeError:
        tracer.recorder.trace.assume(ALL_DISTINCT)
        with tracer:
            results = _all_distinct(named)[: len(torch_internals.result_types(op))]
        tracer.recorder.op(op.name())
        tracer.working_memory.add_to_last_op(op, results, args, kwargs)
    if not tracer.hardware.is_cuda or named.get("dim") is not None:
        return results
    with tracer:
        return tuple(_in_room_for(named["self"].numel(), item) for item in results)


def _all_distinct(args: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    values, dim = args["self"], args.get("dim")
    shape = values.shape if dim is None else values.shape[dim : dim + 1 or None]
    copy = values.clone(memory_format=torch.contiguous_format)
    has_inverse, has_counts = args["return_inverse"], args.get("return_counts")
    return (
        copy.flatten() if dim is None else copy,
        torch.arange(shape.numel()).view(shape) if has_inverse else torch.arange(0),
        torch.ones(shape.numel() if has_counts else 0, dtype=torch.long),
    )


def _in_room_for(count: int, result: torch.Tensor) -> torch.Tensor:
    """CUDA's kernel allocates for ``count`` distinct values, and never gives the rest back."""
    if not 0 < result.numel() < count:
        return result
    return result.new_empty(count)[: len(result)].copy_(result)
