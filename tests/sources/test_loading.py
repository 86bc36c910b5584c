"""A model from a config is held against what ``from_pretrained`` makes of the same folder."""

import json

import pytest
import torch

import nbsize
from tests.sources.configs import LLAMA, LLAMA_PARAMS, assumptions

transformers = pytest.importorskip("transformers")


def save_without_dtype(folder, dtype, in_float32="", **settings):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).to(dtype)
    if in_float32:
        model.get_submodule(in_float32).float()
    model.save_pretrained(folder, **settings)
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("dtype", "in_float32", "settings", "width"),
    [
        (torch.bfloat16, "", {}, 2),
        (torch.float16, "model.norm", {"max_shard_size": 20_000}, 2),
        # The first tensor decides.
        (torch.bfloat16, "model.embed_tokens", {}, 4),
    ],
)
def test_without_a_dtype_in_the_config_the_weights_decide(
    tmp_path, dtype, in_float32, settings, width
):
    save_without_dtype(tmp_path, dtype, in_float32, **settings)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    frame = nbsize.frame(tmp_path / "config.json", mode="weights")
    held = sum(item.nbytes for item in loaded.parameters())
    assert frame["param_bytes"].sum() == held == width * LLAMA_PARAMS


def test_weights_that_cannot_be_read_leave_it_in_float32(tmp_path):
    save_without_dtype(tmp_path, torch.bfloat16)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    frame = nbsize.frame(tmp_path / "config.json", mode="weights")
    assert frame["param_bytes"].sum() == 4 * LLAMA_PARAMS
    assert "from_pretrained uses the dtype of the saved weights" in assumptions(frame)


def test_the_config_of_a_built_mixture_has_nothing_to_replace():
    sizes = {key: item for key, item in LLAMA.items() if key not in ("model_type", "architectures")}
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    assert "not loaded" not in assumptions(nbsize.frame(model.config, mode="weights"))
