"""``nbsize.show``: the explorer for a model, a checkpoint or a frame."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from nbsize.options.declared import OPTIONS
from nbsize.records.errors import suggestion
from nbsize.records.units import parse_bytes
from nbsize.widget.controls import Controls
from nbsize.widget.explorer import SETTINGS, Explorer


def show(model_or_frame: object, /, *inputs: Any, **options: Any) -> Explorer:
    """Explore a model, a checkpoint, or a layer, tensor or compare frame in a notebook.

    A model or a checkpoint takes the inputs and options of ``nbsize.frame``. Its layers open onto
    their tensors, and a model gets controls that trace it again. Any trait of the ``Explorer`` is
    an option too, such as ``memory="24GiB"`` or ``view="folded"``.
    """
    settings = {name: options.pop(name) for name in SETTINGS if name in options}
    if not isinstance(model_or_frame, pd.DataFrame):
        return _show_traced(model_or_frame, inputs, options, settings)
    if inputs or options:
        _refuse_misspelt_settings(options)
        raise TypeError(
            f"A frame is traced already, so it takes no {', '.join(options) or 'inputs'}. "
            "Pass the model instead."
        )
    return Explorer(model_or_frame, **settings)


def _show_traced(
    model: object, inputs: tuple[Any, ...], options: dict[str, Any], settings: dict[str, Any]
) -> Explorer:
    # Imported here, so that showing a frame does not load torch.
    from nbsize.api.frame import frame_within, tensors

    def trace(chosen: Mapping[str, Any], memory: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
        budget = parse_bytes(memory) if memory else None
        return frame_within(budget, model, inputs, **chosen), tensors(model, *inputs, **chosen)

    _refuse_misspelt_settings(name for name in options if not suggestion(name, OPTIONS))
    explorer = Explorer(*trace(options, settings.get("memory")), **settings)
    if not isinstance(model, str | os.PathLike):
        explorer.controls = Controls(explorer, trace, options)
    return explorer


def _refuse_misspelt_settings(names: Iterable[str]) -> None:
    for name in names:
        if hint := suggestion(name, SETTINGS):
            raise TypeError(f"Unknown option {name!r}.{hint}")
