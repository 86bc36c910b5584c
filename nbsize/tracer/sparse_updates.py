"""Ops of a dense tensor with a sparse one, which an optimizer runs for a sparse embedding.

Sparse tensors stay real, and running these for real would need the whole dense table as well.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from nbsize.introspect import torch_internals
from nbsize.tracer.real_ops import record_real
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.storage import record_of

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
