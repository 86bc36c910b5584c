"""The one door to this folder: a Keras model as a ``Source``."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example
from nbsize.models.keras import input_specs
from nbsize.models.keras.internals import keras
from nbsize.models.keras.mirror import Mirror, mirror_of
from nbsize.models.keras.outline import outline_model
from nbsize.models.keras.variables import read_keras
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.inventory import Inventory
from nbsize.records.trace import Trace


class KerasSource(Source):
    module: Mirror

    def __init__(self, model: Any) -> None:
        super().__init__(mirror_of(model))
        if (backend := keras().backend.backend()) != "torch":
            self.why_untraceable = (
                f"Memory is traced only on Keras's torch backend, not {backend}. "
                "Set KERAS_BACKEND=torch."
            )

    def read(self, others: Mapping[str, nn.Module]) -> Inventory:
        return read_keras(self.module)

    def declared_examples(self, options: Options, dtype: torch.dtype) -> Iterator[Example]:
        return input_specs.examples(self.module, options.batch_size)

    def adapt_options(self, options: Options) -> Options:
        if options.precision is not None:
            raise ValueError(
                "precision does not apply to a Keras model, which follows its dtype policy. Call "
                'keras.config.set_dtype_policy("mixed_bfloat16") or the like before building it.'
            )
        if options.step is not None:
            raise ValueError("step takes a torch model, and this is a Keras model.")
        return input_specs.with_declared_dtypes(self.module, options)

    def adapt_inputs(self, inputs: Any) -> Any:
        return input_specs.as_torch(inputs)

    def outline(self, example: Example, *, training: bool) -> Trace:
        return outline_model(self.module, example, training=training)
