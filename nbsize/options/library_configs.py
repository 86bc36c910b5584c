"""Checks of ``quantize`` and ``lora``, whose values may be another library's config or its dict."""

import copy
from collections.abc import Mapping
from typing import Any

from nbsize.options import parsers
from nbsize.records.errors import one_line
from nbsize.records.inventory import is_integer

SCHEMES = ("nf4", "fp4", "int8")


def quantize(name: str, value: Any) -> Any:
    """A scheme's name, or a ``BitsAndBytesConfig``."""
    if isinstance(value, str):
        return parsers.one_of(SCHEMES)(name, value)
    from nbsize.introspect.ancestry import descends_from
    from nbsize.libraries.transformers import quantized_loading

    if descends_from(value, "transformers", "QuantizationConfigMixin"):
        value = value.to_dict()
    if not isinstance(value, Mapping):
        raise TypeError(
            f"quantize must be one of {', '.join(SCHEMES)}, or a BitsAndBytesConfig or its dict; "
            f"got {value!r}."
        )
    method = value.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise ValueError(
            f"quantize models only bitsandbytes, not {getattr(method, 'value', method)}. Load the "
            "quantized model and size that."
        )
    try:
        return quantized_loading.config_from(value)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"quantize is no valid BitsAndBytesConfig: {one_line(error)}") from error


def lora(name: str, value: Any) -> Any:
    """A rank, or a copy of a PEFT config."""
    if is_integer(value):
        return parsers.at_least(1)(name, value)
    from nbsize.introspect.ancestry import descends_from
    from nbsize.libraries import peft

    if isinstance(value, Mapping):
        try:
            value = peft.config_from(value)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"lora is no valid PEFT config: {one_line(error)}") from error
    if not descends_from(value, "peft", "PeftConfig"):
        raise TypeError(f"lora must be a rank, or a PEFT config or its dict; got {value!r}.")
    if peft.needs_wrapper(value):
        raise ValueError(
            f"lora takes adapters that sit in the model's layers, and {type(value).__name__} works "
            "through PEFT's wrapper. Size get_peft_model(model, config) instead."
        )
    return copy.deepcopy(value)


def describe_quantize(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "int8" if value.load_in_8bit else str(value.bnb_4bit_quant_type)


def describe_lora(value: Any) -> int | str:
    if isinstance(value, int):
        return value
    return type(value).__name__ + (f"(r={value.r})" if hasattr(value, "r") else "")
