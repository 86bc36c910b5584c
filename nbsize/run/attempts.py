"""Traces one workload, and tries again another way if the trouble was with CUDA."""

from collections.abc import Callable

from nbsize.examples.example import Example
from nbsize.hardware.device import Hardware
from nbsize.models.subject import Subject
from nbsize.records.errors import TraceError
from nbsize.records.limits import LimitError
from nbsize.records.trace import UNBOUNDED
from nbsize.run.passes import Pass
from nbsize.run.phantom_backend import PhantomBackend
from nbsize.run.runner import run_workload
from nbsize.steps.own_step import DoesNotTrain
from nbsize.steps.workload import Workload
from nbsize.tracer.cuda_queries import lacks_gpu


class Attempts:
    """It serves one model, and remembers what that has been seen to do."""

    def __init__(self) -> None:
        self._names_cuda = False

    def trace(
        self,
        subject: Subject,
        hardware: Hardware,
        new_backend: Callable[..., PhantomBackend],
        workload: Workload,
        example: Example,
        describes_calls: bool,
    ) -> Pass:
        def attempt(backend: PhantomBackend) -> Pass:
            run_workload(workload, subject, example, backend)
            return _as_pass(workload, example, backend)

        backend = new_backend(
            describes_calls=describes_calls,
            redirects_cuda=self._names_cuda,
            says_cuda=hardware.is_cuda,
        )
        try:
            return attempt(backend)
        except (LimitError, DoesNotTrain):
            raise
        except TraceError as error:
            if hardware.is_cuda and (backend.has_said_cuda or lacks_gpu(error)):
                failure = str(error)
            elif not hardware.is_cuda and not self._names_cuda and lacks_gpu(error):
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
    return Pass(
        workload,
        example,
        backend.trace,
        backend.inventory_after,
        has_estimates=not backend.rules.estimated_ops.isdisjoint(backend.trace.op_names()),
        optimizers=backend.optimizers,
        recomputed=backend.recomputed,
        unreached=backend.unreached,
        steps_itself=backend.steps_itself,
    )
