"""All that was learnt of a model under one set of options, and the frames that follow from it."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from nbsize.analysis.classify import Footprint, classify
from nbsize.analysis.flop_counts import why_uncounted
from nbsize.analysis.growth import growth_by_layer
from nbsize.analysis.model_frames import Columns, layer_frame
from nbsize.analysis.requirement import Demand
from nbsize.analysis.weight_columns import main_float_dtype, weight_tensors
from nbsize.hardware.device import Hardware
from nbsize.options.declared import Options
from nbsize.records import notes
from nbsize.records.errors import TraceError
from nbsize.records.inventory import Inventory
from nbsize.records.trace import PassName
from nbsize.run import assumptions, built_in
from nbsize.run.passes import Passes


@dataclass(frozen=True)
class Sizing:
    inventory: Inventory
    passes: Passes
    options: Options
    hardware: Hardware
    #: Sentences on how options have altered the model, and what the run has changed of the user's.
    changes: list[str]
    #: The source's notes on where the model came from, in the form of ``assumptions``.
    origin: dict[str, float]
    #: From ``built_in.of_model``.
    built_into_model: Sequence[str] = dataclasses.field(default=(), kw_only=True)

    @functools.cached_property
    def footprints(self) -> dict[PassName, Footprint]:
        return {
            name: dataclasses.replace(classify(traced.trace), has_estimates=traced.has_estimates)
            for name, traced in self.passes.traced.items()
        }

    @functools.cached_property
    def leaks(self) -> dict[PassName, Counter[str]]:
        """For each pass that grows, by how much on each layer."""
        block = self.hardware.family.block_bytes
        found = {
            name: growth_by_layer(item.trace, block)
            for name, item in self.passes.traced.items()
            # A lone round has nothing to be compared with.
            if self.footprints[name].history
        }
        return {name: growth for name, growth in found.items() if growth}

    @property
    def growth(self) -> Counter[str] | None:
        if not self.passes.traced:
            return None
        return self.leaks.get("train") or self.leaks.get("inference") or Counter()

    @functools.cached_property
    def assumptions(self) -> dict[str, float]:
        """Each sentence of the notes, with the bytes by which it could raise the peak."""
        found = self.origin | assumptions.of_input(self.passes)
        for traced in self.passes.traced.values():
            found |= traced.trace.assumptions
        for name, footprint in self.footprints.items():
            found |= assumptions.of_unregistered(footprint) | self._of_quantizing[name]
        if main := self.passes.main:
            found |= assumptions.of_recomputation(main, self.options, self.inventory)
            footprint = self.footprints[main.workload.name]
            found |= assumptions.of_unreached(main, footprint, self.inventory)
            found |= assumptions.of_device(self.options, self.hardware)
            found |= assumptions.of_nccl(self.hardware, self.inventory)
            found = assumptions.of_growth(self.growth or Counter()) | found
        return found | dict.fromkeys([*self.inventory.assumptions, *self.changes], 0)

    @functools.cached_property
    def demands(self) -> dict[PassName, Demand]:
        return {
            name: Demand.of(name, item, self.hardware, self._of_pass(name), self.growth_in(name))
            for name, item in self.footprints.items()
        }

    @property
    def main_pass(self) -> PassName:
        """Training, unless only inference was asked about."""
        is_inference = self.options.mode == "eval" or self.options.generate is not None
        return "inference" if is_inference else "train"

    def frame(self) -> pd.DataFrame:
        frame = layer_frame(
            self.inventory,
            self.passes.calls,
            self.footprints,
            self.hardware,
            self.growth,
            self.demands,
            self.main_pass,
            of_pipeline=self.pipeline_columns(),
        )
        reasons = why_uncounted([item.step_flops for item in self.footprints.values()])
        return self.annotate(frame, reasons)

    def pipeline_columns(self) -> Columns | None:
        """Only the sizing of a pipeline has any."""
        return None

    def demand(self) -> Demand:
        """What the pass of ``required_pass`` asks of the device's allocator."""
        return self.demands[self.required_pass()]

    def _of_pass(self, name: PassName) -> dict[str, float]:
        """The assumptions that could change the verdict on one pass."""
        traced = self.passes.traced[name]
        return (
            assumptions.of_growth(self.leaks.get(name, Counter()))
            | self.origin
            | assumptions.of_input(self.passes)
            | assumptions.of_batch(self.passes, self.options)
            | traced.trace.assumptions
            | self._of_quantizing[name]
            | assumptions.of_unreached(traced, self.footprints[name], self.inventory)
            | assumptions.of_device(self.options, self.hardware)
        )

    @functools.cached_property
    def _of_quantizing(self) -> dict[PassName, dict[str, float]]:
        return {
            name: assumptions.of_quantizing(item, self.inventory, self.options, self.hardware)
            for name, item in self.footprints.items()
        }

    def growth_in(self, name: PassName) -> int:
        return self.leaks.get(name, Counter()).total()

    def required_pass(self) -> PassName:
        """The pass of ``mode="train"`` or ``"eval"``. Raises unless all its figures are known."""
        name = self.main_pass
        if name not in self.passes.traced:
            advice = ' For inference, pass mode="eval".' if self.passes.traced else ""
            raise TraceError(" ".join(self.passes.reasons.values()) + advice)
        layers = self.inventory.layers
        if any(tensor.nbytes is None for layer in layers for tensor in weight_tensors(layer)):
            raise TraceError(" ".join(self.inventory.reasons.values()))
        return name

    def annotate(
        self, frame: pd.DataFrame, reasons: Mapping[str, str] | None = None
    ) -> pd.DataFrame:
        """``reasons`` explain the ``<NA>`` that only this frame has."""
        example = self.passes.example
        facts: dict[str, notes.Scalar] = {
            "torch": str(torch.__version__),
            "model": self.inventory.layers[0].type,
            **self.options.facts(trained="train" in self.passes.traced),
            "input": example.describe() if example else None,
            "input_assumed": bool(example and example.origin),
            "batch_size": example.batch_size if example else None,
        }
        if self.options.precision is None:
            facts["own_dtype"] = main_float_dtype(self.inventory)
        if assumptions.of_batch(self.passes, self.options):
            facts["batch_assumed"] = True
        train = self.passes.traced.get("train")
        if train and "optimizer" not in self.options.given:
            facts["optimizer"] = ", ".join(train.optimizers) or None
        if self.leaks:
            facts["leaks"] = ", ".join(self.leaks)
        traced = built_in.of_traces(self.passes, self.inventory, self.options)
        if own := [*self.built_into_model, *traced]:
            facts["built_in"] = ", ".join(own)
        reasons = {**self.inventory.reasons, **self.passes.reasons, **(reasons or {})}
        return notes.annotate(frame, facts, self.assumptions, reasons)
