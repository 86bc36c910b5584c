"""Keras keeps one backend for a process, so these frames are made in another."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import nbsize  # noqa: F401  (registers df.size_report)

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
import keras, numpy, pandas, nbsize
from tests.keras_models import models

towers, quantized = models.two_towers(keras), models.sequential(keras)
quantized.quantize("int8")
frames = {
    "towers": nbsize.frame(towers, batch_size=2),
    "subclassed": nbsize.frame(models.subclassed(keras), keras.ops.ones((5, 4))),
    "mixed": nbsize.frame(models.sequential(keras, dtype="mixed_bfloat16"), input_size=(16, 4)),
    "lstm": nbsize.frame(keras.Sequential([keras.Input((9, 2)), keras.layers.LSTM(3, name="rnn")])),
    "quantized": nbsize.frame(quantized),
}
assert type(towers.get_layer("shared")) is keras.layers.Dense
assert towers({"ids": numpy.ones((3, 5)), "features": numpy.ones((3, 6))}).shape == (3, 1)
pandas.to_pickle(frames, sys.argv[1])
"""


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("keras", "jax"))):
        pytest.skip("needs keras and jax")
    folder = tmp_path_factory.mktemp("jax")
    settings = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(folder), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", SCRIPT, folder / "frames"]
    subprocess.run(command, env=os.environ | settings, cwd=Path(__file__).parents[2], check=True)
    return {name: df.set_index("layer") for name, df in pd.read_pickle(folder / "frames").items()}


def test_weights_shapes_and_connections(frames):
    frame = frames["towers"]
    assert (frame["params"].sum(), frame["weight_bytes"].sum()) == (85, 340)
    assert frame.loc["embed", "output_shape"] == "(2, 5, 6)"
    shared = frame.loc["shared", ["calls", "inputs", "output_bytes"]]
    assert shared.tolist() == [2, "pool, (input)", 2 * 2 * 3 * 4]
    assert frame.loc["head.score", "inputs"] == "left, shared"
    assert frame.loc["head", "output_bytes"] == 0


def test_memory_is_unknown_and_says_why(frames):
    frame = frames["towers"]
    traced = ["activation_bytes", "saved_bytes", "inference_peak_bytes", "train_peak_bytes"]
    assert frame[traced].isna().all(axis=None)
    assert any("KERAS_BACKEND=torch" in note for note in frame.size_report.notes())


def test_shapes_inside_a_subclassed_model(frames):
    frame = frames["subclassed"]
    assert frame.loc["block1.fc#2", ["output_shape", "output_bytes"]].tolist() == ["(5, 4)", 80]
    assert frame.loc["block1.fc", "inputs"] == "block0"
    assert frame.loc["block1.fc#2", "inputs"] is pd.NA


def test_a_cell_that_is_traced_once_is_not_counted_once(frames):
    frame = frames["lstm"]
    assert frame.loc["rnn", "output_bytes"] == 12
    assert frame.loc["rnn.lstm_cell", "calls"] is pd.NA


def test_mixed_precision_and_quantization(frames):
    assert frames["mixed"].loc["hidden", ["weight_bytes", "output_bytes"]].tolist() == [160, 256]
    hidden = frames["quantized"].loc["hidden", ["params", "bits", "weight_bytes"]]
    assert hidden.tolist() == [40, 8, 32 + 8 * 4 + 8 * 4]
