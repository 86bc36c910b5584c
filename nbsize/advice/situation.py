"""What the choice of ways depends on: the model, its input and its step, as they are now."""

import functools
import importlib.util
from dataclasses import dataclass

import torch
from torch import nn

from nbsize.advice.fitting import sequence_length_of
from nbsize.examples.example import InputSpec
from nbsize.hardware.device import Hardware
from nbsize.introspect.ancestry import descends_from
from nbsize.options.declared import Options
from nbsize.readers.repetition import outermost, repeated_blocks
from nbsize.readers.source import Source
from nbsize.readers.tree import Node, layer_tree
from nbsize.run.passes import Pass
from nbsize.run.sizing import Sizing
from nbsize.steps import chunked_loss


@dataclass(frozen=True)
class Situation:
    source: Source
    sizing: Sizing

    @property
    def options(self) -> Options:
        return self.sizing.options

    @property
    def hardware(self) -> Hardware:
        return self.sizing.hardware

    @property
    def model(self) -> nn.Module:
        return self.source.module

    @functools.cached_property
    def traced(self) -> Pass:
        return self.sizing.passes.traced[self.sizing.required_pass()]

    @property
    def trains(self) -> bool:
        return self.traced.workload.name == "train"

    @property
    def batch_size(self) -> int:
        return self.traced.example.batch_size or 1

    @property
    def length(self) -> int | None:
        return sequence_length_of(self.sizing)

    @property
    def is_pretrained(self) -> bool:
        return descends_from(self.model, "transformers", "PreTrainedModel")

    @property
    def is_spread_already(self) -> bool:
        return bool(self.sizing.inventory.mesh_shape) and self.options.parallel is None

    @property
    def has_made_up_padding(self) -> bool:
        """A made-up batch of texts is padded, and so differs in kind from a single text."""
        mask = self.traced.example.kwargs.get("attention_mask")
        return isinstance(mask, InputSpec) and bool(mask.marks)

    @functools.cached_property
    def loss_is_mean_over(self) -> str | None:
        """``"samples"``, ``"labels"`` or ``"next tokens"``, and None for a loss that is a sum."""
        loss, example = self.options.loss, self.traced.example
        if getattr(loss, "reduction", loss) == "sum":
            return None
        own_labels = example.keywords(training=True).get("labels")
        if loss is None and own_labels is not None:
            if chunked_loss.language_models_in(self.model):
                return "next tokens"
            return "labels" if _holds_classes(own_labels) else "samples"
        is_cross_entropy = loss is None or chunked_loss.is_plain_cross_entropy(loss)
        return "labels" if is_cross_entropy and _holds_classes(example.target) else "samples"

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return layer_tree(self.model)

    @functools.cached_property
    def blocks(self) -> list[Node]:
        return outermost(self.nodes, repeated_blocks(self.nodes))

    @functools.cached_property
    def normalizes_batches(self) -> bool:
        """Whether a layer takes statistics over the batch, so that samples affect one another."""
        trained = any("batch_norm" in name for name in self.traced.trace.op_names()) and self.trains
        kinds = (
            nn.BatchNorm1d,
            nn.BatchNorm2d,
            nn.BatchNorm3d,
            nn.SyncBatchNorm,
            nn.LazyBatchNorm2d,
        )
        is_instance_norm = any("InstanceNorm" in type(node.module).__name__ for node in self.nodes)
        return trained and (
            not is_instance_norm or any(isinstance(n.module, kinds) for n in self.nodes)
        )

    @functools.cached_property
    def weight_dtype(self) -> torch.dtype | None:
        """That of the largest parameter, once ``precision`` has cast it."""
        largest = max(nn.Module.parameters(self.model), key=_size, default=None)
        return self.options.weight_dtype or (None if largest is None else largest.dtype)


def _holds_classes(labels: object) -> bool:
    return getattr(labels, "dtype", None) == torch.int64


def _size(parameter: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()


def absent(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]
