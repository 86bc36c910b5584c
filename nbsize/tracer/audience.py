"""Decides who is told that a twin is on a GPU.

To torch's C++ a phantom is on the CPU, and torch's own Python must agree with it. The model's code,
and that of the libraries that it is built from, hears of the card and so takes its GPU branch.
"""

import functools
from types import FrameType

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
    """Whether the calling function has ``"cpu"`` in its own text.

    A name that it got from elsewhere was most likely set on this machine, by a line such as
    ``device = "cuda" if torch.cuda.is_available() else "cpu"``.
    """
    while frame.f_back and frame.f_globals.get("__name__") in _SPEAK_FOR_THEIR_CALLER:
        frame = frame.f_back
    return "cpu" in frame.f_code.co_consts


@functools.lru_cache(maxsize=1024)
def _module_hears(name: object) -> bool:
    return name in _SPEAK_FOR_THEIR_CALLER or str(name).partition(".")[0] not in _TOLD_OF_NO_GPU
