"""``LSTMCell`` and ``GRUCell``, which on CUDA are two products and one fused kernel.

Backward keeps both products and the kernel's workspace, which is more than the CPU's ops keep.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from nbsize.introspect.private_api import private_op
from nbsize.introspect.spare_key import Redispatch
from nbsize.introspect.torch_internals import Op
from nbsize.tracer.kernels.rules import InvalidCall, Rules

_LSTM_GATES, _GRU_GATES = 4, 3
#: Values for each unit. The LSTM's workspace has its gates.
_GRU_WORKSPACE = 5


def _lstm_cell(
    proceed: Redispatch, tokens: Tensor, states: list[Tensor], *weights: Tensor
) -> tuple[Tensor, Tensor]:
    hidden, memory = states
    gates = F.linear(tokens, weights[0]), F.linear(hidden, weights[1])
    hidden, memory, _ = private_op("_thnn_fused_lstm_cell")(*gates, memory, *weights[2:])
    return hidden, memory


def _gru_cell(proceed: Redispatch, tokens: Tensor, hidden: Tensor, *weights: Tensor) -> Any:
    gates = F.linear(tokens, weights[0]), F.linear(hidden, weights[1])
    return private_op("_thnn_fused_gru_cell")(*gates, hidden, *weights[2:])[0]


def _fused_lstm(
    op: Op, from_input: Tensor, from_hidden: Tensor, memory: Tensor, *biases: Any
) -> tuple[Tensor, ...]:
    _check(_LSTM_GATES, from_input, from_hidden, memory)
    return tuple(item.new_empty(item.shape) for item in (memory, memory, from_input))


def _fused_gru(
    op: Op, from_input: Tensor, from_hidden: Tensor, hidden: Tensor, *biases: Any
) -> tuple[Tensor, Tensor]:
    _check(_GRU_GATES, from_input, from_hidden, hidden)
    batch, units = hidden.shape
    return hidden.new_empty((batch, units)), hidden.new_empty((batch, _GRU_WORKSPACE * units))


def _check(gates: int, from_input: Tensor, from_hidden: Tensor, state: Tensor) -> None:
    batch, width = from_input.shape
    if from_hidden.shape != from_input.shape or state.shape != (batch, width // gates):
        raise InvalidCall(f"Each state of the cell must have the shape {(batch, width // gates)}.")


def _fused_gru_backward(
    op: Op, incoming: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    batch, units = incoming.shape
    gates = [incoming.new_empty((batch, _GRU_GATES * units)) for _ in range(2)]
    biases = [incoming.new_empty(_GRU_GATES * units) if has_bias else None for _ in range(2)]
    return *gates, incoming.new_empty((batch, units)), *biases


INTERCEPTORS: Rules = {"lstm_cell": _lstm_cell, "gru_cell": _gru_cell}
#: torch has no meta kernel for the GRU's, and that for the LSTM's fails without biases.
KERNELS: Rules = {
    "_thnn_fused_lstm_cell": _fused_lstm,
    "_thnn_fused_gru_cell": _fused_gru,
    "_thnn_fused_gru_cell_backward": _fused_gru_backward,
}
