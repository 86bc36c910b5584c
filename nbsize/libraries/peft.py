"""PEFT: putting its adapters into a copy of a model on the meta device."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.tensors import HALF
from nbsize.introspect.user_code import methods_of
from nbsize.libraries.extras import require
from nbsize.libraries.linear_layers import last_layer, linear_layers, read_directly
from nbsize.libraries.transformers.pretrained import has_checkpointing_on, pretrained_parts
from nbsize.records.errors import one_line

#: For these PEFT trains the head, which it knows by name.
_TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HEAD_NAMES = ("classifier", "score", "qa_outputs")


def is_adapted(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper around one layer."""
    return descends_from(module, "peft", "BaseTunerLayer")


def parts_to_split(path: str, adapted: nn.Module, style: str) -> list[str]:
    """What tensor parallelism splits in place of an adapted layer, as PEFT does.

    That is the layer and one half of each adapter. The other half is on every rank.
    """
    half = {"colwise": "lora_B", "rowwise": "lora_A"}.get(style, "")
    return [f"{path}.base_layer", *(f"{path}.{half}.{name}" for name in getattr(adapted, half, ()))]


def config_from(settings: Mapping[str, Any]) -> Any:
    """From the contents of an ``adapter_config.json``, or the arguments of ``LoraConfig``."""
    peft = require("peft", "lora=")
    if "peft_type" not in settings:
        return peft.LoraConfig(**settings)
    return peft.PeftConfig.from_peft_type(**copy.deepcopy(dict(settings)))


def needs_wrapper(config: Any) -> bool:
    """Whether a part of the method is in the forward of ``PeftModel``, or of its tuner."""
    return bool(
        config.is_prompt_learning
        or config.is_adaption_prompt
        or config.peft_type in ("XLORA", "SHADOW", "POLY")
        or getattr(config, "alora_invocation_tokens", None)
    )


def config_for(model: nn.Module, rank: int) -> tuple[Any, list[str], list[str]]:
    """A LoRA config for the linear layers, and the names of two kinds that it leaves out.

    Those are the output heads, and the layers whose weight another module reads directly.
    """
    layers, parts = linear_layers(model), pretrained_parts(model)
    outputs = {part.get_output_embeddings() for part in parts} - {None} or {last_layer(model)}
    heads = [name for name, layer in layers.items() if layer in outputs]
    in_use = read_directly(model) - outputs
    unfit = [name for name, layer in layers.items() if layer in in_use]
    if not layers.keys() - {*heads, *unfit}:
        raise ValueError(
            "lora found no linear layer to adapt, other than a head or one whose weight is read "
            "directly. Name the layers, as in lora=LoraConfig(target_modules=[...])."
        )
    # As a pattern, since PEFT would match a list of names against the ends of other names.
    excluded = "|".join(map(re.escape, heads + unfit)) or None
    config = require("peft", "lora=").LoraConfig(
        r=rank, target_modules="all-linear", exclude_modules=excluded
    )
    return config, heads, unfit


def trained_whole(model: nn.Module, config: Any) -> set[nn.Module]:
    """The layers of which PEFT will train a copy, which it cannot do once they are quantized."""
    names = [*(getattr(config, "modules_to_save", None) or ())]
    if getattr(config, "task_type", None) in _TASKS_WITH_HEADS:
        names += _HEAD_NAMES
    modules = nn.Module.named_modules(model)
    chosen = [module for name, module in modules if name.endswith(tuple(names))]
    return {layer for module in chosen for layer in nn.Module.modules(module)}


def prepare_quantized(model: nn.Module) -> bool:
    """The step of the QLoRA recipe that casts the rest to float32. False if it does not apply.

    It is meant for transformers' models, and would break the half buffers of others.
    """
    parts = pretrained_parts(model)
    flags = ("is_loaded_in_4bit", "is_loaded_in_8bit")
    if not any(getattr(part, flag, False) for part in parts for flag in flags):
        return False
    require("peft", "lora=").prepare_model_for_kbit_training(
        model, use_gradient_checkpointing=False
    )
    model.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
    return True


def add_adapters(model: nn.Module, config: Any) -> None:
    """In place. PEFT's wrapper is dropped, so the layers keep their names."""
    config = copy.deepcopy(config)
    # A saved adapter is marked as frozen.
    config.inference_mode = False
    if isinstance(getattr(config, "init_lora_weights", None), str):
        # Initializers such as PiSSA need real weights or data, and end with the same memory.
        config.init_lora_weights = True
    modes = {module: module.training for module in nn.Module.modules(model)}
    peft = require("peft", "lora=")
    try:
        peft.get_peft_model(model, config)
    except Exception as error:
        raise ValueError(f"lora: PEFT could not adapt the model: {one_line(error)}") from error
    for module in nn.Module.modules(model):
        module.training = modes.get(module, model.training)
    _keep_graph_whole(model)


def _keep_graph_whole(model: nn.Module) -> None:
    """A reentrant checkpoint whose inputs need no gradient gives the adapters inside it none."""
    for part in pretrained_parts(model):
        if has_checkpointing_on(part):
            part.enable_input_require_grads()
    modules = list(nn.Module.modules(model))
    if any(map(_names_checkpoint, set(map(type, modules)))):
        for module in modules:
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(_require_grad)


def _names_checkpoint(cls: type) -> bool:
    """Whether a class of the user's has a method that may checkpoint."""
    methods = methods_of(cls).values()
    return any("checkpoint" in name for method in methods for name in method.__code__.co_names)


def _require_grad(module: nn.Module, args: Any, output: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        output.requires_grad_()


def _widen_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inputs that were made for the model in half precision would no longer suit it."""

    def widen(value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype in HALF
        return value.float() if is_half else value

    return tuple(map(widen, args)), {key: widen(item) for key, item in kwargs.items()}
