"""Two well-known memory formulas. Neither measures anything: ``peak`` does."""

import math
from typing import Any

import pandas as pd

from nbsize.records import notes, schema
from nbsize.records.schema import first_shape
from nbsize.report.frames import require, require_known
from nbsize.report.hierarchy import optional_cells
from nbsize.report.what_if_quantized import outputs_come_last

#: SystemML computes in double precision, whatever the model's dtype.
_DOUBLE = 8
_RESHAPING_TYPES = ("Flatten", "Unflatten", "Reshape", "View", "Identity", "InputLayer")


def lightning_estimate(frame: pd.DataFrame) -> pd.Series:
    require(frame, ["param_bytes", "output_bytes"], "lightning_estimate()")
    outputs = frame["output_bytes"]
    inputs: Any = outputs[frame["layer"] == schema.INPUT].sum(skipna=False)
    leaves = outputs[~frame["layer"].isin([schema.INPUT, schema.LOSS])].sum(skipna=False)
    parts = {
        # A frame that was never traced has no input row, which is not an input of 0 bytes.
        "input_bytes": pd.NA if outputs.isna().all() else inputs,
        "param_bytes": frame["param_bytes"].sum(skipna=False),
        "forward_backward_bytes": 2 * leaves,
    }
    parts["total_bytes"] = sum(parts.values())
    return pd.Series(parts, dtype="Int64", name="lightning_estimate")


def caffe2dml_estimate(frame: pd.DataFrame) -> pd.DataFrame:
    needed = ["type", "params", "weight_shape", "bias_shape", "output_shape", "output_elements"]
    require(frame, needed, "caffe2dml_estimate()")
    require_known(frame, ["output_elements"], "caffe2dml_estimate()")
    batch = _batch_size(frame)
    empty = ((frame["params"] == 0) & (frame["output_elements"] == 0)).fillna(False)
    layers = frame[~(empty | _only_reshapes(frame) | (frame["layer"] == schema.LOSS))]
    layers = layers.set_index("layer")

    biases = [math.prod(shape) if shape else 0 for shape in map(first_shape, layers["bias_shape"])]
    stated_bias = pd.Series(biases, layers.index, dtype="Int64")
    # A shared bias has a shape here, but its elements are counted on their owner.
    bias = stated_bias.mask((stated_bias > layers["params"]).fillna(False), 0)
    outputs = layers["output_elements"]
    gradients = batch * layers["params"]
    test_bytes = _DOUBLE * (outputs + layers["params"])
    shapes = (optional_cells(layers, name) for name in ("type", "weight_shape", "output_shape"))
    buffers = pd.DataFrame(
        map(_convolution_buffers, *shapes), layers.index, ["im2col", "reshape_col"], dtype=object
    ).astype("Int64")
    return pd.DataFrame(
        {
            "type": layers["type"],
            "outputs": outputs,
            "errors": outputs,
            "weights": layers["params"] - bias,
            "bias": bias,
            "gradients": gradients,
            "test_bytes": test_bytes,
            "train_bytes": test_bytes + _DOUBLE * (outputs + gradients),
            "im2col_bytes": _DOUBLE * buffers["im2col"],
            "reshape_col_bytes": _DOUBLE * buffers["reshape_col"],
        }
    )


def _batch_size(frame: pd.DataFrame) -> int:
    # The note is right even where the batch is not the first dimension, but CSV drops notes.
    noted = notes.facts(frame).get("batch_size")
    if isinstance(noted, int):
        return noted
    for text in frame.loc[frame["layer"] == schema.INPUT, "output_shape"]:
        if shape := first_shape(text):
            return shape[0]
    raise ValueError(f"caffe2dml_estimate() reads the batch size from the {schema.INPUT} row.")


def _only_reshapes(frame: pd.DataFrame) -> pd.Series:
    """Known by type, or as a layer that allocates nothing and returns its input in a new shape."""
    shapes = dict(zip(frame["layer"], map(first_shape, frame["output_shape"]), strict=True))

    def is_view(layer: str, source: str | None, allocated: int | None) -> bool:
        before, after = shapes.get(source), shapes[layer]
        if allocated != 0 or before is None or after is None:
            return False
        return before != after and math.prod(before) == math.prod(after)

    columns = (optional_cells(frame, name) for name in ("layer", "inputs", "activation_bytes"))
    views = pd.Series(list(map(is_view, *columns)), frame.index, dtype=bool)
    return (views | frame["type"].isin(_RESHAPING_TYPES)) & (frame["params"] == 0).fillna(False)


def _convolution_buffers(
    layer_type: str | None, weight_shape: str | None, output_shape: str | None
) -> tuple[int | None, int | None]:
    """Elements of one sample's im2col matrix, and of its product with the filters."""
    weight, output = first_shape(weight_shape), first_shape(output_shape)
    if layer_type is None or "Conv" not in layer_type or weight is None or len(weight) < 3:
        return 0, 0
    if output is None or "Transpose" in layer_type:
        return None, None
    sample = output[-(len(weight) - 1) :]
    channels = sample[-1] if outputs_come_last(layer_type) else sample[0]
    if not channels:
        return 0, 0
    return math.prod(weight) // channels * (math.prod(sample) // channels), math.prod(sample)
