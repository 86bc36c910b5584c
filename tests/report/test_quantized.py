import pandas as pd
import pytest

from nbsize.records import notes
from tests.report.examples import layer_frame


def plain(kind, weight, elements, bias=0):
    size = 4 * (elements + bias)
    return {
        "type": kind,
        "weight_shape": weight,
        "params": elements + bias,
        "weight_bytes": size,
        "packed_bytes": size,
    }


def model():
    layers = {
        "embed": plain("Embedding", "(10, 256)", 2560),
        "body.fc": plain("Linear", "(64, 256)", 16_384, bias=64),
        "body.norm": plain("LayerNorm", "(64,)", 64, bias=64),
        "body.gpt": plain("Conv1D", "(64, 256)", 16_384),
        "conv": plain("Conv2d", "(8, 3, 3, 3)", 216),
        "head": plain("Linear", "(10, 256)", 0) | {"shared_with": "embed"},
    }
    return layer_frame(layers, bits=32, scale_bytes=0, dtype="float32")


def packed(layer, *args, **options):
    return model().size_report.quantized(*args, **options).set_index("layer")["packed_bytes"][layer]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"group_size": 32}, 8192 + 512 * 4 + 256),
        ({"bits": 8, "group_size": None}, 16_384 + 64 * 4 + 256),
        ({"bits": 3, "group_size": "tensor"}, 6144 + 4 + 256),
        ({"scale_dtype": "float16"}, 8192 + 128 * 2 + 256),
        ({"symmetric": False}, 8192 + 128 * 4 + 128 // 2 + 256),
        ({"symmetric": False, "zero_point_dtype": "int8"}, 8192 + 128 * 4 + 128 + 256),
    ],
)
def test_a_linear_layer_by_hand(options, expected):
    assert packed("body.fc", **options) == expected


def test_groups_run_along_each_output_channel():
    assert packed("conv", group_size=16) == 108 + 8 * 2 * 4
    assert packed("body.gpt", group_size=None) == 8192 + 256 * 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["body.fc", "body.gpt", "conv"]),
        ({"types": "Linear"}, ["body.fc"]),
        ({"types": [type("Embedding", (), {}), "Conv2d"]}, ["embed", "conv"]),
        ({"layers": "body"}, ["body.fc", "body.gpt"]),
        ({"layers": "*", "exclude": ["*.fc", "conv"]}, ["embed", "body.gpt"]),
    ],
)
def test_choosing_layers(options, expected):
    result = model().size_report.quantized(**options)
    assert result.loc[result["bits"] == 4, "layer"].tolist() == expected


def test_only_the_packing_changes_and_the_notes_say_so():
    frame = notes.annotate(model(), {"model": "Net"}, ["A guess."])
    result = frame.size_report.quantized()
    rest = frame.columns.difference(["bits", "packed_bytes", "scale_bytes"])
    pd.testing.assert_frame_equal(result[rest], frame[rest])
    assert frame.size_report.notes() == ["A guess."]
    guess, what_if, tied = result.size_report.notes()
    assert guess == "A guess."
    assert what_if.startswith("What if: 3 layers at 4 bits, symmetric, in groups of 128.")
    assert tied.endswith(": head.")


def test_a_layer_with_several_matrices_is_not_half_quantized():
    layers = {"rnn": plain("LSTM", "(32, 8)", 512, bias=64), "fc": plain("Linear", "(8, 8)", 64)}
    result = layer_frame(layers, bits=32, scale_bytes=0).size_report.quantized(layers="*")
    assert result["bits"].tolist() == [32, 4]
    assert result.size_report.notes()[-1].endswith("several weight matrices: rnn.")


def test_a_second_what_if_replaces_the_first():
    twice = model().size_report.quantized(3, 32).size_report.quantized(8, None)
    assert twice.set_index("layer")["packed_bytes"]["body.fc"] == 16_384 + 64 * 4 + 256


def test_an_unknown_width_gives_an_unknown_size():
    result = model().assign(bits=None).size_report.quantized(types="Conv2d")
    assert result.loc[result["packed_bytes"].isna(), "layer"].tolist() == ["conv"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 0}, ValueError, "above 0"),
        ({"bits": "4"}, TypeError, "must be a number"),
        ({"group_size": -1}, ValueError, "at least 1"),
        ({"scale_dtype": "float61"}, ValueError, "Unknown dtype"),
        ({"zero_point_dtype": "int8"}, ValueError, "symmetric=False"),
        ({"types": "linear"}, ValueError, "Did you mean 'Linear'"),
        ({"exclude": "lm_head"}, ValueError, "No layer matches 'lm_head'"),
        ({"types": "LayerNorm"}, ValueError, "two or more dimensions"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        model().size_report.quantized(**options)
