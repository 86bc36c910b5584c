import numpy as np
import pytest
import torch

import nbsize
from tests.awkward_models import Net
from tests.keras_models import models
from tests.plain_loop import real_inference_peak, real_train_peak
from tests.slow_cases import quick_first

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(model, *inputs, **options):
    frame = nbsize.frame(model, *inputs, **options)
    assert not [note for note in frame.size_report.notes() if note.startswith("<NA>")]
    return frame.set_index("layer")


def test_a_sequential_model(keras):
    frame = rows(models.sequential(keras), batch_size=16)
    layers = frame.loc[["hidden", "norm", "drop", "out"]]
    assert frame.index.tolist() == ["(model)", "(input)", *layers.index, "(loss)"]
    assert layers["type"].tolist() == ["Dense", "BatchNormalization", "Dropout", "Dense"]
    assert layers["params"].tolist() == [40, 32, 0, 18]
    assert layers["trainable_params"].tolist() == [40, 16, 0, 18]
    assert layers["output_bytes"].tolist() == [512, 512, 512, 128]
    assert layers["inputs"].tolist() == ["(input)", "hidden", "norm", "drop"]
    assert layers["grad_bytes"].tolist() == [160, 64, 0, 72]
    assert layers["optimizer_bytes"].tolist() == [328, 136, 0, 152]


def test_the_training_flag_follows_the_pass_unless_it_is_given(keras):
    model = models.sequential(keras)
    assert rows(model, mode="eval").loc["drop", "activation_bytes"] == 0
    assert rows(model, mode="train").loc["drop", "saved_bytes"] > 0
    forced = rows(model, mode="train", kwargs={"training": False})
    assert forced.loc["drop", "saved_bytes"] == 0


def test_a_functional_model_with_sharing_and_nesting(keras):
    model = models.two_towers(keras)
    frame = rows(model, batch_size=2)
    assert frame["params"].sum() == model.count_params() == 60 + 21 + 4
    assert frame.loc["shared", ["calls", "inputs"]].tolist() == [2, "pool, (input)"]
    assert frame.loc["head.score", ["parent", "inputs"]].tolist() == ["head", "left, shared"]
    assert frame.loc["(input)", "output_bytes"] == 2 * 5 * 4 + 2 * 6 * 4


def test_inputs_as_arrays_or_sizes(keras):
    model = models.two_towers(keras)
    arrays = {"ids": np.ones((7, 5), "int32"), "features": np.ones((7, 6))}
    for frame in (rows(model, arrays), rows(model, input_size=[(7, 6), (7, 5)])):
        assert frame.loc["(input)", "output_bytes"] == 7 * 11 * 4
        assert frame.loc["head", "output_shape"] == "(7, 1)"


def test_open_dimensions_are_assumed_and_said_to_be(keras):
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(2, 1, name="c")])
    frame = nbsize.frame(model)
    assert frame.set_index("layer").loc["c", "output_shape"] == "(1, 224, 224, 2)"
    assert "typical sizes in place of None" in frame.size_report.notes()[0]


def test_a_subclassed_model_with_listed_layers_of_one_name(keras):
    frame = rows(models.subclassed(keras))
    assert frame.query("params > 0")["params"].to_dict() == dict.fromkeys(
        ["block0.fc", "block0.fc#2", "block1.fc", "block1.fc#2"], 20
    )
    assert frame["grad_bytes"].sum() == 80 * 4


def test_checkpointing_saves_less(keras):
    model = models.subclassed(keras)
    plain, repeated, by_type = (
        rows(model, batch_size=64, checkpointing=choice)["saved_bytes"].sum()
        for choice in (False, True, type(model.blocks[0]))
    )
    assert by_type == repeated < plain


def test_frozen_layers_have_no_gradients(keras):
    model = models.sequential(keras)
    model.get_layer("hidden").trainable = False
    frame = rows(model)
    assert frame.loc["hidden", ["params", "trainable_params", "grad_bytes"]].tolist() == [40, 0, 0]


def test_a_compiled_optimizer_is_no_weight(keras):
    model = models.sequential(keras)
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_weights)
    frame = rows(model)
    assert frame["weight_bytes"].sum() == 90 * 4
    assert frame["other_bytes"].sum() == sum(v.value.nbytes for v in model.optimizer.variables)


def test_a_tied_variable_counts_once(keras):
    class Head(keras.Layer):
        def __init__(self, table):
            super().__init__(name="head")
            self.table = table

        def call(self, x):
            return keras.ops.matmul(x, keras.ops.transpose(self.table))

    ids, embed = keras.Input((3,), dtype="int32"), keras.layers.Embedding(10, 4, name="embed")
    hidden = embed(ids)
    frame = rows(keras.Model(ids, Head(embed.embeddings)(hidden)))
    assert (frame["weight_bytes"].sum(), frame["grad_bytes"].sum()) == (160, 160)
    assert frame.loc["head", "shared_with"] == "embed"


def test_mixed_precision_halves_outputs_but_not_weights(keras):
    frame = rows(models.sequential(keras, dtype="mixed_bfloat16"), batch_size=16)
    assert frame.loc["hidden", ["weight_bytes", "output_bytes"]].tolist() == [160, 16 * 8 * 2]


@quick_first(1, ("mode", "bits"), [("int8", 8), ("int4", 4)])
def test_quantized_weights_count_as_those_they_stand_for(keras, mode, bits):
    layers = [keras.layers.Embedding(11, 8, name="embed"), keras.layers.Dense(6, name="fc")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.quantize(mode)
    frame = rows(model, mode="eval").loc[["embed", "fc"]]
    assert frame["params"].tolist() == [88, 54]
    assert frame["bits"].tolist() == [bits, bits]
    assert frame["weight_shape"].tolist() == ["(11, 8)", "(8, 6)"]
    assert frame["weight_bytes"].sum() == sum(weight.value.nbytes for weight in model.weights)
    packed = frame["packed_bytes"] - frame["scale_bytes"]
    assert packed.tolist() == [88 * bits // 8, 48 * bits // 8 + 24]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "EfficientNetB0"])
def test_counts_agree_with_keras_on_applications(keras, name):
    model = getattr(keras.applications, name)(weights=None)
    frame = rows(model, mode="eval")
    assert frame["params"].sum() == model.count_params()
    assert frame["trainable_params"].sum() == sum(w.value.numel() for w in model.trainable_weights)
    for layer in model.layers[1:]:
        assert frame.loc[layer.name, "output_shape"] == str((1, *layer.output.shape[1:]))


def test_peaks_agree_with_a_real_run(keras):
    layers = keras.layers
    stack = [
        layers.Conv2D(8, 1),
        layers.BatchNormalization(),
        layers.Dropout(0.1),
        layers.Dense(64),
    ]
    model = keras.Sequential([keras.Input((32, 32, 3)), *stack])
    x = torch.rand(16, 32, 32, 3)
    result = nbsize.measure(model, x, loss="sum")
    # Keras takes its mode from an argument, and not from `train()`.
    training = Net(lambda m, x: m.model(x, training=m.training), model=model)
    real = [real_train_peak(training, x), real_inference_peak(training, x)]
    assert result["predicted_bytes"].tolist() == pytest.approx(real, rel=0.05)
    assert result["measured_bytes"].tolist() == pytest.approx(real, rel=0.05)


def test_the_model_and_keras_are_left_as_they_were(keras):
    class Noise(keras.Layer):
        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x))

    model = keras.Sequential([keras.Input((4,)), models.sequential(keras), Noise()])
    before = [variable.numpy().copy() for variable in model.variables]
    classes = list(map(type, model.layers))
    draws = []
    for sized in (False, True):
        keras.utils.set_random_seed(0)
        if sized:
            rows(model)
        draws.append((keras.random.normal((2,)).tolist(), torch.rand(1).item()))
    assert draws[0] == draws[1]
    assert list(map(type, model.layers)) == classes
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
        assert variable.value.grad is None


def test_clear_errors(keras):
    for unbuilt in (
        keras.Sequential([keras.layers.Dense(2)]),
        models.subclassed(keras, built=False),
    ):
        with pytest.raises(ValueError, match="is not built"):
            nbsize.frame(unbuilt)
    with pytest.raises(ValueError, match="dtype policy"):
        nbsize.frame(models.sequential(keras), precision="bf16-mixed")
    with pytest.raises(nbsize.TraceError, match=r"\(2, 9\)"):
        nbsize.frame(models.sequential(keras), input_size=(2, 9))
