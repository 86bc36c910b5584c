"""Runs a workload on a twin of phantoms inside ``tracer.capture``, announcing layers and steps."""

import functools
import gc
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from nbsize.analysis.growth import was_there_before
from nbsize.analysis.own_loss import move_own_loss
from nbsize.examples.example import InputSpec, Resize, as_fed
from nbsize.guard import draws
from nbsize.hardware import nccl
from nbsize.hardware.device import Hardware
from nbsize.introspect import distributed_internals, torch_internals
from nbsize.introspect.stack import is_caused_by
from nbsize.introspect.tensors import dtype_name, tensors_in
from nbsize.libraries import quirks
from nbsize.libraries.fused import liger
from nbsize.options.declared import Options
from nbsize.parallel.pipeline.microbatches import Microbatches
from nbsize.parallel.ranks import of_rank
from nbsize.readers.module import read_layers
from nbsize.readers.tree import Node, owned_parameters
from nbsize.records.errors import CannotTrain, LayoutError, TraceError, as_cause
from nbsize.records.inventory import Inventory, Shape
from nbsize.records.limits import LimitError
from nbsize.records.schema import INPUT, LOSS, abridged, shape_text
from nbsize.records.trace import Allocation, Mark, PassName, Trace
from nbsize.run.pipeline.repeats import RepeatedMicrobatches
from nbsize.run.placement import Placement
from nbsize.steps.loss import CHUNKS_HAD_NO_EFFECT
from nbsize.steps.workload import Backend, Workload
from nbsize.tracer import capture
from nbsize.tracer.layer_calls import describe
from nbsize.tracer.op_cache import OpCache
from nbsize.tracer.phantom import is_dense, records_in
from nbsize.tracer.real_ops import record_real
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.spaces import Residence
from nbsize.tracer.stacks.stand_ins import StandIn
from nbsize.tracer.storage import StorageRecord
from nbsize.twin.copying import Copier
from nbsize.twin.weightless import make_traceable, remove_escaped, weightless_copy

OWN_COLLECTIVES = (
    "The step calls collectives, such as all_reduce, and none was sent. nbsize assumes that the "
    "other ranks hold the same values as this one. NCCL's own memory is in the margin, not in "
    "the peak."
)
UNUSED_UNDER_DDP = (
    "If a trainable parameter gets no gradient, DDP needs find_unused_parameters=True, which also "
    "copies the model's outputs."
)
_ABOUT_SHAPES = re.compile(r"shape|size|dim|uneven|divi", re.IGNORECASE)
_MOST_SHAPES_QUOTED = 6


class ForwardError(TraceError):
    """The model failed on its input."""

    #: The layer that failed, if one did, and the shapes that it got.
    layer = ""
    shapes: tuple[Shape, ...] = ()
    #: The number of ops that ran first, which tells a near miss from a far one.
    progress = 0


class PhantomBackend(Backend):
    can_skip = True

    def __init__(
        self,
        options: Options,
        hardware: Hardware,
        inventory: Inventory,
        cache: OpCache,
        on_progress: Callable[[int], None],
        report: Callable[[str], None],
        *,
        describes_calls: bool = False,
        redirects_cuda: bool = False,
        says_cuda: bool = False,
    ) -> None:
        """``redirects_cuda`` is for a forward that names CUDA though the CPU is being sized.

        With ``says_cuda`` the twin tells the model that it is on the GPU.
        """
        super().__init__(options, hardware, report)
        self.capture = capture(
            hardware, discovers=False, says_cuda=says_cuda, cache=cache, on_progress=on_progress
        )
        self.capture.before_optimizer_step = _refuse_real_optimizer
        self.capture.compiler.is_on = options.compile is not False
        self.recorder = self.capture.recorder
        self.trace = self.recorder.trace
        self.hub_layers = self.capture.hub_layers
        #: After the run, the twin's inventory if it had lazy layers or was spread over ranks.
        self.inventory_after: Inventory | None = None
        #: Layers with parameters that the run neither called nor read.
        self.unreached: set[str] = set()
        self.copy = Copier(
            torch.device(hardware.device_type, 0) if says_cuda else torch.device("cpu")
        )
        self.capture.compiler.showing_model = self.copy.classes.plainly
        self._copy_tensors_as_they_are()
        self.rounds = Rounds(self.recorder)
        self._nodes: list[Node] = []
        self._inventory = inventory
        self._describes_calls = describes_calls
        #: Set it to trace only four blocks of each deep stack. The run may then raise ``Doubt``.
        self.may_shorten = False
        # On a Mac a call that names "mps" does not fail, so nothing would ask for a second trace.
        self._redirects_cuda = redirects_cuda or hardware.is_gpu or sys.platform == "darwin"
        self._calls, self._holders = self.capture.calls, self.capture.holders
        self._holders.register(inventory)
        self._placement = Placement(self.capture, inventory)
        if says_cuda:
            self.copy.replace(torch.device, self.capture.cuda_calls.in_twin)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.recorder.has_ranks = self.ranks is not None
        try:
            with self.capture:
                yield
        finally:
            self._let_go()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with (
            self.capture.gpu_kernels_of(node.module for node in self._nodes),
            self.capture.cuda_calls.listening() if self._redirects_cuda else nullcontext(),
            self._placement.stepping(),
            self.capture.shortening.stepping(),
        ):
            yield

    def place(self, nodes: list[Node]) -> None:
        make_traceable(nodes, self.trace.assume)
        self._redirects_cuda |= self._placement.start(nodes, self.options)

    def note_spread(self, nodes: list[Node]) -> None:
        units = filter(distributed_internals.is_fully_sharded, (node.module for node in nodes))
        for shard in (
            item for unit in units for item in distributed_internals.offloaded_shards(unit)
        ):
            for record in records_in(shard):
                self.recorder.spaces.settle(record, Residence("chosen"))
        if self.ranks and (layout := self.options.parallel):
            shape = tuple(layout.mesh.values())
            self._inventory = of_rank(read_layers(nodes), self._inventory, shape, self.ranks.notes)
            self.inventory_after = self._inventory

    def watch(self, nodes: list[Node], name: PassName) -> None:
        self.recorder.position.has_loss = name == "train"
        self._calls.attach(nodes)
        self._nodes, self._holders.nodes = nodes, nodes.copy

    @contextmanager
    def copying_inputs(self, resize: Resize | None) -> Iterator[None]:
        recorder = self.recorder
        convert = functools.partial(self._input_tensor, resize)
        self.copy.replace(
            torch.Tensor, lambda tensor: weightless_copy(recorder, self.copy, tensor, convert)
        )
        self.copy.replace(InputSpec, InputSpec.make)
        with recorder.position.calling(INPUT):
            if not recorder.is_recording:
                recorder.is_recording = True
                self._holders.record_weights(self._inventory)
                self._holders.record_attributes(self._inventory)
            yield
        self._copy_tensors_as_they_are()

    def note_ready(self) -> None:
        layout = self.options.parallel
        is_only_fsdp = (
            layout and layout.uses_fsdp and not (layout.pp or layout.cp or layout.tp or layout.ep)
        )
        if self.may_shorten and not self.options.compile and (is_only_fsdp or not self.ranks):
            self.capture.shortening.start(self._nodes)

    def start_round(self, inputs: Any) -> None:
        tensors = tensors_in(inputs)
        self._holders.differentiable_inputs = [item for item in tensors if item.requires_grad]
        self.rounds.start()
        self.trace.append(describe(INPUT, [], tensors, is_leaf=True))
        self._calls.describing = self._describes_calls

    def start_step(self) -> None:
        held = self._finish_copying() if self.copy.has_copies else []
        self.capture.start_step()
        for record in filter(None, (reference() for reference in held)):
            self.recorder.note_read(record)
        draws.start_step()

    def start_decoding(self) -> None:
        self.recorder.position.start_decoding()

    def start_skipping(self) -> None:
        self.recorder.start_skipping()

    def stop_skipping(self, left_out: list[torch.Tensor]) -> None:
        self.recorder.stop_skipping([record for item in left_out for record in records_in(item)])

    def end_round(self, result: Any) -> None:
        self._calls.describing = False
        self._holders.hold(
            [item for item in quirks.cache_in(result) if type(item) is not StandIn], "kv_cache"
        )
        if self._inventory.has_lazy_layers:
            self._holders.find_lazy_weights(self._inventory)
        self.recorder.mark(Mark("round_end"))
        # The next step of a real loop gets a new batch.
        for tensor in self._holders.differentiable_inputs:
            if tensor.is_leaf:
                tensor.grad = None

    def wants_another_round(self, workload: Workload) -> bool:
        if self.rounds.settle(self._is_first_round_enough(workload)):
            self._holders.find_replaced_weights(self._inventory)
            return True
        unreached = self._holders.unreached_layers(self._calls.called | self.trace.hidden_layers)
        self.unreached = set(self.capture.shortening.with_the_rest(unreached))
        if self._inventory.has_lazy_layers:
            self.inventory_after = read_layers(self._nodes)
        self._note_other_ranks()
        if workload.name == "train" and self.options.loss_chunks and not self.has_chunked_loss:
            self.trace.assume(CHUNKS_HAD_NO_EFFECT)
        if self.rounds.is_growing:
            self._holders.empty_layers()
        self.capture.finish()
        return False

    def whole_trace(self, workload: Workload) -> Trace:
        """Call it once, after the run. It raises ``Doubt`` if a shortened run was not enough."""
        if workload.name == "train":
            move_own_loss(self.trace)
        self.capture.complete()
        return self.capture.recording.trace

    def clean_up(self) -> None:
        remove_escaped(self.recorder, self.report)

    def assume(self, assumption: str, could_add: float = 0) -> None:
        self.trace.assume(assumption, could_add)

    def count_as_input(self, tensor: torch.Tensor) -> None:
        self._holders.hold([tensor], "input", INPUT)

    @contextmanager
    def calling_model(self, what: str) -> Iterator[None]:
        try:
            yield
        except (CannotTrain, ForwardError, LayoutError, LimitError):
            raise
        except Exception as error:
            raise self._forward_error(error, what) from error

    def computing_loss(self) -> AbstractContextManager[None]:
        return self.recorder.position.calling(LOSS)

    def microbatches(self) -> Microbatches:
        return RepeatedMicrobatches(self.recorder)

    def _note_other_ranks(self) -> None:
        if self.recorder.has_collectives and not self._inventory.mesh_shape:
            self.trace.assume(OWN_COLLECTIVES, nccl.bytes_per_communicator(self.hardware))
        if self.ranks and self.ranks.experts:
            self.ranks.experts.add_to_margin(self.trace, self._nodes, self.hardware)
        layout = self.options.parallel
        if layout and not layout.uses_fsdp and not layout.tp and self.unreached:
            made = (item for item in self.trace.events if type(item) is Allocation)
            # No output is larger than the largest tensor of the forward.
            sizes = [item.nbytes for item in made if item.op.phase == "forward"]
            self.trace.assume(UNUSED_UNDER_DDP, max(sizes, default=0))

    def _copy_tensors_as_they_are(self) -> None:
        self.copy.replace(
            torch.Tensor, functools.partial(weightless_copy, self.recorder, self.copy)
        )

    def _finish_copying(self) -> list[weakref.ref[StorageRecord]]:
        """Leave the twin as the only holder of its tensors, so that it can free them.

        Returns the storages that the user's step refers to, which count even if it reads none.
        """
        for scaler in self.copy.copies_of(torch.amp.GradScaler):
            torch_internals.move_scaler_to_cpu(scaler)
        held = [weakref.ref(record) for record in self._held_by_the_step()]
        self.copy.forget()
        self.recorder.forget_adopted()
        return held

    def _held_by_the_step(self) -> list[StorageRecord]:
        if self.options.step is None:
            return []
        # An instance that is passed as `optimizer` starts anew, without the state that it has.
        given = [copy for item, copy in self.copy.pairs() if item is self.options.optimizer]
        if self.options.parallel:
            # Under ZeRO a rank has only the state that it steps.
            given = self.copy.copies_of(torch.optim.Optimizer)
        stale = {id(item) for item in tensors_in([getattr(one, "state", None) for one in given])}
        tensors = (item for item in self.copy.copies_of(torch.Tensor) if id(item) not in stale)
        return [
            record for item in tensors for record in records_in(item) if record.unregistered_bytes
        ]

    def _is_first_round_enough(self, workload: Workload) -> bool:
        if self._placement.corrects_start():
            return False
        if workload.trusts_first_round != "if tidy":
            return workload.trusts_first_round == "always"
        # Hooks learn in their first call what to prefetch, and may leave a model on the GPU.
        if self.capture.cuda_calls.has_moved_weights:
            return False
        is_stock = all(cls.__module__.startswith("torch.") for cls in self._holders.optimizers)
        return is_stock and self.rounds.is_tidy()

    def _input_tensor(self, resize: Resize | None, tensor: torch.Tensor) -> torch.Tensor:
        if is_dense(tensor):
            return as_fed(self.recorder.adopt(tensor), resize, self.options.weight_dtype)
        with torch_internals.plain_torch():
            real = as_fed(tensor.detach().cpu(), None, self.options.weight_dtype)
        record_real(self.recorder, real, self.recorder.op("input"), set())
        return real

    def _forward_error(self, error: Exception, what: str) -> ForwardError:
        failure = self._calls.failure
        cause = as_cause(error) + liger.mismatch(error)
        if (layout := self.options.parallel) and layout.tp > 1 and _ABOUT_SHAPES.search(cause):
            cause += f" (With tp={layout.tp}, a rank has only its share of the heads and widths.)"
        if failure is None or not is_caused_by(error, failure.error):
            blamed = ForwardError(f"{what} failed: {cause}")
            blamed.progress = self.capture.tracer.op_count
            return blamed
        kind = next(item.type for item in self._inventory.layers if item.name == failure.layer)
        got = [f"{dtype_name(dtype)} {shape_text(shape)}" for shape, dtype in failure.inputs]
        inputs = abridged(got, _MOST_SHAPES_QUOTED) or "no tensors"
        blamed = ForwardError(f"Layer {failure.layer} ({kind}) failed on {inputs}: {cause}")
        blamed.layer, blamed.progress = failure.layer, self.capture.tracer.op_count
        blamed.shapes = tuple(shape for shape, _ in failure.inputs)
        return blamed

    def _let_go(self) -> None:
        # A hook that leads back to its tensor makes a cycle that the collector cannot see.
        parameters = [parameter for _, parameter in owned_parameters(self._nodes)]
        for tensor in [*parameters, *self._holders.differentiable_inputs]:
            torch_internals.drop_hooks(tensor)
        self._nodes, self._holders.nodes = [], list
        self._holders.differentiable_inputs = []


_MOST_ROUNDS = 3


def _refuse_real_optimizer(optimizer: torch.optim.Optimizer) -> None:
    parameters = [item for group in optimizer.param_groups for item in group["params"]]
    if any(item.is_meta for item in parameters):
        raise CannotTrain(
            "The optimizer has parameters on the meta device. accelerate's hooks put an offloaded "
            "weight there after each call, so it cannot be trained. Freeze those weights."
        )
    if any(is_dense(item) and not records_in(item) for item in parameters):
        raise CannotTrain(
            f"The step reaches your real {type(optimizer).__name__} through a class or a "
            "module, where nbsize cannot copy it. Refer to it by a variable of the step itself."
        )


class Rounds:
    """Decides how many rounds a trace needs.

    The first round makes what is made only once. The second is the steady state, unless it leaves
    more behind than the first did. A third then tells a leak from a buffer that took two to fill.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: Where in the trace the first round began.
        self._beginning: int | None = None
        #: The bytes alive after each round.
        self._left: list[int] = []
        self._is_extended = self._is_ended = False

    @property
    def is_growing(self) -> bool:
        return len(self._left) > 1 and self._left[-1] > self._left[-2]

    def start(self) -> None:
        self._recorder.mark(Mark("measuring"))
        if self._beginning is None:
            self._beginning = len(self._recorder.trace.events)

    def extend(self) -> None:
        """The next round will differ from this one, so it must be run, and judged afresh."""
        self._is_extended = True

    def end(self) -> None:
        """This round is the last, whatever it leaves behind."""
        self._is_ended = True

    def is_tidy(self) -> bool:
        """Whether all that the run has left behind counts from the start of a step already."""
        recorder = self._recorder
        return all(
            index < (self._beginning or 0)
            or allocation.use is not None
            or recorder.uses.get(index) in ("weight", "optimizer", "input")
            for index, allocation in recorder.alive().items()
        )

    def settle(self, is_first_enough: bool) -> bool:
        """Note what the round has left behind. Returns whether another is needed."""
        if self._is_extended or self._is_ended:
            self._left, is_first_enough, self._is_extended = [], self._is_ended, False
        is_first = not self._left
        self._recorder.release_dropped()
        if not (is_first and is_first_enough):
            # Garbage in a cycle is no leak, since a real loop's is collected now and then.
            gc.collect(1)
            if not is_first and self._alive_bytes() > self._left[-1]:
                gc.collect()
        self._left.append(self._alive_bytes())
        self._recorder.mark(Mark("settled"))
        if is_first:
            return not is_first_enough
        return self.is_growing and len(self._left) < _MOST_ROUNDS

    def _alive_bytes(self) -> int:
        alive = self._recorder.alive().values()
        return sum(item.nbytes for item in alive if not was_there_before(item))
