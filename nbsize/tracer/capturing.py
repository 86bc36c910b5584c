"""``capture``: a ``with`` block that records what the torch code inside it would allocate."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn, optim

from nbsize.guard.earlier_objects import EarlierObjects
from nbsize.guard.isolation import isolated_and_guarded
from nbsize.hardware.device import Hardware
from nbsize.introspect import function_modes, torch_internals
from nbsize.introspect.own_generator import drawing_from
from nbsize.introspect.patching import around_optimizer_steps, do_nothing, making_subclasses
from nbsize.libraries import optimizer_catalog, quirks
from nbsize.libraries.fused.hub_layers import HubLayers
from nbsize.records.errors import CannotTrain
from nbsize.records.inventory import LayerRecord
from nbsize.records.trace import Mark, Trace
from nbsize.tracer.collectives import following_streams
from nbsize.tracer.compiled.compiler import Compiler
from nbsize.tracer.cuda.calls import CudaCalls
from nbsize.tracer.cuda.queries import answering
from nbsize.tracer.discovery import Discovery
from nbsize.tracer.dispatch import Tracer
from nbsize.tracer.handlers import handlers_for
from nbsize.tracer.holders import Holders
from nbsize.tracer.interception import intercepting, is_innermost
from nbsize.tracer.kernels import rules_for
from nbsize.tracer.kernels.allowances import assume_allowances, rise_of_peak
from nbsize.tracer.launches.skipping import Launches
from nbsize.tracer.layer_calls import CallTracker
from nbsize.tracer.mps.doubts import note_refusals
from nbsize.tracer.op_cache import OpCache
from nbsize.tracer.phantom import Phantom, as_subclass
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.spaces import host_residence
from nbsize.tracer.stacks.shortening import Shortening


@dataclass
class Recording:
    """What a capture saw. It is complete once the block has ended, and refers to no tensor."""

    trace: Trace
    #: The modules that were called, with all the modules inside them.
    layers: list[LayerRecord] = field(default_factory=list)
    #: The class names of the optimizers that stepped, in alphabetical order.
    optimizers: list[str] = field(default_factory=list)
    #: The outermost layers that backward ran again, as checkpointing does.
    recomputed: list[str] = field(default_factory=list)
    #: Whether a kernel's scratch memory came from a formula that has been seen to fall short.
    has_estimates: bool = False


def capture(
    hardware: Hardware,
    *,
    discovers: bool = True,
    says_cuda: bool = True,
    cache: OpCache | None = None,
    on_progress: Callable[[int], None] = do_nothing,
) -> "Capture":
    """Record what the code in a ``with`` block would allocate on ``hardware``.

    ::

        with capture(CPU) as recording:
            model = nn.Linear(1024, 1024)
            model(torch.rand(64, 1024)).sum().backward()
        classify(recording.trace).schedule.peak_bytes()

    Each tensor that the block makes is a phantom, which is of no use after the block. That includes
    tensors on the ``meta`` device, which count like any other. A tensor from before the block keeps
    its values, and counts from the moment it is read or moved to the GPU.

    The block's writes to files, its random draws and its changes to torch's settings end with it.
    Modules and optimizers from before the block are restored if the block used them, but casting
    such a module is refused. Any other Python state, such as a library's globals, stays as the
    block left it. ``nbsize.frame`` avoids that by running a copy.

    :param discovers: Whether to find layers and steps by watching the code. A caller that knows
        them passes False, and announces them through the methods of the ``Capture``.
    :param says_cuda: Whether the code is told that it runs on a GPU, if ``hardware`` is one.
    :param cache: Lets captures on the same hardware share what they have learnt of each op.
    :param on_progress: Called now and then with the number of ops so far. It may raise to stop.
    """
    return Capture(hardware, discovers, says_cuda, {} if cache is None else cache, on_progress)


class Capture:
    """The tracer's parts, put together for one ``with`` block."""

    def __init__(
        self,
        hardware: Hardware,
        discovers: bool,
        says_cuda: bool,
        cache: OpCache,
        on_progress: Callable[[int], None],
    ) -> None:
        self.hardware = hardware
        self.recorder = recorder = Recorder(hardware)
        self.recording = Recording(recorder.trace)
        self.calls = CallTracker(recorder)
        self.holders = Holders(recorder)
        self.cuda_calls = CudaCalls(recorder, hardware, says_cuda=says_cuda and hardware.is_gpu)
        self.launches = Launches(recorder, hardware)
        self._rules = rules_for(hardware, recorder.trace.assume)
        handlers = handlers_for(self._rules, self.calls.as_layer)
        self.tracer = Tracer(recorder, hardware, self._rules, handlers, cache, on_progress)
        self.hub_layers = HubLayers(
            hardware, recorder.trace, self.tracer.unrecorded, self.launches.record
        )
        self.compiler = Compiler(self.tracer, self.calls)
        self.shortening = Shortening(self.tracer, self.calls, self.compiler)
        self._discovers = discovers
        #: Called with each optimizer that is about to step, before the tracer touches it.
        self.before_optimizer_step: Callable[[torch.optim.Optimizer], None] = do_nothing
        self._block: ExitStack | None = None

    def __enter__(self) -> Recording:
        if self._block is not None:
            raise RuntimeError("A capture serves one with block. Call capture() again.")
        with ExitStack() as stack:
            if self._discovers:
                earlier = EarlierObjects(Phantom)
                stack.callback(earlier.put_back)
            stack.enter_context(isolated_and_guarded(self.recorder.trace.assume))
            stack.enter_context(self._tracing())
            if self._discovers:
                stack.callback(self.complete)
                stack.callback(self.finish)
                stack.enter_context(self.cuda_calls.listening())
                stack.enter_context(Discovery(self, earlier).watching())
            self._block = stack.pop_all()
        return self.recording

    def __exit__(self, *error: Any) -> None:
        assert self._block is not None
        self._block.__exit__(*error)

    @contextmanager
    def gpu_kernels_of(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Stand in for the kernels of other packages that ``layers`` would call on a GPU."""
        with ExitStack() as stack:
            if self.hardware.is_gpu:
                stack.enter_context(quirks.gpu_kernels(layers, self.hardware, self.hub_layers))
            yield

    def start_step(self) -> None:
        self.recorder.mark(Mark("step"))
        self.recorder.position.start_step()
        self.recorder.values.start_step()
        self.tracer.step_start = self.tracer.op_count

    def finish(self) -> None:
        """Stop recording, and note what only the running code can tell."""
        self.recorder.stop()
        recording, trace = self.recording, self.recorder.trace
        ops = trace.op_names()
        for caveat in filter(None, map(self._rules.caveat, ops)):
            trace.assume(caveat)
        if self.hardware.is_mps:
            note_refusals(trace, self.recorder.spaces.on_cpu())
        self.hub_layers.tell(rise_of_peak)
        self.shortening.finish(has_hub_kernels=bool(self.hub_layers.sized))
        recording.optimizers = sorted(cls.__name__ for cls in self.holders.optimizers)
        recording.recomputed = self.shortening.with_the_rest(self.calls.recomputed)
        recording.has_estimates = not self._rules.estimated_ops.isdisjoint(ops)

    def complete(self) -> None:
        """After ``finish``, work on the trace alone. It is quicker once the guard has ended."""
        self.recording.trace, allowances = self.shortening.whole_trace()
        assume_allowances(self.recording.trace, self._rules, allowances)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        recorder = self.recorder
        recorder.position.on_backward = self._on_backward
        if self.hardware.is_gpu:
            self.tracer.as_users_code = functools.partial(function_modes.again, self.cuda_calls)
        try:
            with ExitStack() as stack:
                stack.enter_context(self.compiler.installed())
                stack.enter_context(answering(self.hardware, recorder, self.cuda_calls))
                stack.enter_context(self._rules.ambient())
                stack.enter_context(self.launches.skipped())
                if recorder.has_ranks:
                    stack.enter_context(following_streams(recorder))
                stack.enter_context(around_optimizer_steps(self._before_step, self._after_step))
                stack.enter_context(drawing_from(None))
                stack.enter_context(making_subclasses(as_subclass))
                stack.enter_context(intercepting(self.tracer))
                stack.enter_context(self.tracer)
                yield
        finally:
            recorder.close()
            self.tracer.restore_outside_tensors()
            self.calls.close()
            self.shortening.close()
            # It replaces any other outcome, since the model may have caught it and carried on.
            if self.tracer.rule_error:
                raise self.tracer.rule_error

    def _unheard(self) -> AbstractContextManager[Any]:
        """For looking at every weight. ``cuda_calls`` would be asked about each attribute."""
        return function_modes.without(self.cuda_calls) if self.hardware.is_gpu else nullcontext()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not is_innermost(self.tracer):
            return
        with self._unheard():
            self.before_optimizer_step(optimizer)
            self.shortening.before_optimizer_step(optimizer)
            self.holders.before_optimizer_step(optimizer)
            _choose_implementation(optimizer, self.hardware, self.recorder)
        if self.hardware.is_cuda and (caveat := optimizer_catalog.gpu_caveat(optimizer)):
            self.recorder.trace.assume(caveat)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if is_innermost(self.tracer):
            with self._unheard():
                self.holders.after_optimizer_step(optimizer)

    def _on_backward(self, is_starting: bool) -> None:
        if not is_starting:
            self.recorder.mark(Mark("backward_end"))
            with self._unheard():
                self.holders.find_gradients()
            return
        if any(not tensor.is_leaf for tensor, _ in self.tracer.outside_tensors.values()):
            raise CannotTrain(
                "The step uses a tensor from an autograd graph outside the model, which backward "
                "would consume. Detach that tensor."
            )
        self.recorder.mark(Mark("backward_start"))


def _choose_implementation(
    optimizer: optim.Optimizer, hardware: Hardware, recorder: Recorder
) -> None:
    """Set ``foreach`` and ``capturable`` as torch would on a device that phantoms do not claim."""
    for group in optimizer.param_groups:
        is_capturable = bool(group.get("capturable"))
        has_tensor_rate = isinstance(group.get("lr"), torch.Tensor)
        undecided = "foreach" in group and group["foreach"] is None and group.get("fused") is None
        if undecided and not isinstance(optimizer, optim.Adafactor):
            # On CUDA torch steps all parameters at once where it can, with temporaries to match.
            is_refused = isinstance(optimizer, optim.Adam) and has_tensor_rate and not is_capturable
            can = not (is_refused or group.get("differentiable"))
            is_on_gpu = hardware.family.steps_by_foreach and not _are_on_host(
                group["params"], recorder
            )
            group["foreach"] = is_on_gpu and can and _are_plain(group["params"])
        if is_capturable and not hardware.is_cuda:
            # Only a GPU takes it, and a model is often sized for the CPU before it is moved.
            group["capturable"] = False
        if has_tensor_rate and (is_capturable or group.get("fused")):
            group["lr"] = float(group["lr"])


def _are_on_host(parameters: list[torch.Tensor], recorder: Recorder) -> bool:
    return all(
        host_residence(record) for item in parameters for record in recorder.records_of(item)
    )


def _are_plain(parameters: list[torch.Tensor]) -> bool:
    """Whether ``foreach`` can step them. One parameter of an unknown class makes torch loop."""
    # An optimizer that takes a closure has no gradients yet.
    stepped = [item for item in parameters if item.is_leaf and item.grad is not None] or [
        item for item in parameters if item.requires_grad
    ]
    originals = (
        next(base for base in cls.__mro__ if not issubclass(base, Phantom))
        for cls in set(map(type, stepped))
    )
    return all(map(torch_internals.steps_by_foreach, originals))
