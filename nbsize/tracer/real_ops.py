"""Runs, on real copies, the ops that shapes alone cannot answer.

These are ops whose result depends on values, ops without a meta kernel, and ops on sparse,
quantized or nested tensors, which have no weightless form and stay real throughout a trace.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import stored_parts, tensors_in
from nbsize.introspect.torch_internals import Op
from nbsize.records.trace import OpRecord
from nbsize.tracer.kernels.flops import count_flops
from nbsize.tracer.op_cache import (
    form_of,
    layout_of,
    map_tensors,
    storage_key,
    view_of,
    written_tensors,
)
from nbsize.tracer.phantom import is_dense, phantom_over
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.storage import Version, record_of
from nbsize.tracer.values.replay import may_write_undeclared, run_seeded


def run_for_real(recorder: Recorder, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    inputs = tensors_in([args, kwargs])
    dense = [tensor for tensor in inputs if is_dense(tensor)]
    phantoms = [recorder.adopt(tensor) for tensor in dense]
    residence = recorder.spaces.shared_by([record_of(phantom) for phantom in phantoms])
    for phantom in phantoms:
        recorder.note_read(record_of(phantom))
    reals = dict(zip(map(id, dense), recorder.values.read_all(phantoms), strict=True))
    written = {id(tensor) for tensor in written_tensors(op, args, kwargs)}
    from_weights = len(dense) < len(inputs) or any(
        record_of(item).version.from_weights for item in phantoms
    )

    def real(value: Any) -> Any:
        return map_tensors(lambda tensor: reals.get(id(tensor), tensor), value)

    with torch_internals.plain_torch():
        changed = set(reals) if may_write_undeclared(op) else written & reals.keys()
        for key in changed:
            reals[key] = view_of(reals[key].untyped_storage().clone(), layout_of(reals[key]))
        real_args, real_kwargs = real(args), {key: real(item) for key, item in kwargs.items()}
        returned = run_seeded(op, real_args, real_kwargs)
        flops = count_flops(op, returned, real_args, real_kwargs)
        # Results over these storages are views, and allocate nothing.
        known = {
            storage_key(reals[id(tensor)]): phantom.untyped_storage()
            for tensor, phantom in zip(dense, phantoms, strict=True)
        }
        held = {storage_key(part) for item in inputs if not is_dense(item) for part in _parts(item)}
    for tensor, phantom in zip(dense, phantoms, strict=True):
        if id(tensor) in written:
            record_of(phantom).overwrite(_version(reals[id(tensor)], from_weights))
    originals = {id(real(tensor)): tensor for tensor in inputs if id(tensor) in written}
    recorded = recorder.op(op.name(), flops=flops)

    def adopt(result: torch.Tensor) -> torch.Tensor:
        if id(result) in originals:
            return originals[id(result)]
        if not is_dense(result):
            is_gradient = result.is_sparse and recorded.phase == "backward"
            if is_gradient and any(storage_key(part) in known for part in _parts(result)):
                # It outlives the phantoms that it was built over, and so needs memory of its own.
                with torch_internals.plain_torch():
                    result = result.clone()
            record_real(recorder, result, recorded, held | known.keys())
            return result
        if storage_key(result) in held:
            return recorder.adopt(result, from_weights=True)
        if storage_key(result) not in known:
            version = _version(result, from_weights)
            recorder.values.spend(version.nbytes)
            storage = recorder.new_storage(version, recorded, form_of(result), residence)
            known[storage_key(result)] = storage
        return phantom_over(known[storage_key(result)], layout_of(result))

    return map_tensors(adopt, returned)


def record_real(recorder: Recorder, tensor: torch.Tensor, op: OpRecord, held: set[int]) -> None:
    """Record the storages of a tensor that stays real, other than those ``held`` already."""
    for part in _parts(tensor):
        if storage_key(part) not in held and recorder.is_recording:
            recorder.values.spend(part.untyped_storage().nbytes())
            recorder.allocate_real(part, op)


def real_allocations(recorder: Recorder, tensor: torch.Tensor) -> list[int | None]:
    """The positions in the trace of what ``record_real`` recorded for a tensor."""
    if is_dense(tensor):
        return []
    return [recorder.real_allocation(part.untyped_storage()) for part in _parts(tensor)]


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    with torch_internals.plain_torch():
        return [part for _, part in stored_parts(tensor) if part.layout == torch.strided]


def _version(real: torch.Tensor, from_weights: bool) -> Version:
    storage = real.untyped_storage()
    version = Version(storage.nbytes(), real.dtype, from_weights, None)
    version.data = storage
    return version


# An optimizer combines a dense tensor with a sparse one when it updates a sparse embedding. To run
# such an op for real would need the whole dense table, so these rules stand in for it.

aten = torch.ops.aten


class _Tracing(Protocol):
    recorder: Recorder

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


def _update_in_place(tracer: _Tracing, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
    record = record_of(tracer.recorder.adopt(dense))
    tracer.recorder.note_read(record)
    record.forget_values()
    return dense


def _update_a_copy(tracer: _Tracing, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
    return _update_in_place(tracer, tracer.run(aten.clone.default, (dense,), {}), sparse)


def _select_rows(tracer: _Tracing, dense: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The result has the mask's indices. Its values decide no allocation, so any will do."""
    with torch_internals.plain_torch():
        result = mask.detach().to(dense.dtype, copy=True)
    record_real(tracer.recorder, result, tracer.recorder.op("aten::sparse_mask"), set())
    return result


SPARSE_RULES: dict[Any, Callable[..., torch.Tensor]] = {
    aten.add_.Tensor: _update_in_place,
    aten.sub_.Tensor: _update_in_place,
    aten.add.Tensor: _update_a_copy,
    aten.sub.Tensor: _update_a_copy,
    aten.sparse_mask.default: _select_rows,
}
