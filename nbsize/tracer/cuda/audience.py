"""Decides who is told that a twin is on a GPU.

To torch's C++ a phantom is on the CPU, and torch's own Python must agree with it. The model's code,
and that of the libraries that it is built from, hears of the card and so takes its GPU branch.
"""

import dis
import functools
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from nbsize.libraries import quirks

_TOLD_OF_NO_GPU = frozenset({"torch", "nbsize", *quirks.TOLD_OF_NO_GPU})
#: The parts of torch that only pass on what their caller has said of devices.
_SPEAK_FOR_THEIR_CALLER = frozenset(
    {
        "torch.amp.autocast_mode",
        "torch.autograd.graph",
        "torch.nn.attention.flex_attention",
        "torch.nn.modules.module",
    }
)
#: An exported graph has the device that it was exported on written into it.
_GENERATED_GRAPH = "<eval_with_key>"


def hears_of_gpu(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith(_GENERATED_GRAPH)
    return not is_generated and _module_hears(frame.f_globals.get("__name__"))


def spells_out_cpu(frame: FrameType) -> bool:
    """Whether the call that is being made has ``"cpu"`` itself among its arguments.

    A name that it got from elsewhere was most likely set on this machine, by a line such as
    ``device = "cuda" if torch.cuda.is_available() else "cpu"``.
    """
    while frame.f_back and frame.f_globals.get("__name__") in _SPEAK_FOR_THEIR_CALLER:
        frame = frame.f_back
    return "cpu" in frame.f_code.co_consts and _has_cpu_argument(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _has_cpu_argument(code: CodeType, offset: int) -> bool:
    """Reads the bytecode back from the call, until it leaves the call's text or meets another."""
    *earlier, call = (item for item in dis.get_instructions(code) if item.offset <= offset)
    arguments = takewhile(lambda item: _is_within(item, call), reversed(earlier))
    steps = [item for item in arguments if item.opname not in ("PRECALL", "KW_NAMES", "PUSH_NULL")]
    for index, step in enumerate(steps):
        if step.opname.startswith("CALL"):
            # Such a call may be `torch.device("cpu")`.
            return [item.argval for item in steps[index + 1 : index + 3]] == ["cpu", "device"]
        if step.opname == "LOAD_CONST" and step.argval == "cpu":
            return True
    return False


def _is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether one instruction's source text lies inside another's.

    False if Python keeps no positions.
    """
    part: Any = inner.positions
    whole: Any = outer.positions
    if None in (*part, *whole):
        return False
    starts_inside = (part.lineno, part.col_offset) >= (whole.lineno, whole.col_offset)
    ends_inside = (part.end_lineno, part.end_col_offset) <= (whole.end_lineno, whole.end_col_offset)
    return starts_inside and ends_inside


@functools.lru_cache(maxsize=1024)
def _module_hears(name: object) -> bool:
    return name in _SPEAK_FOR_THEIR_CALLER or str(name).partition(".")[0] not in _TOLD_OF_NO_GPU
