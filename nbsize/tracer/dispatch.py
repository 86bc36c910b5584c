"""The dispatch mode that answers every op with phantoms, and has their storages recorded."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from nbsize.hardware.device import Hardware
from nbsize.introspect import distributed_internals, torch_internals
from nbsize.introspect.stack import came_from_torch, passed_through
from nbsize.introspect.torch_internals import Op
from nbsize.records.errors import RuleError, TraceError
from nbsize.records.limits import MAX_OPS, LimitError
from nbsize.records.trace import Allocation, GradientSum
from nbsize.tracer.collectives import handler_for_collective, has_dtensor_lists, one_at_a_time
from nbsize.tracer.kernels.common import SPARSE_SCRATCH
from nbsize.tracer.kernels.rules import InvalidCall, KernelRules, rule_error, rule_name
from nbsize.tracer.launches.custom_ops import triton_body
from nbsize.tracer.meta_device import is_on_meta, run_on_meta
from nbsize.tracer.op_cache import (
    LIST,
    TENSOR,
    Effect,
    OpCache,
    OpCall,
    Result,
    map_tensors,
    work_out,
)
from nbsize.tracer.phantom import (
    LONGEST_CHAIN,
    LongView,
    Phantom,
    is_dense,
    new_phantom,
    new_storage,
    phantom_over,
    point_at,
)
from nbsize.tracer.quantized_tensors import run_uncached
from nbsize.tracer.real_ops import SPARSE_RULES, run_for_real
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.storage import StorageRecord, Version, Write
from nbsize.tracer.working_memory import WorkingMemory

Handler = Callable[..., Any]

_OPS_PER_CHECK = 256
#: Looked up now, since the name stands for another class during a trace.
_GENERATOR = torch.Generator
#: A tensor remembers the layers that it was computed from, for the ``inputs`` column. One that has
#: more than this, such as a running sum, is said to come from the layer that computed it.
_MOST_SOURCES = 16
#: Their backward adds two tensors itself, which unlike a sum of gradients is never done in place.
_ADD_IN_THEIR_FORMULA = ("VarMean", "StdMean", "Linalg", "Cholesky", "Ormqr", "TriangularSolve")


class _NeedsRealTensors(Exception):
    pass


class Tracer(torch_internals.DispatchMode):
    """``handlers`` take over single ops, as ``handler(tracer, *args, **kwargs)``."""

    def __init__(
        self,
        recorder: Recorder,
        hardware: Hardware,
        rules: KernelRules,
        handlers: dict[Op, Handler],
        cache: OpCache,
        on_progress: Callable[[int], None],
    ) -> None:
        super().__init__()
        self.recorder = recorder
        self.hardware = hardware
        self.rules = rules
        self.op_count = 0
        #: Whether the ``meta`` device is what it is in torch. If not, it is the device being sized.
        self.keeps_meta = False
        #: The count at which the current step began.
        self.step_start = 0
        #: Real tensors that require grad but are not the twin's, with the gradients they had.
        self.outside_tensors: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        #: The first failure of a rule, kept in case the model catches it and carries on.
        self.rule_error: RuleError | None = None
        #: Gives a context in which code that an op runs is told of the GPU, as its caller was.
        self.as_users_code: Callable[[], AbstractContextManager[None]] = nullcontext
        #: If set, it is shown the operands of each op that is recorded.
        self.on_operands: Callable[[list[StorageRecord]], None] | None = None
        self.working_memory = WorkingMemory(recorder, rules)
        self.allowances = self.working_memory.allowances
        # By identity here and in the cache, since an op's own hash is slow.
        self._handlers: dict[int, Handler | None] = {id(op): item for op, item in handlers.items()}
        self._cache = cache
        self._on_progress = on_progress

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for cls in types:
            if (
                cls is not Phantom
                and not issubclass(cls, Phantom)
                and torch_internals.overrides_dispatch(cls)
            ):
                if has_dtensor_lists(func, args):
                    return traced(one_at_a_time, self, func, args, kwargs or {})
                # The subclass goes first, and the ops on its inner tensors come back here.
                return NotImplemented
        if self.recorder.has_ranks and distributed_internals.is_fake_mode_on():
            # DTensor is working out shapes on fake tensors, which take no memory.
            return func(*args, **(kwargs or {}))
        if torch_internals.has_function_mode():
            # In backward the mode is on, and would be asked about every shape that is read here.
            with torch_internals.without_functions():
                return self._dispatch(func, args, kwargs)
        return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: Op, args: Sequence[Any], kwargs: Any) -> Any:
        self.op_count += 1
        if not self.op_count % _OPS_PER_CHECK:
            self.check_in()
        if self.keeps_meta and is_on_meta(func, args, kwargs):
            return run_on_meta(func, args, kwargs or {})
        self.recorder.position.before_op()
        try:
            handler = self._handlers[id(func)]
        except KeyError:
            handler = self._handlers[id(func)] = _default_handler(func)
        if handler is not None:
            return handler(self, *args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace one op, without consulting the handlers."""
        given: list[torch.Tensor] = []
        storages: list[Any] = []
        try:
            signature = self._freeze([*args, *kwargs.values()], given, storages)
        except _NeedsRealTensors:
            return self._run_on_other_layouts(op, args, kwargs)
        key = id(op), signature, tuple(kwargs), torch.get_default_dtype()
        effect = self._cache.get(key)
        if effect is None:
            effect = self._cache[key] = self._work_out(OpCall(op, *key[1:3]))
        if isinstance(effect, Effect):
            return self._apply(effect, given, storages)
        if isinstance(effect, InvalidCall) and op.namespace != "aten":
            # Another library's op has no kernel for the CPU that could give a better message.
            raise copy.copy(effect)
        try:
            result = run_for_real(self.recorder, op, args, kwargs)
        except TraceError:
            if _needs_values(op, effect):
                raise
            # A copy, since a traceback on the cached one would tie the model into a cycle.
            raise copy.copy(effect) from None
        self.working_memory.add_to_last_op(op, result, args, kwargs)
        return result

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Leave out of the trace some ops that a real run lacks. Their values can be replayed."""
        recorder = self.recorder
        was_recording, recorder.is_recording = recorder.is_recording, False
        try:
            yield
        finally:
            recorder.is_recording = was_recording

    def run_rule(self, name: str, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a rule that runs ops on phantoms, telling its own faults from the model's."""
        try:
            return rule(*args, **kwargs)
        except RuntimeError:
            # This is how torch's C++ refuses arguments, and it leaves no frame to tell it by.
            raise
        except Exception as error:
            if came_from_torch(error) or passed_through(error, Tracer.__torch_dispatch__):
                raise
            self.rule_error = rule_error(name, error)
            raise self.rule_error from error

    def restore_outside_tensors(self) -> None:
        """Take back the phantom gradients that backward left on real tensors."""
        for tensor, gradient in self.outside_tensors.values():
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
        self.outside_tensors.clear()

    def _run_on_other_layouts(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = SPARSE_RULES.get(op)
        if rule is not None and is_dense(args[0]) and args[1].is_sparse:
            result = rule(self, *args)
        else:
            result = run_uncached(self.recorder, op, args, kwargs)
        if rule_name(op) in SPARSE_SCRATCH:
            self.working_memory.add_to_last_op(op, result, args, kwargs)
        return result

    def _work_out(self, call: OpCall) -> Effect | Exception:
        try:
            with torch_internals.plain_torch():
                return work_out(call, self.rules)
        except RuleError as error:
            self.rule_error = error
            raise
        except Exception as error:
            return error.with_traceback(None)

    def _freeze(
        self, values: Iterable[Any], given: list[torch.Tensor], storages: list[Any]
    ) -> tuple[Any, ...]:
        """The hashable signature of arguments. Collects their tensors and phantom storages."""
        frozen: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is int or value is None:
                frozen.append(value)
            elif kind is Phantom or isinstance(value, torch.Tensor):
                given.append(value)
                tensor = (
                    value if kind is Phantom or isinstance(value, Phantom) else self._adopt(value)
                )
                storage: Any = tensor.untyped_storage()
                storages.append(storage)
                layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
                frozen.append((TENSOR, layout, storage.record.version.nbytes))
            elif isinstance(value, (list, tuple)):
                frozen.append((LIST, *self._freeze(value, given, storages)))
            elif kind is torch.ScriptObject:
                raise _NeedsRealTensors
            elif kind is _GENERATOR:
                # Dropped, so that the user's is never advanced.
                frozen.append(None)
            else:
                frozen.append((kind, value) if kind in (float, bool, complex) else value)
        return tuple(frozen)

    def _adopt(self, tensor: torch.Tensor) -> Phantom:
        if not is_dense(tensor):
            raise _NeedsRealTensors
        if tensor.requires_grad and id(tensor) not in self.outside_tensors:
            self.outside_tensors[id(tensor)] = tensor, tensor.grad if tensor.is_leaf else None
        return self.recorder.adopt(tensor, from_weights=tensor.requires_grad)

    def _apply(self, effect: Effect, given: list[torch.Tensor], storages: list[Any]) -> Any:
        position = self.recorder.position
        records: list[StorageRecord] = [storage.record for storage in storages]
        if position.phase == "backward" and effect.reads_values:
            self._note_read_by_backward(records)
        if effect.new_storages or effect.written or effect.scratch_bytes:
            self._write(effect, given, records)
        in_forward = position.phase == "forward" and effect.reads_values
        sources = self._sources(given) if in_forward else ()
        if effect.makes_one_tensor:
            only = new_phantom(records[-1], effect.returns.layout)
            if sources:
                only.sources = sources
            return only
        storages += map(new_storage, records[len(given) :])
        for index, result in effect.reshaped:
            if isinstance(given[index], Phantom):
                point_at(given[index], storages[result.storage], result.layout)
        if type(effect.returns) is Result:
            return _made_of(given, storages, sources, effect.returns)
        return map_tensors(
            functools.partial(_made_of, given, storages, sources), effect.returns, Result
        )

    def _note_read_by_backward(self, records: list[StorageRecord]) -> None:
        for record in records:
            if not record.was_read_by_backward:
                record.was_read_by_backward = True
                self.recorder.hold(record.allocation, "saved")

    def _write(
        self,
        effect: Effect,
        given: list[torch.Tensor],
        records: list[StorageRecord],
    ) -> None:
        """Record the op and what it overwrites, and append a record for each new storage."""
        recorder = self.recorder
        spaces = recorder.spaces
        is_placed = spaces.is_in_use and recorder.position.phase != "start"
        residences = spaces.meet(effect, given, records) if is_placed else [None]
        if self.on_operands:
            self.on_operands(records)
        reads, from_weights = [], False
        for record in records if effect.reads_values else ():
            reads.append(record.version)
            from_weights = from_weights or record.version.from_weights
            if record.is_unread:
                recorder.note_read(record)
        if recorder.position.phase == "backward" and recorder.values.placeholder is not None:
            # A job may train plain tensors, which only their gradients show to be weights.
            from_weights = True
        write = Write(effect, reads, self.op_count)
        for index in effect.written:
            old = reads[index]
            records[index].overwrite(Version(old.nbytes, old.dtype, from_weights, write, index))
        # An optimizer works for the layer whose tensors it is given.
        in_optimizer = recorder.position.phase == "optimizer" and bool(records)
        op = recorder.op(effect.name, records[0].layer if in_optimizer else None, effect.flops)
        is_per_tensor = in_optimizer and effect.name.startswith("aten::_foreach")
        if effect.allowance and recorder.is_recording:
            self.allowances[len(recorder.trace.events) - 1] = effect.allowance
        scratch, scratch_bytes = None, effect.scratch_bytes
        if self.working_memory.conjugates and effect.reads_values:
            scratch_bytes += self.working_memory.conjugate_copies(effect.name, given, records)
        if scratch_bytes and recorder.is_recording:
            scratch = recorder.allocate(Allocation(scratch_bytes, op, op.layer, "scratch"))
        for index, (nbytes, dtype, form) in enumerate(effect.new_storages):
            version = Version(nbytes, dtype, from_weights, write, len(records))
            layer = records[index].layer if is_per_tensor else None
            records.append(recorder.new_record(version, op, layer, form))
        if any(residences):
            spaces.add(scratch, residences[0])
            for record, residence in zip(records[len(given) :], itertools.cycle(residences)):
                spaces.settle(record, residence)
        if op.phase == "backward" and not op.in_layer:
            self._note_gradients(effect.name, given, records)
        if scratch is not None:
            recorder.free(scratch)

    def _note_gradients(
        self, name: str, given: list[torch.Tensor], records: list[StorageRecord]
    ) -> None:
        for record in records[len(given) :]:
            # Backward made it, so backward's reading it says nothing.
            record.was_read_by_backward = True
        # A view's base counts as another holder, so autograd would not add into a view.
        if name == "aten::add.Tensor" and not torch_internals.is_view(given[0]):
            first, total = records[0].allocation, records[-1].allocation
            is_formula = torch_internals.running_node_name().startswith(_ADD_IN_THEIR_FORMULA)
            if first is not None and total is not None and not is_formula:
                self.recorder.trace.append(GradientSum(first, total))

    def _sources(self, given: list[torch.Tensor]) -> tuple[str, ...]:
        sources: tuple[str, ...] = ()
        for tensor in given:
            more = tensor.sources if isinstance(tensor, Phantom) else ()
            if more and more is not sources:
                sources = tuple(dict.fromkeys(sources + more)) if sources else more
        return sources if len(sources) <= _MOST_SOURCES else (self.recorder.position.layer,)

    def count_op(self) -> None:
        """For work that is no op of torch's, such as a compiled kernel."""
        self.op_count += 1
        if not self.op_count % _OPS_PER_CHECK:
            self.check_in()

    def check_in(self) -> None:
        """Report progress, and raise if the run is to stop."""
        if self.op_count - self.step_start > MAX_OPS:
            raise LimitError(f"The pass ran more than {MAX_OPS:,} ops without finishing.")
        self._on_progress(self.op_count)


def _made_of(
    given: list[torch.Tensor], storages: list[Any], sources: tuple[str, ...], result: Result
) -> torch.Tensor:
    made: torch.Tensor
    if result.same_as is not None:
        made = given[result.same_as]
    elif result.storage < len(given):
        depth = getattr(given[result.storage], "view_depth", 0) + 1
        cls = Phantom if depth < LONGEST_CHAIN else LongView
        if torch.is_inference_mode_enabled() and not given[result.storage].is_inference():
            # A view shares its base's count of writes, which an inference tensor cannot have.
            with torch.inference_mode(False):
                made = phantom_over(storages[result.storage], result.layout, cls)
        else:
            made = phantom_over(storages[result.storage], result.layout, cls)
        made.view_depth = depth
        storages[result.storage].record.is_looked_at = True
    else:
        made = phantom_over(storages[result.storage], result.layout)
    if sources and isinstance(made, Phantom):
        made.sources, made.returned = sources, False
    return made


def _needs_values(op: Op, complaint: Exception) -> bool:
    tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
    return bool(tagged) or isinstance(complaint, NotImplementedError)


def _default_handler(op: Op) -> Handler | None:
    if op.namespace == "profiler":
        return lambda tracer, *args, **kwargs: op(*args, **kwargs)
    if collective := handler_for_collective(op):
        return collective
    if body := triton_body(op):
        return functools.partial(_run_body, op, body)
    # Autograd normally takes these apart first, but not under inference mode.
    composite = torch_internals.composite_kernel(op)
    return functools.partial(_decompose, op, composite) if composite else None


def _run_body(op: Op, body: Handler, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    try:
        with tracer.as_users_code():
            return traced(body, tracer, *args, **kwargs)
    except TraceError:
        raise
    except Exception:
        # It calls compiled code too. Its fake kernel is left, with an allowance in the margin.
        return tracer.run(op, args, kwargs)


def _decompose(op: Op, composite: Handler, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    # Nested tensors have kernels of their own for such ops.
    if any(isinstance(arg, torch.Tensor) and arg.is_nested for arg in args):
        return tracer.run(op, args, kwargs)
    return traced(composite, tracer, *args, **kwargs)


def traced(function: Callable[..., Any], tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """Trace the ops that ``function`` runs, from inside a handler."""
    with tracer:
        return function(*args, **kwargs)
