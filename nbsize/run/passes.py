"""Traces the passes that the mode asks for, on one example."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from nbsize.analysis.classify import classify
from nbsize.examples.example import Example
from nbsize.hardware.device import Hardware
from nbsize.inputs.targets import MissingTargets, may_be_broadcast, missing_targets, with_targets
from nbsize.introspect import torch_internals
from nbsize.introspect.stack import passed_through
from nbsize.models.model_set import ModelSet
from nbsize.options.declared import Options
from nbsize.parallel.pipeline.survey import Outline
from nbsize.records.errors import CannotTrain, TraceError
from nbsize.records.inventory import Inventory, Shape
from nbsize.records.limits import LimitError
from nbsize.records.schema import ROOT
from nbsize.records.trace import UNBOUNDED, PassName, Trace
from nbsize.run.phantom_backend import ForwardError, PhantomBackend
from nbsize.run.runner import run_workload
from nbsize.steps import default_steps
from nbsize.steps.generation import generation
from nbsize.steps.own_step import DoesNotTrain, own_inference, own_training
from nbsize.steps.workload import Workload
from nbsize.tracer.cuda.queries import lacks_gpu
from nbsize.tracer.stacks.watching import Doubt

_NEED_GRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.register_hook)
_STEP_TRAINS = (
    'The step trains, so there are no figures for inference. To get them, pass mode="eval" with '
    "a step that only predicts."
)


@dataclass(frozen=True)
class Pass:
    workload: Workload
    example: Example
    trace: Trace
    #: The twin's, where lazy layers got their sizes in this pass.
    inventory: Inventory | None
    #: Some of its scratch memory comes from formulas that have been seen to fall short.
    has_estimates: bool
    #: The classes of the optimizers that stepped, and the layers that backward ran again.
    optimizers: list[str]
    recomputed: list[str]
    #: Layers with parameters that it neither called nor read.
    unreached: set[str]
    #: Whether backward and the optimizer's step were the user's own calls.
    steps_itself: bool
    #: Whether it called code under ``torch.compile``, even if that was sized as eager code.
    has_compiled_code: bool
    #: Under ``pp``, what a survey of the whole model has found.
    outline: Outline | None = None


#: ``tracing(workload, example, describes_calls)``.
Tracing = Callable[[Workload, Example, bool], Pass]


@dataclass
class Passes:
    example: Example | None = None
    traced: dict[PassName, Pass] = field(default_factory=dict)
    #: The trace that describes the layers' calls.
    calls: Trace | None = None
    #: By topic, why a pass that was asked for is missing.
    reasons: dict[str, str] = field(default_factory=dict)
    #: Training failed, and may work with more than one sample.
    wants_two_samples: bool = False

    @property
    def main(self) -> Pass | None:
        """Training, or inference where that is all that ran."""
        return self.traced.get("train") or self.traced.get("inference")

    def add(self, traced: Pass) -> None:
        self.traced[traced.workload.name] = traced
        self.calls = self.calls or traced.trace


def default_passes(
    tracing: Tracing, example: Example, options: Options, model: nn.Module
) -> Passes:
    example = _with_required_targets(tracing, model, example, options)
    passes = Passes(example)
    if options.mode != "train":
        try:
            passes.add(infer(tracing, example, options))
        except ForwardError as error:
            # A model that differentiates inside its forward only runs with grad enabled.
            if options.mode == "eval" or not passed_through(error.__cause__, *_NEED_GRAD):
                raise
            passes.reasons["inference"] = str(error)
    if options.mode == "eval":
        return dataclasses.replace(passes, example=passes.traced["inference"].example)
    try:
        passes.add(_train(tracing, model, example, options, passes.calls))
    except (CannotTrain, ForwardError, LimitError) as error:
        if not passes.traced and not isinstance(error, CannotTrain):
            raise
        passes.reasons["training"] = str(error)
        # TorchScript does not tell where an error came from, and batch norm is the usual cause.
        in_script = isinstance(error.__cause__, torch.jit.Error)
        passes.wants_two_samples = in_script or needs_two_samples(error)
        if not passes.traced:
            passes.add(infer(tracing, example, options))
    return passes


def own_passes(tracing: Tracing, example: Example, options: Options, model: nn.Module) -> Passes:
    """A step is one of the two passes, and says nothing of the other."""
    passes = Passes(example)
    if options.mode != "eval":
        try:
            passes.add(tracing(own_training(options), example, True))
        except DoesNotTrain as error:
            passes.reasons["training"] = f"{error} It was traced as inference."
        except CannotTrain as error:
            return Passes(example, reasons={"training": str(error)})
        else:
            if not any(module.training for module in nn.Module.modules(model)):
                _allow_for_train_mode(tracing, passes.traced["train"], options)
            if options.mode == "both":
                passes.reasons["inference"] = _STEP_TRAINS
            return passes
    passes.add(tracing(own_inference(options), example, True))
    return passes


def _allow_for_train_mode(tracing: Tracing, traced: Pass, options: Options) -> None:
    """A model is often loaded in eval mode, and its loop calls ``train()`` before any step."""
    traces = [traced.trace]
    with suppress(CannotTrain, TraceError):
        workload = dataclasses.replace(own_training(options), sets_mode=True)
        traces.append(tracing(workload, traced.example, False).trace)
    peaks = [classify(trace).schedule.peak_bytes() for trace in traces]
    traced.trace.assume(
        "The model is in eval mode, so the step was sized without training behaviour such as "
        "dropout. If your loop calls train() first, call it before sizing too.",
        max(peaks) - peaks[0],
    )


def infer(tracing: Tracing, example: Example, options: Options) -> Pass:
    if options.generate is not None:
        return tracing(*generation(example, options), True)
    return tracing(default_steps.inference(example), example, True)


def needs_two_samples(error: TraceError) -> bool:
    """Batch norm cannot train on one value per channel."""
    return passed_through(error.__cause__, torch_internals.CHECKS_BATCH_NORM)


def _train(
    tracing: Tracing, model: nn.Module, example: Example, options: Options, calls: Trace | None
) -> Pass:
    """``calls`` is the trace of inference, if there is one."""

    def trace(example: Example, target_keyword: str | None = None) -> Pass:
        workload = default_steps.training(example, options, target_keyword)
        return tracing(workload, example, calls is None)

    def output_shapes() -> list[Shape]:
        try:
            described = calls or tracing(default_steps.inference(example), example, True).trace
        except ForwardError:
            return []
        return _output_shapes(described)

    wanted = missing_targets(model, example) if options.loss is None else MissingTargets()
    if example.target is not None:
        with suppress(ForwardError):
            if wanted.targets:
                return trace(example, wanted.targets[0])
        return trace(example)
    if not example.labels and not wanted.names:
        return trace(example)
    try:
        if example.labels:
            return trace(example)
        return _first_accepted(trace, with_targets(model, example, wanted, output_shapes))
    except ForwardError as error:
        if needs_two_samples(error):
            raise
        try:
            traced = trace(dataclasses.replace(example, labels={}))
        except ForwardError:
            raise error from error.__cause__
    names = ", ".join(example.labels or wanted.names)
    traced.trace.assume(
        f"The model refused assumed {names}, so the model's own loss is left out of the figures. "
        "Pass real ones in kwargs.",
        UNBOUNDED,
    )
    return traced


def _first_accepted(trace: Callable[[Example], Pass], guesses: Iterable[Example]) -> Pass:
    """Raises the first failure if the model accepts none of them."""
    doubtful: Pass | None = None
    failures: list[TraceError] = []
    try:
        for guess in guesses:
            try:
                traced = trace(guess)
            except (CannotTrain, ForwardError) as error:
                if needs_two_samples(error):
                    raise
                failures.append(error)
                continue
            if not may_be_broadcast(guess, traced.trace):
                return traced
            doubtful = doubtful or traced
        if doubtful:
            return doubtful
        raise (
            failures[0]
            if failures
            else ForwardError(
                "nbsize could not generate targets for this model. Pass real ones in kwargs."
            )
        )
    finally:
        # Exceptions hold their frames, and so the model, in a cycle through this one.
        failures.clear()


def _with_required_targets(
    tracing: Tracing, model: nn.Module, example: Example, options: Options
) -> Example:
    """A forward that insists on targets gets them in inference too."""
    wanted = missing_targets(model, example)
    if not wanted.are_required or options.generate is not None:
        return example
    if example.target is not None:
        kwargs = example.kwargs | {wanted.targets[0]: example.target}
        resize = example.resize or example.target_resize
        return dataclasses.replace(example, kwargs=kwargs, target=None, resize=resize)

    def trace(guess: Example) -> Pass:
        return tracing(default_steps.inference(guess), _passing_labels(guess), True)

    # Only a loss is returned, perhaps, so the last layer has to tell how wide the targets are.
    widths = [layer.out_features for layer in nn.Module.modules(model) if type(layer) is nn.Linear]
    shapes: list[Shape] = [(example.batch_size or 1, width) for width in widths[-1:]]
    with suppress(ForwardError):
        traced = _first_accepted(trace, with_targets(model, example, wanted, lambda: shapes))
        # If no loss comes back, `y` was a second input, which only the user can describe.
        if () in _output_shapes(traced.trace):
            return traced.example
    return example


def _output_shapes(trace: Trace) -> list[Shape]:
    return [shape for call in trace.calls() if call.layer == ROOT for shape in call.output_shapes]


def _passing_labels(example: Example) -> Example:
    remarks = (*example.remarks, f"Assumed {', '.join(example.labels)}, to go with the input.")
    kwargs = example.keywords(training=True)
    return dataclasses.replace(example, kwargs=kwargs, labels={}, remarks=remarks)


class Attempts:
    """Traces a workload, and tries again if a shortcut or an answer about CUDA made it fail.

    It serves one model, and remembers whether its code names CUDA and whether its blocks differ.
    """

    def __init__(self) -> None:
        self._names_cuda = False
        #: The jobs for which tracing only four blocks has been tried, and was not enough.
        self._doubted: set[Hashable] = set()

    def trace(
        self,
        model_set: ModelSet,
        hardware: Hardware,
        rank: int | None,
        new_backend: Callable[..., PhantomBackend],
        workload: Workload,
        example: Example,
        describes_calls: bool,
    ) -> Pass:
        def attempt(backend: PhantomBackend) -> Pass:
            run_workload(workload, model_set, example, backend, rank)
            return _as_pass(workload, example, backend)

        def shortened() -> Pass | None:
            job = id(model_set), id(backend.options.optimizer), backend.options.kernels
            backend.may_shorten = workload.is_default and job not in self._doubted
            try:
                return attempt(backend)
            except Doubt:
                self._doubted.add(job)
            except Exception:
                # Only a full trace can tell that the model is to blame.
                if not backend.capture.shortening.has_left_out:
                    raise
            return None

        first_backend = functools.partial(
            new_backend,
            describes_calls=describes_calls,
            redirects_cuda=self._names_cuda,
            says_cuda=hardware.is_gpu,
        )
        backend = first_backend()
        try:
            return shortened() or attempt(backend := first_backend())
        except (LimitError, DoesNotTrain):
            raise
        except TraceError as error:
            if hardware.is_gpu and (backend.capture.cuda_calls.has_answered or lacks_gpu(error)):
                failure = str(error)
            elif not hardware.is_gpu and not self._names_cuda and lacks_gpu(error):
                failure, self._names_cuda = "", True
            else:
                raise
        traced = attempt(new_backend(describes_calls=describes_calls, redirects_cuda=True))
        if failure:
            traced.trace.assume(
                "The model's GPU branch could not be traced, so its CPU branch was sized with the "
                f"GPU's kernels. {failure}",
                UNBOUNDED,
            )
        return traced


def _as_pass(workload: Workload, example: Example, backend: PhantomBackend) -> Pass:
    recording = backend.capture.recording
    return Pass(
        workload,
        example,
        backend.whole_trace(workload),
        backend.inventory_after,
        has_estimates=recording.has_estimates,
        optimizers=recording.optimizers,
        recomputed=recording.recomputed,
        unreached=backend.unreached,
        steps_itself=backend.steps_itself,
        has_compiled_code=backend.capture.compiler.was_called,
        outline=backend.ranks.outline if backend.ranks else None,
    )
