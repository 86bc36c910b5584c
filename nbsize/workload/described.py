"""The source for a model that the user has only described."""

from typing import Any

import torch

from nbsize.libraries.built import Built, Remarks
from nbsize.options.declared import Options
from nbsize.readers.configs.building import Components, build
from nbsize.readers.source import Source
from nbsize.records.trace import UNBOUNDED
from nbsize.twin.apart import run_apart
from nbsize.twin.isolation import isolated
from nbsize.workload.pipelines import PipelineSource


def described_source(description: Any) -> Source:
    def work() -> Built | Components:
        with isolated(), torch.random.fork_rng(devices=[]):
            torch.set_default_dtype(torch.float32)
            return build(description)

    # Apart, so that the caller's default device and grad mode do not reach the constructors.
    built = run_apart(work)
    if isinstance(built, Built):
        return ConfigSource(built)
    class_name, components = built
    remarks: Remarks = {}
    for name, component in components.items():
        remarks |= component.remarks | _left_unquantized(component, f"The config of {name}")
    modules = {name: component.module for name, component in components.items()}
    return PipelineSource(class_name, modules, remarks=remarks)


class ConfigSource(Source):
    def __init__(self, built: Built) -> None:
        super().__init__(built.module)
        self._built = built

    def assumptions(self, options: Options) -> Remarks:
        remarks = self._built.remarks | _left_unquantized(self._built, "The config")
        if options.step is not None and options.mode in ("both", "train"):
            remarks["The step gets the model in train mode."] = 0
        return remarks


def _left_unquantized(built: Built, whose: str) -> Remarks:
    if not built.quantization:
        return {}
    method = built.quantization.get("quant_method", "an unnamed method")
    note = (
        f"{whose} has a quantization_config for {getattr(method, 'value', method)}, which is not "
        "applied: the figures are for unquantized weights."
    )
    return {note: UNBOUNDED}
