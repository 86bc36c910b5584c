"""The optimizers that can be named: torch's, bitsandbytes' and those of transformers' Trainer."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn, optim

from nbsize.libraries.bitsandbytes import optimizer_names as bitsandbytes
from nbsize.libraries.extras import require
from nbsize.libraries.transformers.pretrained import pretrained_parts
from nbsize.records.errors import one_line, unknown_choice
from nbsize.records.trace import Assume

TRAINERS_ADAFACTOR = (
    "\"adafactor\" is transformers' Adafactor, as under Trainer. For torch's, which takes less "
    "memory, pass optimizer=torch.optim.Adafactor."
)
TORCHS_ADAFACTOR = (
    "\"adafactor\" is torch's Adafactor, since the model is not from transformers. Trainer's takes "
    "more memory: for that one, pass optimizer=transformers.Adafactor."
)
#: transformers' Adafactor holds a weight, its gradient and two temporaries, all in float32.
_ADAFACTOR_BYTES_PER_ELEMENT = 16

_Build = Callable[[nn.Module, list[nn.Parameter], Assume], optim.Optimizer]

#: By a word in its name, why an optimizer takes more than a name, and what to pass instead.
_NEED_MORE = {
    "layerwise": (
        "it needs optim_target_modules, and steps during backward. Create Trainer's optimizer "
        'without "_layerwise", which takes more memory, and pass that'
    ),
    "lomo": "it runs backward itself. Pass step=, with a step that calls its fused_backward()",
    **dict.fromkeys(
        ("galore", "apollo"),
        "its state depends on optim_target_modules. Pass optimizer=trainer.create_optimizer()",
    ),
}


class ForModel:
    """An optimizer that is built from the model, and not from its parameters alone."""

    def __init__(self, class_name: str, build: _Build) -> None:
        self.__name__ = class_name
        self.build = build

    def __repr__(self) -> str:
        return self.__name__


def adamw_fused(parameters: Any) -> optim.Optimizer:
    return optim.AdamW(parameters, fused=True)


_TORCHS: dict[str, Any] = {
    name.lower(): cls
    for name, cls in vars(optim).items()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and name != "Optimizer"
}
# The last two are as transformers' `TrainingArguments` spells them.
_TORCHS.update(adamw_fused=adamw_fused, adamw_torch=optim.AdamW, adamw_torch_fused=adamw_fused)


def named(name: str) -> Any:
    """A class, a function of the parameters, or a ``ForModel``."""
    key = name.lower()
    if key == "adafactor":
        return ForModel("Adafactor", _adafactor)
    if key in _TORCHS:
        return _TORCHS[key]
    # These need no transformers, so they do not go through Trainer.
    if key in bitsandbytes.NAMES:
        cls = getattr(require("bitsandbytes.optim", f"optimizer={key!r}"), bitsandbytes.NAMES[key])
        return ForModel(cls.__name__, functools.partial(bitsandbytes.build_as_trainer, cls))
    if key not in (trainers := _trainer_names()):
        raise unknown_choice("optimizer", key, sorted({*_TORCHS, *bitsandbytes.NAMES, *trainers}))
    factory = _trainer_factory(key)
    return functools.update_wrapper(factory, factory.func, ["__name__"], [])


def _adafactor(model: nn.Module, parameters: list[nn.Parameter], assume: Assume) -> Any:
    """torch and transformers each have an Adafactor, so the model decides which is meant."""
    if pretrained_parts(model):
        assume(TRAINERS_ADAFACTOR, 0)
        return _trainer_factory("adafactor")(parameters)
    largest = max(parameter.numel() for parameter in parameters)
    assume(TORCHS_ADAFACTOR, _ADAFACTOR_BYTES_PER_ELEMENT * largest)
    return optim.Adafactor(parameters)


def paged_state(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    """The state that is outside a GPU's allocator, and can leave the GPU."""
    return bitsandbytes.paged_state(optimizer)


def gpu_caveat(optimizer: optim.Optimizer) -> str | None:
    """The note that a GPU's figures need with this optimizer, if any."""
    return bitsandbytes.PAGED if bitsandbytes.is_paged(optimizer) else None


def _trainer_names() -> list[str]:
    """The values of ``TrainingArguments.optim``. There are none without transformers."""
    if importlib.util.find_spec("transformers") is None:
        return []
    return [item.value for item in _arguments_module().OptimizerNames]


def _trainer_factory(name: str) -> "functools.partial[Any]":
    """Trainer's class for this name, with the settings that Trainer gives it by default."""
    for word, why in _NEED_MORE.items():
        if word in name:
            raise ValueError(f"optimizer={name!r} cannot be sized from its name alone: {why}.")
    module = _arguments_module()
    # Real TrainingArguments would set up accelerate and choose a device, for the whole process.
    defaults = {field.name: field.default for field in dataclasses.fields(module.TrainingArguments)}
    arguments = SimpleNamespace(**defaults | {"optim": module.OptimizerNames(name)})
    trainer = require("transformers", f"optimizer={name!r}").Trainer
    try:
        cls, settings = trainer.get_optimizer_cls_and_kwargs(arguments)
    except (ImportError, ValueError) as error:
        raise ImportError(
            f"optimizer={name!r} needs a package that is missing. {one_line(error)}"
        ) from error
    return functools.partial(cls, **settings)


def _arguments_module() -> Any:
    return require("transformers.training_args", "Trainer's names for optimizers")
