"""Estimates a small result of tensors that are too large to fill even with noise.

A check for NaN, or a count of the tokens routed to an expert, is an elementwise chain that ends in
a reduction. The same chain is run on a sample of the elements, with noise for every float.
"""

import math
from collections.abc import Callable

import torch

from nbsize.introspect import torch_internals
from nbsize.tracer.op_cache import Layout
from nbsize.tracer.storage import Storage, Version, Write, ancestry, is_inexact

_LARGE_BYTES = 32 * 2**20
_SAMPLE_SIZE = 2**20
_COPIES = ("_to_copy", "clone", "copy_")
#: Their integer results are positions along a dimension.
_CHOOSERS = ("argmax", "argmin", "argsort", "max", "min", "multinomial", "sort", "topk")


def can_estimate(version: Version) -> bool:
    """False for a value that follows from integer inputs alone, since that is the user's data."""
    return version.from_weights or any(is_inexact(item.dtype) for item in ancestry(version))


def reads_large(version: Version) -> bool:
    reads = version.write.reads if version.write else ()
    return any(item.nbytes > _LARGE_BYTES for item in reads)


class Sampler:
    """``compute`` gives the bytes of a version that is small."""

    def __init__(self, compute: Callable[[Version], Storage]) -> None:
        self._compute = compute
        self._generator = torch.Generator().manual_seed(0)
        #: So that `x != x` compares a sample with itself.
        self._samples: dict[Version, torch.Tensor] = {}

    def estimate(self, version: Version) -> Storage:
        sample, count = self.sample(version), _count(version)
        return sample.repeat(math.ceil(count / len(sample)))[:count].clone().untyped_storage()

    def sample(self, version: Version) -> torch.Tensor:
        """Values that are spread as the version's elements are."""
        if version not in self._samples:
            self._samples[version] = self._draw(version).to(version.dtype).expand(_SAMPLE_SIZE)
        return self._samples[version]

    def _draw(self, version: Version) -> torch.Tensor:
        write = version.write
        if is_inexact(version.dtype):
            return torch.rand(_SAMPLE_SIZE, generator=self._generator)
        is_small = version.nbytes <= _LARGE_BYTES and not reads_large(version)
        if version.data is not None or is_small:
            storage = self._compute(version) if version.data is None else version.data
            values = torch.empty(0, dtype=version.dtype, device=storage.device).set_(storage)
            return values[self._below(len(values))].cpu()
        if write is None or not write.reads:
            return torch.ones(())
        op = write.effect.call.op
        name = op.overloadpacket.__name__
        if torch.Tag.pointwise in op.tags or name in _COPIES:
            return self._elementwise(write)
        source = write.reads[0]
        if name in _CHOOSERS and is_inexact(source.dtype):
            return self._below(_length_of_dimension(write))
        if name in ("sum", "count_nonzero"):
            terms = self.sample(source) if name == "sum" else self.sample(source) != 0
            return (terms.double().mean() * _count(source) / _count(version)).round()
        if name in ("any", "all", "max", "min", "amax", "amin"):
            reduced: torch.Tensor = getattr(torch, name)(self.sample(source))
            return reduced
        # Most other ops on integers only move them about.
        return self.sample(source)

    def _elementwise(self, write: Write) -> torch.Tensor:
        reads = iter(write.reads)

        def tensor(layout: Layout, nbytes: int) -> torch.Tensor:
            return self.sample(next(reads)).to(layout[3]).clone()

        args, kwargs = write.effect.call.arguments(tensor, torch.device("cpu"))
        kwargs.pop("memory_format", None)
        result: torch.Tensor = write.effect.call.op(*args, **kwargs)
        return result

    def _below(self, limit: int) -> torch.Tensor:
        return torch.randint(max(limit, 1), (_SAMPLE_SIZE,), generator=self._generator)


def _length_of_dimension(write: Write) -> int:
    def tensor(layout: Layout, nbytes: int) -> torch.Tensor:
        return torch.empty(layout[0], device="meta")

    call = write.effect.call
    named = torch_internals.named_arguments(call.op, *call.arguments(tensor, torch.device("meta")))
    dim = named.get("dim", -1)
    return int(named["self"].numel() if dim is None else named["self"].shape[dim])


def _count(version: Version) -> int:
    return max(version.nbytes // version.dtype.itemsize, 1)
