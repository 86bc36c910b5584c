"""A trace's allocations as numpy arrays, from which to estimate a similar job without tracing it.

Where an estimate must err, it errs low. A low estimate is found out when the search traces that
job, while a high one would rule out a job that fits.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nbsize.analysis.classify import Category, Footprint, Lifetime
from nbsize.analysis.liveness import NEVER, Integers
from nbsize.records.inventory import Shape

Curve = NDArray[np.float64]
#: A choice among the allocations.
Mask = NDArray[np.bool_]
#: With a chunked loss, the results of these ops approximate the chunks' gradients and their
#: concatenation.
_GRADIENTS_OF_CROSS_ENTROPY = (
    "nll_loss_backward",
    "nll_loss2d_backward",
    "_log_softmax_backward_data",
)


@dataclass(frozen=True)
class Difference:
    """How a job differs from the one that was traced."""

    batch_ratio: float
    #: The factor on one rank's share of the weights, gradients and optimizer state.
    shard_ratio: float
    starts_with_gradients: bool
    chunks_the_loss: bool
    recomputed: Collection[str]
    length_ratio: float = 1
    #: The optimizer's step then makes no temporaries.
    fuses_optimizer: bool = False


@dataclass(frozen=True)
class Remainder:
    """The least that a change leaves of a job's memory, for a change that has no forecast."""

    #: The share that remains of each category. All remains of a category that is not listed.
    shares: Mapping[Category, float]
    #: If given, an activation remains only if one of these layers is the last to use it.
    users: Collection[str] | None = None


class TraceArrays:
    def __init__(
        self, footprint: Footprint, blocks: Sequence[str], batch_size: int, length: int | None
    ) -> None:
        """``blocks`` names the layers that could be checkpointed."""
        lifetimes, schedule = footprint.lifetimes, footprint.schedule
        self._sizes, self._born = schedule.sizes, schedule.born
        last = max(self._born.max(initial=0), schedule.died[schedule.died != NEVER].max(initial=0))
        self._end = int(last) + 1
        self._starts = np.where(schedule.persistent, 0, self._born)
        self._died = np.minimum(schedule.died, self._end)
        self._phases = np.array(footprint.phase_names([item.op for item in lifetimes]), dtype=str)
        categories = np.array([item.category for item in lifetimes], dtype=str)
        is_grad, is_transient = categories == "grad", ~schedule.persistent
        is_state = is_grad | (schedule.persistent & (categories != "input"))
        is_fixed = is_state | (self._phases == "optimizer")
        self._categories, self._layers = categories, [item.layer for item in lifetimes]
        self._is_grad, self._is_state, self._is_fixed = is_grad, is_state, is_fixed
        self.is_activation = (categories == "activation") & is_transient
        self._follows_batch = ~is_fixed & ~np.isin(categories, ("communication", "weight"))
        shapes = [(item.form and item.form[0]) or () for item in lifetimes]
        self._may_pair_samples = self._has_shape(shapes, (batch_size, batch_size))
        self._pairs_positions = self._has_shape(shapes, (length, length))
        if any(length in shape for shape in compress(shapes, categories == "weight")):
            # The model is as wide as the sequence is long, so a hidden state is square too.
            states = (length, length), (batch_size, length, length)
            self._pairs_positions &= np.array([shape not in states for shape in shapes], dtype=bool)
        self.largest_log_softmax, self._chunking_factors = _cross_entropy_memory(lifetimes)
        #: The peak of weights, gradients, optimizer state and the optimizer's temporaries.
        self.fixed_bytes = self._most_of(is_fixed)
        #: The same without the optimizer's temporaries.
        self.state_bytes = self._most_of(is_state)
        self.weight_bytes = self._most_of(categories == "weight")
        self.grad_bytes = self._most_of(is_grad)
        self.optimizer_bytes = self._most_of(categories == "optimizer")
        self._numbers = {name: number for number, name in enumerate(blocks)}
        block_of = functools.cache(self._block_of)
        self._blocks = np.array([block_of(layer) for layer in self._layers], dtype=np.int64)

    def live_bytes(
        self,
        difference: Difference,
        remainders: Sequence[Remainder] = (),
        *,
        only: Mask | None = None,
    ) -> Curve:
        """The estimated bytes in use at each allocation and free of the trace."""
        sizes: Curve = np.where(self._follows_batch, difference.batch_ratio, 1.0) * self._sizes
        sizes *= np.where(self._is_fixed, difference.shard_ratio, 1)
        if difference.length_ratio != 1:
            # Attention's scores and masks grow with the square of the length.
            sizes *= difference.length_ratio ** (self._follows_batch * (1 + self._pairs_positions))
        if difference.fuses_optimizer:
            sizes *= self._is_state | ~self._is_fixed
        for remainder in remainders:
            sizes *= self._shares(remainder)
        if difference.chunks_the_loss:
            sizes *= self._chunking_factors
        if only is not None:
            sizes *= only
        starts = np.where(self._is_grad & difference.starts_with_gradients, 0, self._starts)
        if not difference.recomputed:
            return self._curve(sizes, starts, self._died)
        is_chosen = self._is_in(difference.recomputed)
        gone, back, died = (np.where(is_chosen, times, self._died) for times in self._recomputed)
        return self._curve(sizes, starts, died) - self._curve(sizes, gone, back)

    def unchanged_by(self, difference: Difference) -> Mask:
        """The allocations that have the size and the lifetime that were traced."""
        is_changed: Mask = self._is_in(difference.recomputed) & ~self._is_fixed
        if difference.batch_ratio != 1 or difference.length_ratio != 1:
            is_changed |= self._follows_batch
        if difference.shard_ratio != 1:
            is_changed |= self._is_fixed
        if difference.chunks_the_loss:
            is_changed |= self._chunking_factors != 1
        return ~is_changed

    def _is_in(self, blocks: Collection[str]) -> Mask:
        return np.isin(self._blocks, [self._numbers[name] for name in blocks])

    def phase_at(self, time: int) -> str:
        return str(self._phases_at(np.array([time]))[0])

    def _phases_at(self, times: Integers) -> NDArray[np.str_]:
        return self._phases[self._latest_at(times)]

    def _latest_at(self, times: Integers) -> Integers:
        """The last allocation up to each time, which tells what was running then."""
        latest: Integers = np.maximum(np.searchsorted(self._born, times, side="right") - 1, 0)
        return latest

    def _shares(self, remainder: Remainder) -> Curve:
        # A contrastive loss, for example, shrinks faster than the batch does.
        shares = np.where(self._may_pair_samples, 0.0, 1.0)
        for category, share in remainder.shares.items():
            shares[self._categories == category] *= share
        if remainder.users is not None:
            is_by_user = np.array([layer in remainder.users for layer in self._layers], dtype=bool)
            shares[self.is_activation & ~is_by_user[self._latest_at(self._died)]] = 0
        return shares

    @functools.cached_property
    def _recomputed(self) -> tuple[Integers, Integers, Integers]:
        """Under checkpointing, when each allocation is first freed, recomputed and freed again."""
        gone, back, died = self._died.copy(), self._died.copy(), self._died.copy()
        made = np.flatnonzero(self.is_activation & (self._phases == "forward"))
        # A step may call a block several times, and each call is recomputed on its own.
        for call in np.split(made, np.flatnonzero(np.diff(self._blocks[made])) + 1):
            returns_at = self._born[call].max(initial=0) + 1
            kept = call[self._died[call] > returns_at]
            # The last allocation that outlives the call is assumed to be the block's output.
            inner, output = kept[:-1], kept[-1:]
            gone[inner] = returns_at
            if len(saved := inner[self._phases_at(self._died[inner]) == "backward"]):
                back[saved] = recomputed_at = max(self._died[saved].min() - 1, returns_at)
                # The output stays alive, since the next block is recomputed from it.
                died[output] = np.maximum(died[output], recomputed_at)
        return gone, back, died

    def _has_shape(self, shapes: list[Shape], ending: tuple[int | None, ...]) -> Mask:
        """A kernel's scratch memory has no shape, and is taken to be like a tensor of its size."""
        matches = np.array([shape[-len(ending) :] == ending for shape in shapes], dtype=bool)
        is_shapeless = np.array([not shape for shape in shapes], dtype=bool)
        matches |= is_shapeless & np.isin(self._sizes, self._sizes[matches])
        return matches

    def _block_of(self, layer: str) -> int:
        while layer and layer not in self._numbers:
            layer = layer.rpartition(".")[0]
        return self._numbers.get(layer, -1)

    def _most_of(self, is_counted: Mask) -> int:
        return int(self._curve(self._sizes * is_counted, self._starts, self._died).max())

    def _curve(self, sizes: Curve | Integers, starts: Integers, ends: Integers) -> Curve:
        made, freed = (np.bincount(times, sizes, self._end + 1) for times in (starts, ends))
        return np.cumsum(made - freed, dtype=np.float64)


def _cross_entropy_memory(lifetimes: list[Lifetime]) -> tuple[int, Curve]:
    """The size of the largest log-softmax, and the factor by which chunking scales each size."""
    factors = np.ones(len(lifetimes))
    softmaxes = (item for item in lifetimes if item.op.short_name == "_log_softmax")
    largest = max(softmaxes, key=lambda item: item.nbytes, default=None)
    if largest is None or not largest.nbytes:
        return 0, factors
    elements = _elements_in(largest)
    as_large = {
        at: item
        for at, item in enumerate(lifetimes)
        if item.nbytes and _elements_in(item) == elements
    }
    # The loss may cast the logits to a wider dtype, but never to a narrower one.
    logit_bytes = min(item.nbytes for item in as_large.values())
    for at, item in as_large.items():
        if item.layer == largest.layer:
            stays = item.op.short_name in _GRADIENTS_OF_CROSS_ENTROPY
            factors[at] = logit_bytes / item.nbytes if stays else 0
    return largest.nbytes, factors


def _elements_in(lifetime: Lifetime) -> int | None:
    shape = lifetime.form and lifetime.form[0]
    return None if shape is None else math.prod(shape)
