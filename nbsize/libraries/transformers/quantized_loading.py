"""What ``from_pretrained`` does with a ``BitsAndBytesConfig``, done to a copy on the meta device.

transformers chooses the layers and builds their replacements. A model that is not one of its own
is held to the same rule: tied weights and the last layer stay as they are.
"""

import inspect
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.libraries.bitsandbytes.parameters import give_packed_tensors
from nbsize.libraries.extras import require
from nbsize.libraries.linear_layers import last_layer, linear_layers, read_directly
from nbsize.libraries.transformers.pretrained import pretrained_parts
from nbsize.records.errors import suggestion

#: A saved config has these beside its arguments.
_BOOKKEEPING = ("quant_method", "_load_in_4bit", "_load_in_8bit")


def config_from(settings: Mapping[str, Any]) -> Any:
    config_class = require("transformers", "quantize=").BitsAndBytesConfig
    known = list(inspect.signature(config_class.__init__).parameters)
    arguments = {key: item for key, item in settings.items() if key not in _BOOKKEEPING}
    for key in arguments:
        # transformers would ignore it, and a misspelt setting would go unnoticed.
        if key not in known and "quant_method" not in settings:
            raise ValueError(f"It has no setting {key!r}.{suggestion(key, known)}")
    config = config_class(**arguments)
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ValueError("It sets neither load_in_4bit nor load_in_8bit.")
    if config.load_in_4bit and config.bnb_4bit_quant_type not in ("nf4", "fp4"):
        raise ValueError(f"bnb_4bit_quant_type is nf4 or fp4, not {config.bnb_4bit_quant_type!r}.")
    return config


def config_for(scheme: str, compute_dtype: torch.dtype) -> Any:
    if scheme == "int8":
        return config_from({"load_in_8bit": True})
    settings = {"bnb_4bit_quant_type": scheme, "bnb_4bit_compute_dtype": compute_dtype}
    return config_from({"load_in_4bit": True, **settings})


def quantize(
    model: nn.Module, config: Any, dtype: torch.dtype | None, spared: set[nn.Module]
) -> tuple[list[str], list[str]]:
    """The names of the layers that it converted, and of those that cannot be.

    ``dtype`` is what the model is loaded in, if not its own. The ``spared`` layers are skipped too.
    """
    require("bitsandbytes", "quantize=")
    if (version := require("transformers", "quantize=").__version__).startswith("4."):
        raise ImportError(f"quantize= needs transformers 5 or later, and this is {version}.")
    skipped, in_use = _skipped(model, config) | spared, read_directly(model)
    converted, unfit = [], []
    for name, layer in linear_layers(model).items():
        if layer in skipped:
            continue
        if layer not in in_use and _convert(layer, config, dtype):
            converted.append(name)
        else:
            unfit.append(name)
    for part in pretrained_parts(model):
        _widen_fragile_layers(part)
        _mark_as_quantized(part, config)
    # PEFT asks the outermost model which of its layers to use.
    vars(model)[_loaded_flag(config)] = True
    return converted, unfit


def _skipped(model: nn.Module, config: Any) -> set[nn.Module]:
    quantizers = require("transformers.quantizers.base", "quantize=")
    named, parts = config.llm_int8_skip_modules, pretrained_parts(model)
    skipped = _matching(model, named or [])
    for part in parts:
        patterns = quantizers.HfQuantizer.get_modules_to_not_convert(
            part, named, part._keep_in_fp32_modules
        )
        skipped |= _matching(part, patterns)
    if named is None and model not in parts:
        skipped |= {last_layer(model), *_with_tied_weights(model)}
    return skipped


def _matching(model: nn.Module, patterns: list[str]) -> set[nn.Module]:
    converts = require(
        "transformers.quantizers.quantizers_utils", "quantize="
    ).should_convert_module
    return {layer for name, layer in linear_layers(model).items() if not converts(name, patterns)}


def _with_tied_weights(model: nn.Module) -> list[nn.Module]:
    modules = nn.Module.modules(model)
    uses = Counter(id(item) for part in modules for _, item in torch_internals.own_parameters(part))
    return [layer for layer in linear_layers(model).values() if uses[id(layer.weight)] > 1]


def _convert(layer: Any, config: Any, dtype: torch.dtype | None) -> bool:
    """In place, so that its hooks stay, and whatever refers to the layer gets the new one."""
    is_patched = "forward" in vars(layer) and "_hf_hook" not in vars(layer)
    if is_patched or type(layer.weight) is not nn.Parameter:
        return False
    holder = nn.Sequential(layer)
    integration = require("transformers.integrations.bitsandbytes", "quantize=")
    integration.replace_with_bnb_linear(holder, quantization_config=config)
    new: Any = holder[0]
    if new is layer:
        return False
    # Backward expands a 4-bit weight to the dtype that it was quantized from.
    new.weight.data = new.weight.data.to(dtype or layer.weight.dtype)
    if config.load_in_4bit:
        new.weight.module = layer
    layer.__class__ = type(new)
    # accelerate's hook would call the forward of the old class.
    vars(layer).pop("forward", None)
    for name in vars(new).keys() - torch_internals.MODULE_MACHINERY:
        vars(layer)[name] = vars(new)[name]
    layer.weight = new.weight
    give_packed_tensors(layer)
    return True


def _widen_fragile_layers(model: Any) -> None:
    """Some models name layers that overflow in half precision, and are loaded in float32."""
    for pattern, dtype in model._get_dtype_plan(model.dtype).items():
        for name, parameter in model.named_parameters():
            if type(parameter) is nn.Parameter and re.search(pattern.replace("*", ".*"), name):
                parameter.data = parameter.data.to(dtype)


def _mark_as_quantized(model: Any, config: Any) -> None:
    """Some layers run other code when they see these attributes."""
    vars(model).update(is_quantized=True, quantization_method=config.quant_method)
    vars(model)[_loaded_flag(config)] = True
    model.config.quantization_config = config
    require("transformers.quantizers.base", "quantize=")._assign_is_quantized(model)


def _loaded_flag(config: Any) -> str:
    return "is_loaded_in_8bit" if config.load_in_8bit else "is_loaded_in_4bit"
