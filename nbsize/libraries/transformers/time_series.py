"""What transformers' time-series models take beside the past values, and what they train on."""

from typing import Any

import torch

from nbsize.examples.example import InputSpec
from nbsize.introspect.modules import Parameters, is_required
from nbsize.libraries.transformers.pretrained import has_task, setting
from nbsize.records.inventory import Shape


def past_shapes(config: Any, batch: int) -> list[Shape]:
    # Lagged values are features of each step, so the past reaches back by the longest lag.
    steps = config.context_length + max(setting(config, "lags_sequence", default=[0]))
    if channels := setting(config, "num_input_channels"):
        return [(batch, steps, channels)]
    channels = setting(config, "input_size", default=1)
    return [(batch, steps, channels) if channels > 1 else (batch, steps)]


def covariates(config: Any, accepted: Parameters, past: InputSpec) -> dict[str, InputSpec]:
    batch = past.shape[0]
    found = {}
    if "past_time_features" in accepted:
        found["past_time_features"] = _time_features(config, past.shape, past.dtype)
    if is_required("past_observed_mask", accepted):
        found["past_observed_mask"] = InputSpec(past.shape, past.dtype, 1)
    for kind, dtype in (("categorical", torch.long), ("real", past.dtype)):
        if count := setting(config, f"num_static_{kind}_features"):
            found[f"static_{kind}_features"] = InputSpec((batch, count), dtype)
    if is_required("freq", accepted):
        found["freq"] = InputSpec((batch,), torch.long)
    return found


def targets(model: Any, accepted: Parameters, past: InputSpec) -> dict[str, InputSpec]:
    config, batch = model.config, past.shape[0]
    if "target_values" in accepted:
        if has_task(model, "Classification"):
            return {"target_values": InputSpec((batch,), torch.long)}
        return {"target_values": InputSpec((batch, config.num_targets), past.dtype)}
    steps = setting(config, "prediction_length", "horizon_length")
    if "future_values" not in accepted or not steps:
        return {}
    future = (batch, steps, *past.shape[2:])
    found = {"future_values": InputSpec(future, past.dtype)}
    if "future_time_features" in accepted:
        found["future_time_features"] = _time_features(config, future, past.dtype)
    return found


def _time_features(config: Any, values: Shape, dtype: torch.dtype) -> InputSpec:
    count = config.num_time_features + config.num_dynamic_real_features
    return InputSpec((*values[:2], count), dtype)
