"""What an op does to memory, worked out once per distinct call on meta tensors.

A transformer repeats the same few hundred calls thousands of times, and meta kernels are slow,
so the tracer looks an effect up by the call's signature instead of running the kernel again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbsize.introspect import torch_internals
from nbsize.introspect.tensors import dtype_name, tensors_in
from nbsize.introspect.torch_internals import Op
from nbsize.records.trace import Form
from nbsize.tracer.kernels.allowances import Allowance, allowance_for
from nbsize.tracer.kernels.flops import count_flops
from nbsize.tracer.kernels.rules import KernelRules

#: Shape, strides, storage offset, dtype.
Layout = tuple[Sequence[int], Sequence[int], int, torch.dtype]

# In a signature a tensor is ``(TENSOR, layout, storage bytes)``, a list ``(LIST, *items)`` and a
# float or bool ``(type, value)``, since 1, 1.0 and True are equal but promote differently.
TENSOR, LIST = "tensor", "list"

_META = torch.device("meta")


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype  # type: ignore[return-value]


def contiguous_layout(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return shape, strides[-2::-1], 0, dtype


def form_of(tensor: torch.Tensor) -> Form:
    return tuple(tensor.shape), dtype_name(tensor.dtype)


def flat_form(nbytes: int, dtype: torch.dtype) -> Form:
    """The shape and dtype to show for a storage that no single tensor covers."""
    return (nbytes // dtype.itemsize,), dtype_name(dtype)


def view_of(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    shape, strides, offset, dtype = layout
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


@dataclass(frozen=True, slots=True)
class OpCall:
    """An op and the signature of its arguments, from which they can be rebuilt."""

    op: Op
    args: tuple[Any, ...]
    keywords: tuple[str, ...]

    def arguments(
        self, tensor: Callable[[Layout, int], torch.Tensor], device: torch.device
    ) -> tuple[list[Any], dict[str, Any]]:
        """``tensor(layout, storage bytes)`` supplies each tensor, in order."""

        def thaw(item: Any) -> Any:
            if type(item) is not tuple:
                return device if isinstance(item, torch.device) else item
            if item[0] is TENSOR:
                return tensor(item[1], item[2])
            return [thaw(member) for member in item[1:]] if item[0] is LIST else item[1]

        values = [thaw(item) for item in self.args]
        split = len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[split:], strict=True))
        names = torch_internals.argument_names(self.op)
        if "device" in names[split:]:
            kwargs["device"] = device
        kwargs.pop("pin_memory", None)
        return values[:split], kwargs


@dataclass(frozen=True, slots=True)
class Result:
    """A tensor that an op returns. Storages are numbered inputs first, then new ones."""

    layout: Layout
    storage: int
    #: The op returns this very input, as in-place ops do.
    same_as: int | None = None


@dataclass(frozen=True, slots=True)
class Effect:
    """What one call does to memory."""

    call: OpCall
    #: Such as ``aten::add.Tensor``.
    name: str
    #: What the op returns, with a ``Result`` for each tensor.
    returns: Any
    #: Bytes, dtype and form of each storage that it allocates.
    new_storages: Sequence[tuple[int, torch.dtype, Form]]
    #: Inputs whose values it overwrites, and inputs whose layout or storage it changes.
    written: Sequence[int]
    reshaped: Sequence[tuple[int, Result]]
    scratch_bytes: int
    #: What its kernel could hold beyond that, where the rules cannot tell.
    allowance: Allowance | None
    flops: int | None
    #: False for ops such as ``zeros_like``, which take only a shape from their input.
    reads_values: bool
    #: The commonest case: all that it returns or reshapes is one tensor, in its only new storage.
    makes_one_tensor: bool


#: By op, signature and default dtype: its effect, or the meta kernel's complaint. It is for one
#: device.
OpCache = dict[tuple[int, tuple[Any, ...], tuple[str, ...], torch.dtype], Effect | Exception]


def work_out(call: OpCall, rules: KernelRules) -> Effect:
    """Raises whatever the meta kernel raises, or ``RuleError`` if one of the rules fails."""
    inputs: list[torch.Tensor] = []
    before: list[tuple[Layout, int]] = []

    def meta_tensor(layout: Layout, nbytes: int) -> torch.Tensor:
        shape, strides, offset, dtype = layout
        # Both are many times faster on meta than `view_of`.
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        if offset or tensor.untyped_storage().nbytes() != nbytes:
            whole = torch.empty(nbytes // dtype.itemsize, dtype=dtype, device=_META)
            tensor = whole.as_strided(shape, strides, offset)
        inputs.append(tensor)
        before.append((layout, nbytes // dtype.itemsize * dtype.itemsize))
        return tensor

    op = call.op
    args, kwargs = call.arguments(meta_tensor, _META)
    numbers = {storage_key(tensor): index for index, tensor in enumerate(inputs)}
    positions = {id(tensor): index for index, tensor in enumerate(inputs)}
    returned = rules.run_kernel(op, args, kwargs)
    written = [positions[id(tensor)] for tensor in written_tensors(op, args, kwargs)]
    overwritten = set(written)
    new_storages: list[tuple[int, torch.dtype, Form]] = []

    def result(tensor: torch.Tensor) -> Result:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError(f"{op} returns a tensor that is not dense.")
        key = storage_key(tensor)
        if key not in numbers:
            numbers[key] = len(inputs) + len(new_storages)
            new_storages.append((tensor.untyped_storage().nbytes(), tensor.dtype, form_of(tensor)))
        elif tensor.storage_offset() and (index := numbers[key] - len(inputs)) >= 0:
            # Several results lie side by side in one buffer.
            nbytes, dtype, _ = new_storages[index]
            new_storages[index] = nbytes, dtype, flat_form(nbytes, dtype)
        position = positions.get(id(tensor))
        return Result(
            layout_of(tensor), numbers[key], position if position in overwritten else None
        )

    reshaped = []
    for index in written:
        tensor = inputs[index]
        layout, nbytes = before[index]
        key = storage_key(tensor)
        if numbers.get(key) == index and tensor.untyped_storage().nbytes() > nbytes:
            del numbers[key]
        if layout_of(tensor) != layout or numbers.get(key) != index:
            reshaped.append((index, result(tensor)))
    name = op.overloadpacket.__name__
    returns = map_tensors(result, returned)
    is_new = type(returns) is Result and returns.storage >= len(inputs)
    scratch_bytes = rules.scratch_bytes(op, returned, args, kwargs)
    # A third of all calls only make views, which the trace leaves out.
    is_recorded = bool(new_storages or written or scratch_bytes)
    return Effect(
        call,
        op.name(),
        returns,
        new_storages,
        written=() if torch.Tag.inplace_view in op.tags else written,
        reshaped=reshaped,
        scratch_bytes=scratch_bytes,
        allowance=allowance_for(rules, op, returned, args, kwargs) if is_recorded else None,
        flops=count_flops(op, returned, args, kwargs) if is_recorded else 0,
        reads_values=not (name.endswith("_like") or name.startswith("new_")),
        makes_one_tensor=is_new and len(new_storages) == 1 and not reshaped,
    )


def written_tensors(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    if written := torch_internals.written_arguments(op):
        for name, value in torch_internals.named_arguments(op, args, kwargs).items():
            if name in written:
                yield from tensors_in(value)


def map_tensors(convert: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """Convert each tensor in an op's arguments or results, which nest only in lists and tuples."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(convert, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def storage_key(tensor: torch.Tensor) -> int:
    return torch_internals.storage_identity(tensor.untyped_storage())
