"""Answers ``torch.cuda`` and ``torch.mps`` during a trace, so that neither starts the driver.

The model is told of the card that is being sized. Everything else is told that there is no GPU,
also on a machine that has one, and so a trace is the same on every machine.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from nbsize.hardware.allocator import EMPTY_CACHE
from nbsize.hardware.amd_cards import is_torch_for_rocm
from nbsize.hardware.device import Hardware
from nbsize.introspect import torch_internals
from nbsize.introspect.patching import diverted
from nbsize.introspect.stack import first_outside, is_caused_by_a, running_caches, with_causes
from nbsize.tracer.cuda import build
from nbsize.tracer.cuda.callers import hears_of_gpu
from nbsize.tracer.cuda.calls import CudaCalls
from nbsize.tracer.cuda.mixed_precision import as_on_a_gpu
from nbsize.tracer.cuda.streams import stream_answers
from nbsize.tracer.mps.queries import mac_answers
from nbsize.tracer.recorder import Recorder

#: What ``"cuda"`` gives as its total, since it is no particular card.
_ANY_CARD_BYTES = 80 * 2**30
#: torch raises a plain ``RuntimeError`` for it, from C++.
_WITHOUT_MPS = "not linked with support for mps"
_BUS_BITS = 1024
WITHOUT_GPU = {"is_available": False, "device_count": 0, "current_accelerator": None}
#: These would change the user's real GPU, whoever calls them.
_IGNORED = (
    *("empty_cache", "manual_seed", "manual_seed_all", "reset_max_memory_allocated"),
    *("reset_peak_memory_stats", "set_device", "set_rng_state", "synchronize"),
    *("seed", "set_per_process_memory_fraction"),
)
_ABOUT_STREAMS = ("current_stream", "default_stream", "stream", "set_stream")
#: Each with the type of GPU that it speaks of. None is whichever the machine has.
_NAMESPACES = {
    **dict.fromkeys((torch.cuda, torch.cuda.memory), "cuda"),
    **dict.fromkeys((torch.mps, torch.backends.mps), "mps"),
    **dict.fromkeys((torch.accelerator, torch.accelerator.memory), None),
}
_OLD_CONSTRUCTORS = [
    f"{kind}Tensor" for kind in ("Bool", "Byte", "Int", "Long", "Half", "Float", "Double")
]


class NeedsGpu(RuntimeError):
    """Something asked for a real GPU."""


def lacks_gpu(error: BaseException) -> bool:
    plain = (item for item in with_causes(error) if type(item) is RuntimeError)
    return any(_WITHOUT_MPS in str(item) for item in plain) or is_caused_by_a(error, NeedsGpu)


@contextmanager
def answering(hardware: Hardware, recorder: Recorder, calls: CudaCalls) -> Iterator[None]:
    if calls.has_own_queries:
        yield
        return

    def answer(
        name: str, is_ours: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        caller = first_outside(sys._getframe())
        if name == EMPTY_CACHE and is_ours and hardware.is_gpu:
            recorder.op(EMPTY_CACHE)
        if name in _IGNORED:
            return None
        if name == "get_rng_state":
            return torch.get_rng_state()
        caches = running_caches(caller)
        # Such an answer may be in the cache already, and one trace should be like the next.
        if caches and name in WITHOUT_GPU:
            return original(*args, **kwargs)
        if is_ours and calls.says_cuda and hears_of_gpu(caller):
            calls.has_answered = True
            misled.update(caches)
            return of_card[name](*args, **kwargs)
        return WITHOUT_GPU[name] if name in WITHOUT_GPU else original(*args, **kwargs)

    def version(real: Callable[[str], str | None], name: str) -> str | None:
        caller = first_outside(sys._getframe())
        if not hears_of_gpu(caller):
            return real(name)
        calls.has_answered = True
        misled.update(running_caches(caller))
        return build.version_for(hardware, name)

    def forget() -> None:
        for cache in misled:
            cache.cache_clear()

    streams = stream_answers(recorder)
    describe = mac_answers if hardware.is_mps else card_answers
    of_card = describe(hardware, recorder.device_bytes) if calls.says_cuda else {}
    if of_card:
        of_card |= {name: streams[name] for name in _ABOUT_STREAMS}
    #: Cached functions that have been told of the card, which the user's real run must not be.
    misled: set[Any] = set()
    with ExitStack() as stack:
        stack.callback(forget)
        if hardware.is_cuda:
            stack.enter_context(as_on_a_gpu(recorder.trace))
        if hardware.is_cuda and calls.says_cuda and hardware.is_rocm != is_torch_for_rocm():
            # Through a diversion, so that other threads and imports get the real versions.
            versions = SimpleNamespace(read=build.real_version)
            stack.enter_context(diverted(versions, "read", version))
            stack.enter_context(build.versions_from(lambda name: versions.read(name)))
        for name in {*WITHOUT_GPU, *_IGNORED, "get_rng_state", *of_card}:
            for owner, gpu_type in _NAMESPACES.items():
                if hasattr(owner, name):
                    is_ours = gpu_type in (None, hardware.device_type)
                    reply = functools.partial(answer, name, is_ours)
                    stack.enter_context(diverted(owner, name, reply))
        stack.enter_context(
            diverted(torch.mps, "Event", functools.partial(_instead, streams["Event"]))
        )
        for owner in (torch, torch.cuda):
            for name in ("Stream", "Event"):
                make = functools.partial(_instead, streams[name])
                stack.enter_context(diverted(owner, name, make))
        stack.enter_context(diverted(torch.cuda, "device", lambda *args: nullcontext()))
        stack.enter_context(diverted(torch, "Generator", lambda original, device=None: original()))
        for name in _OLD_CONSTRUCTORS:
            make = functools.partial(_instead, getattr(torch, name))
            stack.enter_context(diverted(torch.cuda, name, make))
        for owner, name in torch_internals.STARTS_CUDA:
            if hasattr(owner, name):
                stack.enter_context(diverted(owner, name, _start_no_driver))
        yield


def constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _instead(function: Callable[..., Any], original: object, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def refuse_to_start(start: Callable[[], None]) -> NoReturn:
    raise NeedsGpu("This call needs a real GPU, and nbsize never uses one for sizing.")


def _start_no_driver(start: Callable[[], None]) -> None:
    if not torch.cuda.is_initialized():
        refuse_to_start(start)
    start()


def _as_rocm_names_it(card: str) -> str:
    """Code looks for "AMD", "Instinct" or "Radeon" in the name."""
    return f"AMD {'Radeon' if card.startswith('RX') else 'Instinct'} {card}"


def card_answers(
    hardware: Hardware, device_bytes: Callable[[], int]
) -> dict[str, Callable[..., Any]]:
    """By their names in ``torch.cuda``, functions that describe the card."""
    assert hardware.capability is not None
    total = hardware.memory_bytes or _ANY_CARD_BYTES
    major, minor = hardware.capability
    name = _as_rocm_names_it(hardware.name) if hardware.is_rocm else hardware.name
    properties = SimpleNamespace(
        name=name,
        # It is meant for ROCm, and a CUDA build gives the name. Inductor reads it.
        gcnArchName=hardware.architecture or name,
        major=major,
        minor=minor,
        total_memory=total,
        multi_processor_count=hardware.multiprocessors,
        max_threads_per_multi_processor=hardware.threads_per_multiprocessor,
        warp_size=hardware.warp_size,
        is_integrated=0,
        # In bits and kHz, with two transfers a clock. Only their product means anything.
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=hardware.most_bytes_per_second * 8 // (2 * _BUS_BITS * 1000),
    )
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": name,
        "get_device_capability": hardware.capability,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "is_tf32_supported": hardware.has_tf32,
        "memory_summary": "",
    }

    def in_use(device: object = None) -> int:
        return device_bytes()

    return {
        **{name: constant(value) for name, value in constants.items()},
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), in_use),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), in_use),
        "mem_get_info": lambda device=None: (
            max(total - hardware.context_bytes - in_use(), 0),
            total,
        ),
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or hardware.is_ampere_or_later
        ),
    }
