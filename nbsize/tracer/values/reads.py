"""Answers a model that asks for the values of a phantom, and notes how they were obtained."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.patching import do_nothing
from nbsize.records.errors import TraceError
from nbsize.records.limits import MAX_VALUE_READS, LimitError
from nbsize.records.trace import Trace
from nbsize.tracer.op_cache import layout_of, view_of
from nbsize.tracer.position import Position
from nbsize.tracer.storage import Version, ancestry, record_of
from nbsize.tracer.values.kernel_results import KernelResults
from nbsize.tracer.values.replay import Values
from nbsize.tracer.values.sampling import can_estimate

ASSUMED_VALUES = (
    "The model reads tensor values that depend on absent weights or a large computation. Uniform "
    "random numbers stood in for those values, so tokens are spread evenly over any experts, and "
    "a real run may take a different branch."
)
COMPUTED_VALUES = (
    "The model reads tensor values, as with .item(), so the ops that compute those values were "
    "run for real."
)
#: In these phases values decide no allocation, so noise will do.
_AFTER_BACKWARD = ("optimizer", "end")


class ValueReads:
    def __init__(self, position: Position, trace: Trace) -> None:
        self._position = position
        self._trace = trace
        self._values = Values()
        self._reads: Counter[str] = Counter()
        self._layers_given_noise: set[str] = set()
        self._is_closed = False
        #: How many times values have been asked for.
        self.count = 0
        #: Whether any of them came from weights, at a time when they could decide an allocation.
        self.has_read_results = False
        self.kernel_results = KernelResults()
        #: Set for a whole job, whose weights are never computed. It is the value of any loss.
        self.placeholder: float | None = None
        #: Called when a job reads a value that depends on its weights.
        self.on_placeholder: Callable[[], None] = do_nothing

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_closed:
            return self.read_all([tensor])[0]
        if (constant := self.leftover(tensor)) is None:
            raise TraceError(
                "This is one of nbsize's fake tensors. It has outlived nbsize's trace and has no "
                "values."
            )
        return constant

    def read_all(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Real tensors with the values of phantoms, to be read only."""
        layer, phase = self._position.layer, self._position.phase
        versions = [record_of(tensor).version for tensor in tensors]
        from_weights = any(version.from_weights for version in versions)
        self._note(tensors, from_weights)
        # A layer that got noise once gets it again, so that recomputing it in backward repeats its
        # forward.
        takes_noise = phase in _AFTER_BACKWARD or layer in self._layers_given_noise
        # What a job reads outside its models is a metric, or data that it is preparing.
        is_models = phase in ("forward", "loss")
        if self.placeholder is not None:
            takes_noise, is_models = True, is_models and bool(self._position.layers)
            self._values.lone_number = self.placeholder
            self._values.varies_draws = not self._position.layers and phase != "backward"
            if from_weights:
                self.on_placeholder()
        if is_models:
            self._count_read(layer)
        with torch_internals.plain_torch():
            storages, assumed = self._values.compute(
                versions, exact=not (from_weights and takes_noise)
            )
            views = [view_of(s, layout_of(t)) for s, t in zip(storages, tensors, strict=True)]
            for index, version in enumerate(versions):
                views[index], assumption = self.kernel_results.largest(version, views[index])
                if assumption and (is_models or phase == "backward"):
                    self._trace.assume(*assumption)
        if (from_weights or assumed) and is_models:
            self._trace.assume(ASSUMED_VALUES if assumed else COMPUTED_VALUES)
            if assumed:
                self._layers_given_noise.add(layer)
        return views

    def share_of_nonzero(self, tensor: torch.Tensor) -> float | None:
        """An estimate, for a phantom that is too large to read. None if there is no telling."""
        version = record_of(tensor).version
        self._note([tensor], version.from_weights)
        if not can_estimate(version):
            return None
        self._trace.assume(ASSUMED_VALUES)
        with torch_internals.plain_torch():
            return float((self._values.sampler().sample(version) != 0).double().mean())

    def peek(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The values of a phantom, if they follow cheaply from the inputs alone."""
        version = record_of(tensor).version
        if version.from_weights:
            return None
        self._note([tensor], from_weights=False)
        with torch_internals.plain_torch(), suppress(TraceError):
            (storage,), assumed = self._values.compute([version], exact=True)
            return None if assumed else view_of(storage, layout_of(tensor))
        return None

    def exact_number(self, tensor: torch.Tensor) -> float | None:
        """The value of a one-element phantom, unless noise would have to stand in."""
        with torch_internals.plain_torch():
            (storage,), assumed = self._values.compute([record_of(tensor).version], exact=True)
            return None if assumed else float(view_of(storage, layout_of(tensor)))

    def leftover(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Once the trace is over, a real copy of a phantom that was made from constants alone."""
        version = record_of(tensor).version
        if not self._is_closed or version.from_weights or any(map(_is_random, ancestry(version))):
            return None
        with torch_internals.plain_torch():
            (storage,), assumed = Values().compute([version], exact=True)
            return None if assumed else view_of(storage.clone(), layout_of(tensor))

    def spend(self, nbytes: int) -> None:
        """Account for real memory that an op without a meta kernel produced."""
        self._values.spend(nbytes)

    def start_step(self) -> None:
        self._reads.clear()

    def close(self) -> None:
        self._is_closed = True

    def _note(self, tensors: Sequence[torch.Tensor], from_weights: bool) -> None:
        for tensor in tensors:
            record_of(tensor).is_looked_at = True
        self.count += 1
        self.has_read_results |= from_weights and self._position.phase not in _AFTER_BACKWARD

    def _count_read(self, layer: str) -> None:
        self._reads[layer] += 1
        if self._reads[layer] > MAX_VALUE_READS:
            raise LimitError(
                f"{layer} read tensor values more than {MAX_VALUE_READS:,} times. "
                "It may be a loop that waits for a value that never comes."
            )


def _is_random(version: Version) -> bool:
    write = version.write
    return write is not None and torch.Tag.nondeterministic_seeded in write.effect.call.op.tags
