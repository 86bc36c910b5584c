"""The source for a model that the user has only described."""

import dataclasses
from typing import Any

import torch

from nbsize.guard.apart import run_apart
from nbsize.guard.isolation import isolated
from nbsize.libraries.built import Built, Remarks, blaming_the_config
from nbsize.libraries.transformers import quantized_loading
from nbsize.models.pipelines import PipelineSource
from nbsize.options.declared import Options
from nbsize.readers.configs.building import Components, build
from nbsize.readers.source import Source
from nbsize.records.trace import PREMISE


def described_source(description: Any) -> Source:
    def work() -> Source:
        with isolated():
            torch.set_default_dtype(torch.float32)
            return _as_source(build(description))

    # Apart, so that the caller's default device and grad mode do not reach the constructors.
    return run_apart(work)


def _as_source(built: Built | Components) -> Source:
    if isinstance(built, Built):
        return ConfigSource(built)
    class_name, components = built
    remarks: Remarks = {}
    for name, component in components.items():
        remarks |= component.remarks | _left_unquantized(component, f"The config of {name}")
    modules = {name: component.module for name, component in components.items()}
    return PipelineSource(class_name, modules, remarks=remarks)


class ConfigSource(Source):
    """A config's quantization and adapter are the defaults of ``quantize`` and ``lora``."""

    def __init__(self, built: Built) -> None:
        super().__init__(built.module)
        self._built = built
        self._defaults: dict[str, Any] = {}
        if built.adapter:
            self._defaults["lora"] = built.adapter[1]
        if built.quantization and built.quantization["quant_method"] == "bitsandbytes":
            with blaming_the_config("this quantization_config"):
                self._defaults["quantize"] = quantized_loading.config_from(built.quantization)

    def adapt_options(self, options: Options) -> Options:
        unset = {name: item for name, item in self._defaults.items() if name not in options.given}
        return dataclasses.replace(options, **unset)

    def assumptions(self, options: Options) -> Remarks:
        remarks = dict(self._built.remarks)
        if self._built.quantization and "quantize" in options.given:
            remarks["Your quantize option replaces the config's quantization_config."] = 0
        elif "quantize" in self._defaults:
            remarks["The model is quantized as the config's quantization_config says."] = 0
        else:
            remarks |= _left_unquantized(self._built, "The config")
        if self._built.adapter:
            lead = "Your lora takes the place of" if "lora" in options.given else "The model has"
            remarks[f"{lead} the adapter of {self._built.adapter[0]}."] = 0
        if options.step is not None and options.mode in ("both", "train"):
            remarks["The step gets the model in train mode."] = 0
        return remarks


def _left_unquantized(built: Built, whose: str) -> Remarks:
    if not built.quantization:
        return {}
    note = (
        f"{whose} has a quantization_config for {built.quantization['quant_method']}, which is not "
        "applied: the figures are for unquantized weights."
    )
    return {note: PREMISE}
