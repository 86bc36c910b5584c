"""The job as the user gave it: the facts about its model, input and step that advice needs."""

import functools
import importlib.util

import torch
from torch import nn

from nbsize.examples.example import InputSpec
from nbsize.introspect.ancestry import descends_from
from nbsize.libraries import peft
from nbsize.parallel import sharding
from nbsize.readers.source import Source
from nbsize.readers.tree import layer_tree, outermost, repeated_blocks
from nbsize.run.sizing import Sizing
from nbsize.steps.loss import is_plain_cross_entropy, language_models_in

_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


class Job:
    def __init__(self, source: Source, sizing: Sizing) -> None:
        self.source, self.sizing = source, sizing
        self.model, self.options, self.hardware = source.module, sizing.options, sizing.hardware
        self.traced = sizing.passes.traced[sizing.required_pass()]
        self.trains = self.traced.workload.name == "train"
        self.batch_size = self.traced.example.batch_size or 1
        self.nodes = layer_tree(self.model)
        self.blocks = outermost(self.nodes, repeated_blocks(self.nodes))
        self.is_pretrained = descends_from(self.model, "transformers", "PreTrainedModel")
        self.has_adapters = any(peft.is_adapted(node.module) for node in self.nodes)
        #: Whether the user has wrapped or sharded the model, and not just passed ``parallel``.
        self.is_distributed = bool(sizing.inventory.mesh_shape) and self.options.parallel is None
        mask = self.traced.example.kwargs.get("attention_mask")
        #: nbsize pads a batch of texts that it generates, but not a single text.
        self.has_generated_padding = isinstance(mask, InputSpec) and bool(mask.marks)

    @functools.cached_property
    def loss_is_mean_over(self) -> str | None:
        """``"samples"``, ``"labels"`` or ``"next tokens"``, and None for a loss that is a sum."""
        loss, example = self.options.loss, self.traced.example
        if getattr(loss, "reduction", loss) == "sum":
            return None
        own_labels = example.keywords(training=True).get("labels")
        if loss is None and own_labels is not None:
            if language_models_in(self.model):
                return "next tokens"
            return "labels" if _holds_classes(own_labels) else "samples"
        is_cross_entropy = loss is None or is_plain_cross_entropy(loss)
        return "labels" if is_cross_entropy and _holds_classes(example.target) else "samples"

    @functools.cached_property
    def fsdp_units(self) -> list[str]:
        """The names of the modules that FSDP would shard one by one."""
        return [unit.name for unit in sharding.units_of(self.model, self.nodes)]

    @functools.cached_property
    def has_scalar_parameters(self) -> bool:
        return bool(sharding.scalars_of(self.model))

    @functools.cached_property
    def normalizes_batches(self) -> bool:
        """Whether a layer takes statistics over the batch, so that samples affect one another."""
        if not self.trains or not any("batch_norm" in op for op in self.traced.trace.op_names()):
            return False
        # Instance norm runs the same op, but on each sample alone.
        has_instance_norm = any("InstanceNorm" in type(n.module).__name__ for n in self.nodes)
        return not has_instance_norm or any(isinstance(n.module, _BATCH_NORMS) for n in self.nodes)

    @functools.cached_property
    def weight_dtype(self) -> torch.dtype | None:
        """The dtype of the largest parameter, once ``precision`` has cast it."""
        largest = max(nn.Module.parameters(self.model), key=_size, default=None)
        return self.options.weight_dtype or (None if largest is None else largest.dtype)


def _holds_classes(labels: object) -> bool:
    return getattr(labels, "dtype", None) == torch.int64


def _size(parameter: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()


def not_installed(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]
