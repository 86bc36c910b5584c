"""The storage behind a phantom: no memory, only what the tracer knows of it.

That includes which op wrote the storage and from what, so that its values can be computed later.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch

from nbsize.introspect import torch_internals
from nbsize.records.trace import Form
from nbsize.tracer.op_cache import Effect

if TYPE_CHECKING:
    from nbsize.tracer.spaces import Residence


Storage = torch.UntypedStorage


class Version:
    """One state of a storage's bytes. With neither ``data`` nor ``write`` they are unknown."""

    __slots__ = ("data", "dtype", "from_weights", "holder", "nbytes", "number", "write")

    def __init__(
        self,
        nbytes: int,
        dtype: torch.dtype,
        from_weights: bool,
        write: "Write | None",
        number: int = 0,
    ) -> None:
        self.nbytes = nbytes
        self.dtype = dtype
        #: Depends on a weight, or on something else whose values a real run may not share.
        self.from_weights = from_weights
        self.write = write
        #: Which of that op's storages it is, numbered as in its effect.
        self.number = number
        self.data: Storage | None = None
        self.holder: weakref.ref[Any] | None = None

    @property
    def current(self) -> bool:
        """Whether a tensor still has these bytes, so that the model may yet ask for them."""
        record = self.holder() if self.holder else None
        return record is not None and record.version is self


class Write:
    """One run of an op, with what it read, so that it can be replayed."""

    __slots__ = ("effect", "order", "reads")

    def __init__(self, effect: Effect, reads: Sequence[Version], order: int) -> None:
        self.effect = effect
        self.reads = reads
        self.order = order


def ancestry(version: Version) -> Iterator[Version]:
    """Yield ``version`` and every version that it was computed from, each once."""
    pending, seen = [version], {version}
    while pending:
        yield (item := pending.pop())
        unseen = set(item.write.reads) - seen if item.write else set()
        seen |= unseen
        pending += unseen


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Owner(Protocol):
    """The trace that a storage belongs to."""

    #: Each of the trace's storages refers to this, so that it lives as long as any of them does.
    token: object

    def read(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def leftover(self, tensor: torch.Tensor) -> torch.Tensor | None: ...

    def resize(self, record: "StorageRecord", nbytes: int) -> None: ...


class StorageRecord:
    """What the tracer knows of one storage.

    The record lives exactly as long as the storage, so the moment it is collected is the moment of
    the free.
    """

    __slots__ = (
        "__weakref__",
        "allocation",
        "form",
        "is_looked_at",
        "is_unread",
        "is_weight",
        "layer",
        "owner",
        "residence",
        "token",
        "unregistered_bytes",
        "version",
        "was_read_by_backward",
    )

    def __init__(
        self, version: Version, owner: Owner, layer: str, form: Form | None = None
    ) -> None:
        self.owner = owner
        #: The layer that ops on it are charged to while an optimizer runs.
        self.layer = layer
        #: Its position in the trace, if it has one.
        self.allocation: int | None = None
        #: That of the tensor that it was made for.
        self.form = form
        self.token = owner.token
        self.is_unread = True
        #: Whether a view of it has been made, or its values have been asked for. Neither is an op.
        self.is_looked_at = False
        self.is_weight = False
        #: Set if it is, or once was, in the host memory of a GPU.
        self.residence: Residence | None = None
        #: For real memory that the model does not register, the size that counts once it is read.
        self.unregistered_bytes = 0
        self.was_read_by_backward = False
        self.overwrite(version)

    def overwrite(self, version: Version) -> None:
        self.version = version
        version.holder = weakref.ref(self)

    def forget_values(self) -> None:
        """After a write that cannot be replayed."""
        self.overwrite(Version(self.version.nbytes, self.version.dtype, True, None))


class PhantomStorage(torch.UntypedStorage):
    """Resizing a storage is no op that a dispatch mode sees, so it is caught here."""

    # On the storage, so that views share it and `tensor.data = other` carries it along.
    record: StorageRecord

    def resize_(self, size: int) -> Self:
        self.record.owner.resize(self.record, size)
        return self

    def nbytes(self) -> int:
        return self.record.version.nbytes

    def data_ptr(self) -> int:
        """Models compare addresses to find ties, and test them for alignment."""
        return id(self.record) << 12

    def size(self) -> int:
        return self.nbytes()


def storage_of(phantom: torch.Tensor) -> PhantomStorage:
    """A phantom's storage, even if it is a lazy parameter, which refuses to give it."""
    with torch_internals.without_subclass_functions():
        return phantom.untyped_storage()  # type: ignore[return-value]


def record_of(phantom: torch.Tensor) -> StorageRecord:
    storage: PhantomStorage = phantom.untyped_storage()  # type: ignore[assignment]
    return storage.record
