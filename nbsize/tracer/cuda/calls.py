"""Answers for a twin's tensors as if they were on a GPU, and follows moves to and from it.

No call that names CUDA may reach torch, which would start the driver before any op is dispatched.
Each goes to the phantoms' CPU instead, and ``spaces.py`` is told which memory was meant.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbsize.introspect import function_modes
from nbsize.introspect.distributed_internals import FSDP_MOVES
from nbsize.introspect.patching import diverted
from nbsize.tracer.cuda.audience import hears_of_gpu, spells_out_cpu
from nbsize.tracer.phantom import Phantom
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.spaces import Residence, Spaces, host_residence
from nbsize.tracer.storage import storage_of

GPU = torch.device("cuda", 0)
#: What a host tensor gives as its device. Only this very object is sure to mean the host.
_HOST = torch.device("cpu")
REMEMBERED_CPU = (
    'A device that the code remembers as "cpu" in a variable is counted as the GPU, since that '
    'variable would usually say "cuda" on a machine with one. To put a tensor in host memory, '
    'call .cpu() or write "cpu" in the call itself.'
)
#: What each question gets on the device, and on the host.
_ANSWERS: dict[Any, tuple[Any, Any]] = {
    Tensor.device.__get__: (GPU, _HOST),
    Tensor.is_cuda.__get__: (True, False),  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: (False, True),  # type: ignore[attr-defined]
    Tensor.get_device: (0, -1),
}

_CUDA_TYPES = "torch.cuda."

Place = Literal["device", "host"]


class CudaCalls(TorchFunctionMode):
    """Without ``says_cuda`` the twin admits to the CPU, but a call may still name CUDA."""

    def __init__(self, recorder: Recorder, *, says_cuda: bool) -> None:
        super().__init__()
        self.says_cuda = says_cuda
        #: Whether the model has been told anything that it would not have been on the CPU.
        self.has_answered = False
        self._recorder = recorder
        self._spaces = recorder.spaces
        self._handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(function_modes.factories(), self._make),
            **dict.fromkeys(_ANSWERS, self._answer),
            Tensor.to: self._to,
            Tensor.type_as: self._to,
            Tensor.type: self._type,
            Tensor.new_tensor: self._make_beside,
            Tensor.cuda: functools.partial(self._send, "device"),
            Tensor.cpu: functools.partial(self._send, "host"),
        }

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A mode would otherwise turn the fast paths of torch's transformer layers off.
            stack.enter_context(diverted(torch.overrides, "has_torch_function", self._unnoticed))
            stack.enter_context(function_modes.also_in_callbacks(self))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        handler = self._handlers.get(func)
        if handler is not None:
            return handler(_caller(), func, args, kwargs or {})
        if not kwargs:
            return func(*args)
        if "device" in kwargs:
            return self._make(_caller(), func, args, kwargs)
        return func(*args, **kwargs)

    def _unnoticed(self, has_torch_function: Callable[[Any], bool], arguments: Any) -> bool:
        with function_modes.without(self):
            return has_torch_function(arguments)

    def _is_told(self, caller: FrameType) -> bool:
        return self.says_cuda and hears_of_gpu(caller)

    def _answer(self, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_told(caller) or args[0].is_meta:
            return func(*args, **kwargs)
        self.has_answered = True
        return _ANSWERS[func][_residence_of(args[0]) is not None]

    def _place_named(self, device: Any, caller: FrameType) -> Place | None:
        """Where ``device`` sends a tensor. None if it means no move, or names no real device."""
        kind = "cuda" if isinstance(device, int) else torch.device(device).type
        if kind == "cuda":
            return "device"
        if kind != "cpu" or not self._is_told(caller):
            return None
        if device is _HOST or spells_out_cpu(caller):
            return "host"
        self._recorder.trace.assume(REMEMBERED_CPU)
        return "device"

    def _make(self, caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A factory, or any other function that is given a device."""
        kwargs = kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else dict(kwargs)
        device = kwargs.get("device")
        given = args[0] if args and isinstance(args[0], Tensor) else None
        has_default = given is None and func in self._handlers
        if device is None and has_default:
            device = function_modes.default_gpu()
        if device is None and has_default and self._is_told(caller):
            return self._call_in(Residence("default"), func, args, kwargs)
        place = None if device is None else self._place_named(device, caller)
        if place is None:
            return func(*args, **kwargs)
        kwargs["device"] = "cpu"
        if given is not None and func in (torch.as_tensor, torch.asarray):
            return func(self._moved(given, place), *args[1:], **kwargs)
        return self._call_in(Residence("chosen") if place == "host" else None, func, args, kwargs)

    def _make_beside(self, caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("device") is not None:
            return self._make(caller, func, args, kwargs)
        return self._call_in(_residence_of(args[0]), func, args, kwargs)

    def _call_in(self, residence: Residence | None, func: Any, args: Any, kwargs: Any) -> Any:
        with self._spaces.making_in(residence):
            return func(*args, **kwargs)

    def _to(self, caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, *rest = args
        wanted = rest[0] if rest else kwargs.get("device", kwargs.get("other"))
        place: Place | None = None
        if isinstance(wanted, Tensor):
            place = "host" if _residence_of(wanted) else "device"
        elif isinstance(wanted, str | int | torch.device):
            site = caller.f_globals.get("__name__", ""), caller.f_code.co_name
            place = FSDP_MOVES.get(site) or self._place_named(wanted, caller)
            if place is not None and rest:
                rest[0] = "cpu"
            elif place is not None:
                kwargs = kwargs | {"device": "cpu"}
        return self._moved(tensor, place, lambda item: func(item, *rest, **kwargs))

    def _type(self, caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The old way to name a dtype and a device at once, as ``torch.cuda.FloatTensor``."""
        tensor, wanted = args[0], args[1] if args[1:] else kwargs.get("dtype")
        if wanted is None:
            is_on_gpu = self._is_told(caller) and _residence_of(tensor) is None
            return func(tensor).replace("torch.", _CUDA_TYPES) if is_on_gpu else func(tensor)
        if isinstance(wanted, str) and wanted.startswith(_CUDA_TYPES):
            wanted = getattr(torch.cuda, wanted.removeprefix(_CUDA_TYPES))
        if not getattr(wanted, "is_cuda", False):
            return func(*args, **kwargs)
        return self._moved(tensor, "device", lambda item: Tensor.to(item, wanted.dtype))

    def _send(self, place: Place, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        layout = {"memory_format": kwargs["memory_format"]} if "memory_format" in kwargs else {}
        return self._moved(args[0], place, lambda item: Tensor.to(item, "cpu", **layout))

    def _moved(
        self,
        tensor: Tensor,
        place: Place | None,
        convert: Callable[[Tensor], Tensor] = lambda same: same,
    ) -> Tensor:
        origin = _residence_of(tensor)
        can_move = place is not None and self._spaces.has_host and isinstance(tensor, Phantom)
        if not can_move or (origin is not None) == (place == "host"):
            return convert(tensor)
        if origin is not None and origin.reason == "found":
            origin.reason = "default"
        destination = Residence("chosen") if place == "host" else None
        moved: Tensor = _Move.apply(tensor, self._spaces, origin, destination, convert)
        return moved


class _Move(torch.autograd.Function):
    """A copy from one memory to the other, whose gradient is copied back."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        tensor: Tensor,
        spaces: Spaces,
        origin: Residence | None,
        destination: Residence | None,
        convert: Callable[[Tensor], Tensor],
    ) -> Tensor:
        with spaces.making_in(destination):
            converted = convert(tensor)
            return tensor.clone() if converted is tensor else converted

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        tensor, ctx.spaces, ctx.origin = inputs[:3]
        ctx.dtype = tensor.dtype

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        with ctx.spaces.making_in(ctx.origin):
            return gradients[0].to(ctx.dtype, copy=True), None, None, None, None


def _caller() -> FrameType:
    """The frame that made the call being handled, past other modes such as a default device."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


def _residence_of(tensor: Tensor) -> Residence | None:
    """Only a phantom can be on the host. A sparse tensor, say, is taken to be on the device."""
    return host_residence(storage_of(tensor).record) if isinstance(tensor, Phantom) else None
