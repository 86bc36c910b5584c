"""PEFT adapter folders, and configs that are quantized with bitsandbytes."""

import sys

import pytest

import nbsize
from tests.sources.configs import LLAMA, LLAMA_LINEAR, LLAMA_PARAMS, TELLTALE, assumptions

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

LORA = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "inference_mode": True}
#: Two matrices of 64 by the rank, on one layer.
LORA_PARAMS = 2 * 64 * 4


@pytest.fixture
def adapter(folder, tmp_path):
    def write(base=LLAMA, **changes):
        config = LORA | {"base_model_name_or_path": str(tmp_path / "base")} | changes
        folder({"base/config.json": base, "adapter/adapter_config.json": config})
        return tmp_path / "adapter" / "adapter_config.json"

    return write


def weights(model, **options):
    return nbsize.frame(model, mode="weights", **options)


def test_a_saved_adapter_is_sized_as_peft_loads_it_for_training(tmp_path):
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(dict(LLAMA)))
    base.bfloat16().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(str(tmp_path / "base"))
    config = peft.LoraConfig(r=4, task_type="SEQ_CLS")
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        str(tmp_path / "adapter"), is_trainable=True
    )
    options = {"input_size": (1, 8), "device": "cpu", "mode": "train"}
    built, real = (nbsize.frame(item, **options) for item in (tmp_path / "adapter", loaded))
    columns = ["params", "trainable_params", "weight_bytes", "train_peak_bytes"]
    assert built[columns].sum().to_dict() == real[columns].sum().to_dict()
    assert "task, SEQ_CLS, decides the class, with the config's 2 labels" in assumptions(built)
    assert "read adapter_model.safetensors" in assumptions(nbsize.frame(tmp_path / "adapter"))


def test_lora_takes_the_place_of_the_adapter(adapter):
    assert weights(adapter())["trainable_params"].sum() == LORA_PARAMS
    frame = weights(adapter(), lora=1)
    assert frame["trainable_params"].sum() == 4 * (64 + 64) + 3 * (64 + 128)
    assert "lora takes the place of the adapter" in assumptions(frame)


def test_nothing_that_an_adapter_names_is_imported(adapter, folder, monkeypatch):
    root = folder({"megatron/__init__.py": TELLTALE, "own.py": TELLTALE})
    monkeypatch.syspath_prepend(root)
    path = adapter(
        megatron_config={"size": 1},
        megatron_core="megatron.core",
        auto_mapping={"parent_library": "own", "base_model_class": "Model"},
    )
    frame = weights(path)
    assert frame["params"].sum() == LLAMA_PARAMS + LORA_PARAMS
    assert "a class outside transformers" in assumptions(frame)
    assert not list(root.rglob("*.ran"))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"base_model_name_or_path": None}, ValueError, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, FileNotFoundError, "/gone/base, is neither"),
        ({"peft_type": "UNHEARD_OF"}, ValueError, "UNHEARD_OF"),
        ({"peft_type": "PREFIX_TUNING"}, ValueError, "works through PEFT's wrapper"),
    ],
)
def test_an_adapter_that_cannot_be_built(adapter, changes, error, cause):
    with pytest.raises(error, match=cause):
        weights(adapter(**changes))


def test_a_missing_peft_is_named(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ModuleNotFoundError, match="needs peft"):
        weights(adapter())


def test_a_bitsandbytes_config_is_honoured(adapter):
    pytest.importorskip("bitsandbytes")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = LLAMA | {"quantization_config": nf4.to_dict()}
    frame = weights(base)
    assert frame.loc[frame["bits"] == 4, "params"].sum() == LLAMA_LINEAR
    assert frame.attrs["nbsize"]["quantize"] == "nf4"
    assert "unquantized" not in assumptions(frame)
    assert weights(base, quantize="int8").attrs["nbsize"]["quantize"] == "int8"
    early = LLAMA | {"quantization_config": {"load_in_8bit": True}}
    assert weights(early).attrs["nbsize"]["quantize"] == "int8"
    qlora = weights(adapter(base))
    assert (qlora["bits"] == 4).sum() == 7
    assert qlora["trainable_params"].sum() == LORA_PARAMS
