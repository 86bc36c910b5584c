"""``nbsize.compare``."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.api.frames import frame
from nbsize.options.declared import OPTIONS
from nbsize.options.keywords import FORWARD_KWARGS, documented
from nbsize.report.frames import normalized
from nbsize.report.side_by_side import align


@documented(
    FORWARD_KWARGS | OPTIONS,
    models="A dict from names to frames from `nbsize.frame`, or to anything that `nbsize.frame` "
    "takes. The inputs and options apply to each entry that is not a frame yet.",
)
def compare(models: Mapping[Any, Any], *inputs: Any, **options: Any) -> pd.DataFrame:
    """Compare models layer by layer, against the first: a row per layer and model.

    Layers are matched by name, allowing for a prefix that only one model has. If a model lacks a
    layer, `present` is False and the amounts are 0. So each `<metric>_diff` column adds up to the
    difference between the models' totals.

    Example:
        >>> both = nbsize.compare({"fp32": df, "int4": df.size_report.quantized(bits=4)})
        >>> both.size_report.totals()
    """
    if not isinstance(models, Mapping):
        raise TypeError(
            'compare takes a dict of names to models or frames, such as {"fp32": a, "int4": b}, '
            f"not {type(models).__name__}."
        )
    if len(models) < 2:
        raise ValueError(f"compare needs at least two models, got {len(models)}.")
    named = {str(name): model for name, model in models.items()}
    if len(named) < len(models):
        raise ValueError(f"The names must differ as text, got {list(models)!r}.")
    if (inputs or options) and all(isinstance(model, pd.DataFrame) for model in named.values()):
        raise ValueError("Inputs and options apply to models, and these are all frames already.")

    frames = {}
    for name, model in named.items():
        try:
            sized = model if isinstance(model, pd.DataFrame) else frame(model, *inputs, **options)
            frames[name] = normalized(sized, "layer")
        except Exception as error:
            error.add_note(f"While comparing {name!r}.")
            raise
    return align(frames)
