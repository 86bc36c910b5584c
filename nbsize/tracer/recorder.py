"""Makes the storages of phantoms, and writes their allocations and frees to the trace."""

import math
import sys
import weakref
from collections import deque
from typing import cast

import torch
from torch.nn.parameter import is_lazy

from nbsize.hardware.device import Hardware
from nbsize.introspect import torch_internals
from nbsize.introspect.distributed_internals import is_communicating
from nbsize.introspect.tensors import logical_bytes
from nbsize.records.schema import ROOT
from nbsize.records.trace import Allocation, Emptied, Form, Free, Held, Mark, OpRecord, Trace, Use
from nbsize.tracer.op_cache import flat_form, form_of, layout_of
from nbsize.tracer.phantom import (
    Phantom,
    alias,
    is_dense,
    new_phantom,
    new_storage,
    phantom_over,
    records_in,
)
from nbsize.tracer.position import Position
from nbsize.tracer.spaces import Residence, Spaces
from nbsize.tracer.storage import PhantomStorage, StorageRecord, Version, record_of, storage_of
from nbsize.tracer.values.reads import ValueReads


class _Token:
    pass


class _Watch(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to whatever holds an allocation."""

    __slots__ = ("allocation",)
    allocation: int


class Recorder:
    def __init__(self, hardware: Hardware) -> None:
        self.trace = Trace()
        self.spaces = Spaces(self.trace, hardware)
        self.position = Position()
        self.values = ValueReads(self.position, self.trace)
        #: False while the twin is being made, which is no part of the step.
        self.is_recording = False
        #: Whether the run is a rank of a job, and whether it has called on the others.
        self.has_ranks = self.has_collectives = False
        #: Whether the code has asked how much memory is in use.
        self.was_asked_for_bytes = False
        #: The number of the CUDA stream that ops are running on.
        self.stream = 0
        self.token: object = _Token()
        #: By allocation, the last use that it was found to have, other than being saved.
        self.uses: dict[int, Use] = {}
        #: The identities of the real storages that count as weights. None if they are not known.
        self.registered: set[int] | None = set()
        self._token_watch = weakref.ref(self.token)
        #: By allocation, those that have not been freed.
        self._watches: dict[int, _Watch] = {}
        self._ended: deque[_Watch] = deque()
        #: By the identity of a real storage: that storage, and the phantom one that stands for it.
        self._adopted: dict[int, tuple[torch.UntypedStorage, PhantomStorage]] = {}
        self._borrowed: list[Version] = []
        self._skipping_from = 0
        #: By the identity of a storage that stays real, such as a sparse tensor's.
        self._real_allocations: dict[int, int] = {}

    def op(self, name: str, layer: str | None = None, flops: int | None = 0) -> OpRecord:
        """Record that an op is running now."""
        position = self.position
        layer = layer or position.layer
        op = OpRecord(name, position.phase, layer, bool(position.layers), position.source, flops)
        if self.is_recording:
            self.record_frees()
            self.trace.events.append(op)
        return op

    def new_storage(
        self, version: Version, op: OpRecord, form: Form, residence: Residence | None = None
    ) -> PhantomStorage:
        record = self.new_record(version, op, form=form)
        self.spaces.settle(record, residence)
        return new_storage(record)

    def new_record(
        self, version: Version, op: OpRecord, layer: str | None = None, form: Form | None = None
    ) -> StorageRecord:
        record = StorageRecord(version, self, layer or op.layer, form)
        if self.is_recording and version.nbytes:
            allocation = Allocation(version.nbytes, op, record.layer, None, form)
            record.allocation = self.allocate(allocation, record)
        return record

    def allocate(self, allocation: Allocation, holder: object = None) -> int:
        """Record memory that is freed when ``holder`` is. Without one it lasts until ``free``."""
        if self.has_ranks and allocation.use is None and is_communicating(sys._getframe()):
            allocation = allocation._replace(use="communication")
        events = self.trace.events
        index = len(events)
        events.append(allocation)
        if self.stream:
            self.trace.streams[index] = self.stream
        if holder is not None:
            # A C callback, because an interrupt raised in a Python one would be swallowed.
            watch = self._watches[index] = _Watch(holder, self._ended.append)
            watch.allocation = index
        return index

    def free(self, allocation: int) -> None:
        self._watches.pop(allocation, None)
        self.trace.events.append(Free(allocation))

    def allocate_real(self, tensor: torch.Tensor, op: OpRecord) -> None:
        """Record the storage of a tensor that cannot be weightless."""
        storage = tensor.untyped_storage()
        if self.is_recording and storage.nbytes():
            allocation = Allocation(storage.nbytes(), op, op.layer, form=form_of(tensor))
            index = self.allocate(allocation, holder=storage)
            self._real_allocations[torch_internals.storage_identity(storage)] = index

    def real_allocation(self, storage: torch.UntypedStorage) -> int | None:
        index = self._real_allocations.get(torch_internals.storage_identity(storage), -1)
        # A freed storage's identity may have passed to another.
        return index if index in self._watches and self._watches[index]() is storage else None

    def resize(self, record: StorageRecord, nbytes: int) -> None:
        old = record.allocation
        if nbytes == record.version.nbytes:
            return
        record.overwrite(Version(nbytes, record.version.dtype, True, None))
        record.allocation = None
        if not self.is_recording:
            return
        op = self.op("resize_")
        if nbytes:
            allocation = Allocation(nbytes, op, record.layer, form=_form_at(record, nbytes))
            record.allocation = self.allocate(allocation, holder=record)
            self.spaces.settle(record, record.residence)
        if old is not None:
            self.free(old)

    def hold(self, allocation: int | None, use: Use, layer: str | None = None) -> None:
        if allocation is not None and self.uses.get(allocation) != use:
            self.trace.events.append(Held(allocation, use, layer))
            if use != "saved":
                self.uses[allocation] = use

    def mark(self, mark: Mark | Emptied) -> None:
        self.record_frees()
        self.trace.events.append(mark)

    def start_skipping(self) -> None:
        self._skipping_from = len(self.trace.events)

    def stop_skipping(self, left_out: list[StorageRecord]) -> None:
        self.record_frees()
        kept = self._watches.keys() - {record.allocation for record in left_out}
        self.trace.skipped.update(set(range(self._skipping_from, len(self.trace.events))) - kept)

    @property
    def unrecorded_frees(self) -> int:
        return len(self._ended)

    def record_frees(self) -> None:
        """Write down the frees that have happened since the last call."""
        while self._ended:
            # One at a time: the collector may append at any moment.
            self.free(self._ended.popleft().allocation)

    def adopt(
        self, tensor: torch.Tensor, *, from_weights: bool = False, cls: type[Phantom] = Phantom
    ) -> Phantom:
        """A phantom with a real or meta tensor's layout and values. The tensor is only read."""
        if isinstance(tensor, Phantom):
            return alias(tensor, cls)
        real = tensor.untyped_storage()
        key = torch_internals.storage_identity(real)
        if key not in self._adopted:
            version = Version(real.nbytes(), tensor.dtype, from_weights or tensor.is_meta, None)
            version.data = None if tensor.is_meta else real
            self._borrowed.append(version)
            record = StorageRecord(version, self, ROOT, form_of(tensor))
            phantom = new_phantom(record, layout_of(tensor), cls)
            self._adopted[key] = real, storage_of(phantom)
        else:
            phantom = phantom_over(self._adopted[key][1], layout_of(tensor), cls)
        storage = self._adopted[key][1]
        if self.registered is not None and key not in self.registered:
            # By the tensor that is named, so that a slice of a data set counts at its own size.
            named = max(storage.record.unregistered_bytes, logical_bytes(tensor))
            storage.record.unregistered_bytes = min(named, real.nbytes())
            # Moving a model to a GPU moves its parameters, but no other tensor that it can reach.
            if tensor.is_cpu and not from_weights and storage.record.residence is None:
                self.spaces.find(storage.record, storage.record.unregistered_bytes)
        return phantom

    def records_of(self, tensor: torch.Tensor) -> list[StorageRecord]:
        """As ``records_in``, but a real tensor gives the record that stands for its storage."""
        if isinstance(tensor, Phantom):
            return [record_of(tensor)]
        # The wrappers of `vmap` and `grad` have no storage of their own.
        tensor = torch_internals.without_transforms(tensor)
        is_real = not torch_internals.overrides_dispatch(type(tensor))
        if (
            is_real
            and is_dense(tensor)
            and not is_lazy(tensor)
            and torch_internals.has_storage(tensor)
        ):
            tensor = self.adopt(tensor, from_weights=tensor.requires_grad)
        return records_in(tensor)

    def note_read(self, record: StorageRecord) -> None:
        """Memory that the model does not register, such as a teacher's, counts once it is read."""
        if not self.is_recording or self.position.phase == "start":
            return
        record.is_unread = False
        if record.unregistered_bytes and record.allocation is None:
            op = self.op("unregistered")
            nbytes = record.unregistered_bytes
            allocation = Allocation(nbytes, op, op.layer, "unregistered", _form_at(record, nbytes))
            record.allocation = self.allocate(allocation, holder=record)
            self.spaces.settle(record, record.residence)

    def alive(self) -> dict[int, Allocation]:
        """By position, the allocations that could yet be freed."""
        self.record_frees()
        return {index: cast(Allocation, self.trace.events[index]) for index in self._watches}

    def holder_of(self, allocation: int) -> object:
        """The object with which one of those is freed."""
        return self._watches[allocation]()

    def device_bytes(self) -> int:
        """The bytes that are allocated on the device now."""
        self.was_asked_for_bytes = True
        self.record_frees()
        events = self.trace.events
        gone = {event.allocation for event in events if type(event) is Free}
        gone |= self.spaces.hosted()
        return sum(
            event.nbytes
            for index, event in enumerate(events)
            if type(event) is Allocation and index not in gone
        )

    def release_dropped(self) -> None:
        """Let go of what stands for real tensors that are gone, such as an earlier batch."""
        for key, (real, _) in list(self._adopted.items()):
            if torch_internals.has_no_tensor(real):
                # The record of values may still hold it, which a real run would not.
                if (allocation := self.real_allocation(real)) is not None:
                    self.free(allocation)
                del self._adopted[key]

    def has_phantoms(self) -> bool:
        """After ``close``, whether any phantom of this trace is still alive."""
        return self._token_watch() is not None

    def forget_adopted(self) -> None:
        """Leave the twin as the only holder of its storages, so that it can free them."""
        self._adopted.clear()

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.values.read(tensor)

    def leftover(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return self.values.leftover(tensor)

    def stop(self) -> None:
        """Stop recording. What is still allocated is never freed in the trace."""
        self.record_frees()
        self._watches.clear()
        self.spaces.finish()
        self.is_recording = False

    def close(self) -> None:
        """The twin is full of cycles, and must not keep the user's memory until they are found."""
        self.stop()
        for version in self._borrowed:
            version.data = None
        self._adopted.clear()
        self.values.close()
        self.position.close()
        self.token = None


def _form_at(record: StorageRecord, nbytes: int) -> Form:
    """A storage keeps its first tensor's shape only at the size of that tensor."""
    dtype = record.version.dtype
    if record.form and math.prod(record.form[0] or ()) * dtype.itemsize == nbytes:
        return record.form
    return flat_form(nbytes, dtype)
