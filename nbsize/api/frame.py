"""``nbsize.frame`` and ``nbsize.tensors``."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.analysis.model_frames import tensor_frame
from nbsize.api.checkpoint import as_checkpoint, checkpoint_layers, checkpoint_tensors


def frame(
    model: object, /, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> pd.DataFrame:
    """A row per layer, with its parameters, activations and training memory.

    The model is never run or changed: a weightless copy of it is traced. Every amount belongs to
    one row, so a column's sum is the model's total. Unknown amounts are ``<NA>``, and
    ``df.size_report.notes()`` says why, along with what was assumed.

    Args:
        model: A ``torch.nn.Module`` on any device, ``meta`` included; a Keras 3 model; or a
            pipeline. Or a config, the path of a ``config.json`` or ``"hf://org/name"``, from
            which the model is built without weights. Or a checkpoint: the path of a safetensors,
            GGUF or ``torch.save`` file, a shard index or a distributed checkpoint, which takes no
            inputs or options. A model's folder means its checkpoint, or with inputs or options its
            config.
        *inputs: Example inputs. With none, the model's declared input or a guess is used.
        kwargs: Keyword arguments for the model's forward.
        **options: Such as ``input_size``, ``batch_size``, ``device``, ``precision`` and
            ``optimizer``. ``docs/reference/api.md`` lists them all.

    Raises:
        TraceError: The model fails on the inputs given. Its own exception is the cause.
    """
    if (path := as_checkpoint(model, inputs, kwargs, options)) is not None:
        return checkpoint_layers(path)
    # Imported here, so that sizing a checkpoint does not wait for torch.
    from nbsize.options.declared import parse_options
    from nbsize.run.session import Session

    parsed = parse_options(options)
    return Session(model, inputs, kwargs).size(parsed).frame()


def tensors(
    model: object, /, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> pd.DataFrame:
    """A row per tensor that a model holds: parameters, buffers, gradients and plain attributes.

    It takes the arguments of ``frame``. ``precision`` applies, and inputs are only used to give
    lazy layers their shapes.
    """
    if (path := as_checkpoint(model, inputs, kwargs, options)) is not None:
        return checkpoint_tensors(path)
    from nbsize.options.declared import parse_options
    from nbsize.run.session import Session

    parsed = parse_options(options)
    session = Session(model, inputs, kwargs)
    sizing = session.size(dataclasses.replace(parsed, mode="weights"))
    if sizing.inventory.has_lazy_layers and parsed.mode != "weights":
        sizing = session.size(dataclasses.replace(parsed, mode="eval"))
    return sizing.annotate(tensor_frame(sizing.inventory))
