"""The names that transformers' ``TrainingArguments`` has for bitsandbytes' optimizers."""

import copy
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, float32, nn

from nbsize.introspect.patching import diverted

#: The class in ``bitsandbytes.optim``, by name.
NAMES = {
    "adamw_8bit": "AdamW8bit",
    "adamw_bnb_8bit": "AdamW8bit",
    "ademamix": "AdEMAMix",
    "ademamix_8bit": "AdEMAMix8bit",
    "lion_8bit": "Lion8bit",
    "lion_32bit": "Lion32bit",
    "paged_adamw_8bit": "PagedAdamW8bit",
    "paged_adamw_32bit": "PagedAdamW32bit",
    "paged_ademamix_8bit": "PagedAdEMAMix8bit",
    # PagedAdEMAMix32bit has two moments, and the AdEMAMix that Trainer pages has three.
    "paged_ademamix_32bit": "PagedAdEMAMix",
    "paged_lion_8bit": "PagedLion8bit",
    "paged_lion_32bit": "PagedLion32bit",
    "rmsprop_bnb": "RMSprop",
    "rmsprop_bnb_8bit": "RMSprop8bit",
    "rmsprop_bnb_32bit": "RMSprop32bit",
}
PAGED = (
    "A paged optimizer's state counts in host_peak_bytes. It lives in managed memory, which uses "
    "the GPU while there is room and moves to the host when there is not."
)
_SMALLEST_PAGED = 100_000


def build_as_trainer(cls: Any, model: nn.Module, parameters: Any, assume: object) -> Any:
    """Trainer keeps the state of embeddings in 32 bits, whatever the optimizer's own width."""
    optimizer = cls(parameters)
    # The manager is one for the whole process, where it would keep the twin and its overrides.
    optimizer.mng = copy.copy(optimizer.mng)
    optimizer.mng.initialize()
    for module in nn.Module.modules(model):
        if isinstance(module, nn.Embedding):
            optimizer.mng.register_module_override(module, "weight", {"optim_bits": 32})
    return optimizer


def without_managed_memory() -> AbstractContextManager[None]:
    """A paged AdEMAMix asks CUDA for real managed memory, even for a tensor on the CPU."""
    cls = getattr(sys.modules.get("bitsandbytes.optim"), "AdEMAMix", None)
    name = "_get_state_double_buffer"
    return diverted(cls, name, _two_moments) if hasattr(cls, name) else nullcontext()


def _two_moments(original: Any, optimizer: Any, parameter: Tensor, dtype: Any = float32) -> Tensor:
    return parameter.new_zeros((2, *parameter.shape), dtype=dtype)


def is_paged(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes") and bool(
        getattr(optimizer, "is_paged", False)
    )


def paged_state(optimizer: Any) -> list[Any]:
    """The moments of all but small parameters. Their scales stay in ordinary memory."""
    if not is_paged(optimizer):
        return []
    return [
        state[name]
        for parameter, state in optimizer.state.items()
        for name in ("state1", "state2")
        if name in state and parameter.numel() >= _SMALLEST_PAGED
    ]
