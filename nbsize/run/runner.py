"""Runs a workload on a twin. It is the same whether the twin is weightless or has real memory.

A workload is run in rounds. A round is one step, or as many as it takes for each optimizer to step.
The backend decides how many rounds it needs to learn the steady state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from nbsize.examples.example import Example
from nbsize.guard.apart import forcible
from nbsize.guard.isolation import run_isolated
from nbsize.inputs.given import length_dim
from nbsize.introspect.patching import around_optimizer_steps, do_nothing
from nbsize.introspect.stack import forget_locals
from nbsize.models.model_set import ModelSet
from nbsize.models.pipelines import PipelineModule
from nbsize.models.recognition import separate_models
from nbsize.parallel.pipeline.split import Stage
from nbsize.parallel.ranks import Ranks, needs_ranks
from nbsize.readers.tree import Node, layer_tree
from nbsize.records.errors import CopyError, RuleError, TraceError, one_line
from nbsize.run import kernel_option
from nbsize.steps.compiling import compile_twin
from nbsize.steps.optimizers import regroup, use_kernel
from nbsize.steps.workload import Backend, Run, Workload
from nbsize.twin.adjusting import cast_weights, disconnect, retie

_Result = TypeVar("_Result")


def run_workload(
    workload: Workload,
    model_set: ModelSet,
    example: Example,
    backend: Backend,
    rank: int | None = None,
) -> None:
    def take_rounds(nodes: list[Node]) -> None:
        run = _set_up(workload, nodes, example, backend)
        while True:
            if workload.lead_in:
                _take(workload.lead_in, run)
            backend.start_round([run.args, run.kwargs, run.target])
            backend.end_round(_take(workload.round, run))
            # A stage may have no attention, and the survey has checked the whole model.
            if backend.ranks and backend.ranks.ring and not workload.stage:
                backend.ranks.ring.check_was_used()
            if not backend.wants_another_round(workload):
                return

    on_twin(model_set, backend, take_rounds, rank, workload.stage)


def _take(part: Callable[[Run], _Result], run: Run) -> _Result:
    backend = run.backend

    def before_step(optimizer: torch.optim.Optimizer) -> None:
        if kernel := backend.options.optimizer_kernel:
            use_kernel(optimizer, kernel, backend.assume)

    with (
        backend.stepping(),
        backend.with_kernels(),
        (backend.ranks and backend.ranks.ring) or nullcontext(),
        around_optimizer_steps(before_step, do_nothing),
    ):
        return part(run)


def on_twin(
    model_set: ModelSet,
    backend: Backend,
    work: Callable[[list[Node]], _Result],
    rank: int | None = None,
    stage: Stage | None = None,
) -> _Result:
    """Call ``work`` with the layers of a new twin, of which nothing is left afterwards."""

    def run() -> _Result:
        try:
            with (
                backend.copy.for_running(),
                _as_a_rank(model_set, backend, rank, stage),
                backend.running(),
                forcible(True),
            ):
                return work(_make_twin(model_set, backend))
        except BaseException as error:
            forget_locals(error)
            raise

    try:
        return run_isolated(run, assume=backend.assume, writable=backend.caches())
    finally:
        with forcible(False):
            backend.clean_up()


@contextmanager
def _as_a_rank(
    model_set: ModelSet, backend: Backend, rank: int | None, stage: Stage | None
) -> Iterator[None]:
    if not needs_ranks(backend.options, model_set.mesh_shape):
        yield
        return
    backend.ranks = Ranks(
        backend.options,
        backend.hardware,
        model_set.mesh_shape,
        backend.copy,
        backend.device_type,
        rank,
        stage,
    )
    with backend.ranks.joined():
        yield


def _make_twin(model_set: ModelSet, backend: Backend) -> list[Node]:
    with _blaming_the_copy("the model"):
        for original, replacement in model_set.replacements:
            backend.copy.treat_as(original, replacement)
        retie(model_set.model, backend.copy, backend.assume)
        twin, others = backend.copy((model_set.model, dict(model_set.others)))
        if backend.ranks:
            backend.ranks.revive()
        nodes = layer_tree(twin, others)
        if dtype := backend.options.weight_dtype:
            for module in (twin, *others.values()):
                cast_weights(module, dtype)
        backend.place(nodes)
        disconnect(nodes, backend.assume)
    if backend.ranks:
        backend.ranks.spread(separate_models(twin) | others)
        nodes = layer_tree(twin, others)
        backend.note_spread(nodes)
    return nodes


def _set_up(workload: Workload, nodes: list[Node], example: Example, backend: Backend) -> Run:
    training = workload.name == "train"
    if example.adjust_twin:
        example.adjust_twin(nodes[0].module)
    kernel_option.apply(nodes, backend, training=training)
    compile_twin(nodes[0].as_held, backend.options.compile, backend.options.parallel)
    backend.watch(nodes, workload.name)
    if workload.sets_mode:
        what = f"The model's {'train' if training else 'eval'}()"
        with backend.stepping(), backend.calling_model(what):
            if training:
                nodes[0].module.train()
            else:
                nodes[0].module.eval()
    # Before the state, so that a loss which names an input gets that input at its new size.
    with backend.copying_inputs(example.resize):
        args, kwargs = backend.copy.copy_anew((example.args, example.keywords(training=training)))
    with backend.copying_inputs(example.target_resize):
        target = backend.copy(example.target) if training else None
    if backend.ranks and backend.ranks.ring:
        dim = length_dim(backend.options.batch_dim)
        backend.ranks.ring.take_part([args, kwargs, target], dim, backend.assume)
    with _blaming_the_copy("what the step refers to"):
        state = backend.copy(workload.state)
    optimizers = backend.copy.copies_of(torch.optim.Optimizer)
    if training and backend.options.alters_model:
        regroup(optimizers, nodes[0].module, backend.assume)
    if backend.ranks:
        backend.ranks.start(nodes, backend.assume, training=training)
    run = Run(backend, nodes[0].as_held, nodes, state, args, kwargs, target, optimizers)
    if isinstance(pipeline := run.twin, PipelineModule):
        with backend.calling_model("Setting up the pipeline"):
            _take(lambda run: pipeline.follow(backend.options), run)
    if workload.prepare:
        _take(workload.prepare, run)
    backend.note_ready()
    return run


@contextmanager
def _blaming_the_copy(what: str) -> Iterator[None]:
    try:
        yield
    except (TraceError, RuleError):
        raise
    except Exception as error:
        raise CopyError(f"Could not copy {what}: {one_line(error)}") from error
