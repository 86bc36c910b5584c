"""Gives every byte of memory to the first tensor that covers it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbsize.records.inventory import TensorRecord

#: A view with more separate runs than this is taken to cover the gaps between them too.
_MOST_RUNS = 1_000_000

Offsets = NDArray[np.int64]


@dataclass(slots=True)
class Claim:
    """A strided view of a storage. Only claims in the same address ``space`` can overlap."""

    space: Hashable
    storage_start: int
    storage_bytes: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    #: Of the storage object, for the caller's own use.
    identity: int = 0


def whole_claim(identity: Hashable, nbytes: int) -> Claim:
    """For a tensor that is no view."""
    return Claim(identity, 0, nbytes, 0, (nbytes,), (1,), 1)


@dataclass(slots=True)
class Share:
    nbytes: int
    #: The part of the claim's own elements that no earlier claim covers, as a ratio.
    own: int = 1
    of: int = 1
    #: Index of the first earlier claim that it overlaps.
    owner: int | None = None

    def part_of(self, count: int | None) -> int | None:
        """An unknown count stays unknown, unless none of it is this claim's."""
        if self.own == 0:
            return 0
        return None if count is None else count * self.own // self.of


def share_out(held: Sequence[tuple[TensorRecord, Claim]]) -> None:
    """Give each record the bytes and parameters that no earlier one owns, and name that owner."""
    for (record, _), share in zip(held, divide([claim for _, claim in held]), strict=True):
        record.nbytes = share.nbytes
        if share.owner is not None:
            record.shared_with = held[share.owner][0]
            record.params = share.part_of(record.params)
            record.trainable_params = share.part_of(record.trainable_params)


def divide(claims: Sequence[Claim]) -> list[Share]:
    """A share per claim. Bytes that a storage holds outside every view go to its first claim."""
    shares = [Share(claim.storage_bytes) for claim in claims]
    for group in _overlapping(claims):
        _divide_group(claims, sorted(group), shares)
    return shares


def _overlapping(claims: Sequence[Claim]) -> Iterator[list[int]]:
    by_space = defaultdict(list)
    for index, claim in enumerate(claims):
        if claim.storage_bytes:
            by_space[claim.space].append(index)
    for indices in by_space.values():
        if len(indices) == 1:
            continue
        groups: list[list[int]] = []
        end = -1
        for index in sorted(indices, key=lambda i: claims[i].storage_start):
            claim = claims[index]
            if claim.storage_start >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, claim.storage_start + claim.storage_bytes)
        yield from (group for group in groups if len(group) > 1)


def _divide_group(claims: Sequence[Claim], group: list[int], shares: list[Share]) -> None:
    runs = [_runs(claims[index]) for index in group]
    edges = np.unique(np.concatenate([edge for run in runs for edge in run]))
    lengths = np.diff(edges)
    owners = np.full(len(lengths), -1)
    for index, (starts, ends) in zip(group, runs, strict=True):
        covered = _segments(np.searchsorted(edges, starts), np.searchsorted(edges, ends))
        free = covered[owners[covered] < 0]
        taken = owners[covered][owners[covered] >= 0]
        owners[free] = index
        own, whole = int(lengths[free].sum()), int(lengths[covered].sum())
        shares[index] = Share(own, own, whole or 1, int(taken.min()) if len(taken) else None)
    start = min(claims[index].storage_start for index in group)
    end = max(claims[index].storage_start + claims[index].storage_bytes for index in group)
    shares[group[0]].nbytes += end - start - int(lengths[owners >= 0].sum())


def _segments(firsts: NDArray[np.intp], lasts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Every integer in the ranges ``[first, last)``, once."""
    counts = lasts - firsts
    skipped = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    return np.unique(np.arange(counts.sum()) + skipped)


def _runs(claim: Claim) -> tuple[Offsets, Offsets]:
    """Where each gapless stretch of a view starts and ends, in bytes."""
    starts = np.array([claim.offset], dtype=np.int64)
    length = 0 if 0 in claim.shape else 1
    axes = sorted(zip(claim.strides, claim.shape, strict=True)) if length else []
    for stride, size in axes:
        if stride <= length or len(starts) * size > _MOST_RUNS:
            length += stride * (size - 1)
        else:
            starts = (np.arange(size)[:, None] * stride + starts).ravel()
    starts = claim.storage_start + starts * claim.itemsize
    return starts, np.minimum(
        starts + length * claim.itemsize, claim.storage_start + claim.storage_bytes
    )
