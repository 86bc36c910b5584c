"""Runs a workload on phantoms, under the tracer, and so produces a trace."""

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from nbsize.examples.example import InputSpec, Resize, as_fed
from nbsize.guard import draws
from nbsize.hardware import nccl
from nbsize.hardware.device import Hardware
from nbsize.introspect import distributed_internals, torch_internals
from nbsize.introspect.own_generator import drawing_from
from nbsize.introspect.patching import around_optimizer_steps
from nbsize.introspect.stack import is_caused_by
from nbsize.introspect.tensors import dtype_name, tensors_in
from nbsize.libraries import optimizer_catalog, quirks
from nbsize.options.declared import Options
from nbsize.parallel.rank_inventory import of_rank
from nbsize.readers.module import read_layers
from nbsize.readers.tree import Node, owned_parameters
from nbsize.records.errors import CannotTrain, TraceError, as_cause
from nbsize.records.inventory import Inventory, Shape
from nbsize.records.limits import LimitError
from nbsize.records.schema import INPUT, LOSS, abridged, shape_text
from nbsize.records.trace import Allocation, Mark, PassName
from nbsize.run.rounds import Rounds
from nbsize.steps import chunked_loss
from nbsize.steps.optimizers import choose_implementation
from nbsize.steps.workload import Backend, Workload
from nbsize.tracer.cuda_calls import GPU, CudaCalls
from nbsize.tracer.cuda_queries import answering
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.handlers import handlers_for
from nbsize.tracer.holders import Holders
from nbsize.tracer.interception import intercepting
from nbsize.tracer.kernels import rules_for
from nbsize.tracer.kernels.allowances import assume_allowances
from nbsize.tracer.layer_calls import CallTracker, describe
from nbsize.tracer.op_cache import OpCache
from nbsize.tracer.phantom import records_in
from nbsize.tracer.real_ops import is_dense, record_real
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.spaces import Residence
from nbsize.tracer.storage import StorageRecord
from nbsize.tracer.streams import following_streams
from nbsize.twin.copying import Copier
from nbsize.twin.escapes import remove_escaped
from nbsize.twin.weightless import make_traceable, weightless_copy

OWN_COLLECTIVES = (
    "The step calls collectives, and none was sent. The other ranks are taken to hold the same "
    "values as this one, and NCCL's own memory is left out."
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
        self.recorder = recorder = Recorder(
            inventory.storages, has_host=hardware.family.has_host_memory
        )
        self.trace = recorder.trace
        self.rules = rules_for(hardware, self.trace.assume)
        #: After the run, the twin's inventory if it had lazy layers or was spread over ranks.
        self.inventory_after: Inventory | None = None
        #: Layers with parameters that the run neither called nor read.
        self.unreached: set[str] = set()
        self.copy = Copier(GPU if says_cuda else torch.device("cpu"))
        self._copy_tensors_as_they_are()
        self.rounds = Rounds(recorder)
        self._nodes: list[Node] = []
        self._inventory = inventory
        self._describes_calls = describes_calls
        self._redirects_cuda = redirects_cuda or hardware.is_cuda
        self._cuda_calls = CudaCalls(recorder, says_cuda=says_cuda)
        self._calls = CallTracker(recorder)
        self._holders = Holders(recorder)
        handlers = handlers_for(self.rules, self._calls.as_layer)
        self._tracer = Tracer(recorder, hardware, self.rules, handlers, cache, on_progress)

    @property
    def optimizers(self) -> list[str]:
        """The names of the classes of those that stepped."""
        return sorted(cls.__name__ for cls in self._holders.optimizers)

    @property
    def recomputed(self) -> list[str]:
        return list(self._calls.recomputed)

    @property
    def has_said_cuda(self) -> bool:
        return self._cuda_calls.has_answered

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                stack.enter_context(answering(self.hardware, self.recorder, self._cuda_calls))
                stack.enter_context(self.rules.ambient())
                if self.ranks:
                    self.recorder.has_ranks = True
                    stack.enter_context(following_streams(self.recorder))
                stack.enter_context(
                    around_optimizer_steps(self._before_step, self._holders.after_optimizer_step)
                )
                stack.enter_context(drawing_from(None))
                stack.enter_context(intercepting(self._tracer))
                stack.enter_context(self._tracer)
                yield
        finally:
            self._let_go()
            # It replaces any other outcome, since the model may have caught it and carried on.
            if self._tracer.rule_error:
                raise self._tracer.rule_error

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.hardware.is_cuda:
                layers = (node.module for node in self._nodes)
                stack.enter_context(quirks.gpu_kernels(layers, self.hardware, self.trace.assume))
            if self._redirects_cuda:
                stack.enter_context(self._cuda_calls.listening())
            yield

    def place(self, nodes: list[Node]) -> None:
        make_traceable(nodes, self.trace.assume)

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
        self._holders.nodes = self._nodes = nodes
        self.recorder.position.on_backward = self._on_backward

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

    def start_round(self, inputs: Any) -> None:
        tensors = tensors_in(inputs)
        self._holders.differentiable_inputs = [item for item in tensors if item.requires_grad]
        self.rounds.start()
        self.trace.append(describe(INPUT, [], tensors, is_leaf=True))
        self._calls.describing = self._describes_calls

    def start_step(self) -> None:
        held = self._finish_copying() if self.copy.has_copies else []
        self.recorder.mark(Mark("step"))
        self.recorder.position.start_step()
        for record in filter(None, (reference() for reference in held)):
            self.recorder.note_read(record)
        self.recorder.values.start_step()
        draws.start_step()
        self._tracer.step_start = self._tracer.op_count

    def start_decoding(self) -> None:
        self.recorder.position.start_decoding()

    def start_skipping(self) -> None:
        self.recorder.start_skipping()

    def stop_skipping(self, left_out: list[torch.Tensor]) -> None:
        self.recorder.stop_skipping([record for item in left_out for record in records_in(item)])

    def end_round(self, result: Any) -> None:
        self._calls.describing = False
        self._holders.hold(quirks.cache_in(result), "kv_cache")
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
        self.unreached = self._holders.unreached_layers(
            self._calls.called | self.trace.hidden_layers
        )
        if self._inventory.has_lazy_layers:
            self.inventory_after = read_layers(self._nodes)
        self._note_other_ranks()
        if workload.name == "train" and self.options.loss_chunks and not self.has_chunked_loss:
            self.trace.assume(chunked_loss.NO_EFFECT)
        if self.rounds.is_growing:
            self._holders.empty_layers()
        self.recorder.stop()
        for caveat in filter(None, map(self.rules.caveat, self.trace.op_names())):
            self.trace.assume(caveat)
        assume_allowances(self.trace, self.rules, self._tracer.allowances)
        return False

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
        except (CannotTrain, ForwardError, LimitError):
            raise
        except Exception as error:
            raise self._forward_error(error, what) from error

    def computing_loss(self) -> AbstractContextManager[None]:
        return self.recorder.position.calling(LOSS)

    def _note_other_ranks(self) -> None:
        if self.recorder.has_collectives and not self._inventory.mesh_shape:
            self.trace.assume(OWN_COLLECTIVES, nccl.bytes_per_communicator(self.hardware))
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
        if workload.trusts_first_round != "if tidy":
            return workload.trusts_first_round == "always"
        is_stock = all(cls.__module__.startswith("torch.") for cls in self._holders.optimizers)
        return is_stock and self.rounds.is_tidy()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = (item for group in optimizer.param_groups for item in group["params"])
        if any(is_dense(item) and not records_in(item) for item in parameters):
            raise CannotTrain(
                f"The step reaches your real {type(optimizer).__name__} through a class or a "
                "module, where it cannot be copied. Name it in the step itself."
            )
        self._holders.before_optimizer_step(optimizer)
        choose_implementation(optimizer, self.hardware)
        if self.hardware.is_cuda and (caveat := optimizer_catalog.gpu_caveat(optimizer)):
            self.trace.assume(caveat)

    def _input_tensor(self, resize: Resize | None, tensor: torch.Tensor) -> torch.Tensor:
        if is_dense(tensor):
            return as_fed(self.recorder.adopt(tensor), resize, self.options.weight_dtype)
        with torch_internals.plain_torch():
            real = as_fed(tensor.detach().cpu(), None, self.options.weight_dtype)
        record_real(self.recorder, real, self.recorder.op("input"), set())
        return real

    def _on_backward(self, is_starting: bool) -> None:
        if not is_starting:
            self.recorder.mark(Mark("backward_end"))
            self._holders.find_gradients()
            return
        if any(not tensor.is_leaf for tensor, _ in self._tracer.outside_tensors.values()):
            raise CannotTrain(
                "The step uses a tensor from an autograd graph outside the model, which backward "
                "would consume. Detach that tensor."
            )
        self.recorder.mark(Mark("backward_start"))

    def _forward_error(self, error: Exception, what: str) -> ForwardError:
        failure = self._calls.failure
        cause = as_cause(error)
        if (layout := self.options.parallel) and layout.tp > 1 and _ABOUT_SHAPES.search(cause):
            cause += f" (With tp={layout.tp}, a rank has only its share of the heads and widths.)"
        if failure is None or not is_caused_by(error, failure.error):
            blamed = ForwardError(f"{what} failed: {cause}")
            blamed.progress = self._tracer.op_count
            return blamed
        kind = next(item.type for item in self._inventory.layers if item.name == failure.layer)
        got = [f"{dtype_name(dtype)} {shape_text(shape)}" for shape, dtype in failure.inputs]
        inputs = abridged(got, _MOST_SHAPES_QUOTED) or "no tensors"
        blamed = ForwardError(f"Layer {failure.layer} ({kind}) failed on {inputs}: {cause}")
        blamed.layer, blamed.progress = failure.layer, self._tracer.op_count
        blamed.shapes = tuple(shape for shape, _ in failure.inputs)
        return blamed

    def _let_go(self) -> None:
        self.recorder.close()
        self._tracer.restore_outside_tensors()
        self._calls.failure = None
        # A hook that leads back to its tensor makes a cycle that the collector cannot see.
        parameters = [parameter for _, parameter in owned_parameters(self._nodes)]
        for tensor in [*parameters, *self._holders.differentiable_inputs]:
            torch_internals.drop_hooks(tensor)
        self._nodes = self._holders.nodes = []
        self._holders.differentiable_inputs = []
