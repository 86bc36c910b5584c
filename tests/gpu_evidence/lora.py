"""LoRA and QLoRA of small decoders on a T4: rank 32 on attention, in float16, with AdamW."""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu_evidence.cases import MIB, Case, Source, integers, predict

LIBRARIES = ("transformers", "peft", "bitsandbytes")
SWEEP = Source(
    "fitcheck",
    "T4",
    "github.com/Anassbzdd/fitcheck@1e72b19 data/measurements/t4-sweep-2026-09-15.json",
    LIBRARIES,
)
NOTEBOOK = Source(
    "fitcheck", "T4", "github.com/Anassbzdd/fitcheck@bc8686a fitcheck_infer.ipynb", LIBRARIES
)
#: Family, width, layers, heads, key heads, MLP width and vocabulary.
DECODERS = {
    "Qwen2.5-1.5B": ("qwen2", 1536, 28, 12, 2, 8960, 151936),
    "SmolLM2-1.7B": ("llama", 2048, 24, 32, 32, 8192, 49152),
    "SmolLM2-360M": ("llama", 960, 32, 15, 5, 2560, 49152),
    "SmolLM2-135M": ("llama", 576, 30, 9, 3, 1536, 49152),
}


def decoder(name, attention):
    import transformers

    family, width, layers, heads, key_heads, mlp, vocabulary = DECODERS[name]
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=mlp,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float16, attn_implementation=attention
        )


def to_nf4(model):
    """What loading in 4 bits and ``prepare_model_for_kbit_training`` leave: the rest is float32."""
    import bitsandbytes

    model.float().requires_grad_(False)
    for parent in list(model.model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                packed = bitsandbytes.nn.Linear4bit(
                    layer.in_features,
                    layer.out_features,
                    layer.bias is not None,
                    compute_dtype=torch.float16,
                    compress_statistics=False,
                    quant_type="nf4",
                    device="meta",
                )
                setattr(parent, name, packed.requires_grad_(False))
    model.is_loaded_in_4bit = True


def with_adapters(model, checkpointed):
    import peft

    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=32, lora_alpha=64, task_type="CAUSAL_LM", target_modules=targets)
    with torch.device("meta"):
        model = peft.get_peft_model(model, config)
    if checkpointed:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        model.enable_input_require_grads()
    return model.train()


@contextlib.contextmanager
def efficient_attention_only():
    """The script pins this kernel, and repeats grouped keys and values so that it will run."""
    attend = F.scaled_dot_product_attention

    def attend_ungrouped(query, key, value, *args, enable_gqa=False, **kwargs):
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        return attend(query, key, value, *args, **kwargs)

    with (
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
        mock.patch.object(F, "scaled_dot_product_attention", attend_ungrouped),
    ):
        yield


def fine_tune(method, name, batch, length, attention, checkpointed, device):
    model = decoder(name, attention)
    if method == "QLoRA":
        to_nf4(model)
    model = with_adapters(model, checkpointed)
    optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad])

    def step(model, ids):
        optimizer.zero_grad()
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        optimizer.step()

    with efficient_attention_only() if attention == "sdpa" else contextlib.nullcontext():
        return predict(model, integers(batch, length), step=step, device=device)


CASES = [
    Case(
        source,
        "{} {} {}x{} {}".format(*setup) + (" checkpointed" if source is SWEEP else ""),
        partial(fine_tune, *setup, source is SWEEP),
        {"allocated": allocated * MIB, "reserved": reserved * MIB},
    )
    for source, *setup, allocated, reserved in [
        (SWEEP, "LoRA", "Qwen2.5-1.5B", 2, 1024, "sdpa", 7401.81, 7766),
        (SWEEP, "LoRA", "SmolLM2-1.7B", 4, 1024, "eager", 6536.75, 7734),
        (SWEEP, "LoRA", "SmolLM2-360M", 1, 4096, "eager", 4908.51, 7304),
        (SWEEP, "LoRA", "SmolLM2-135M", 2, 512, "eager", 1027.29, 1104),
        (SWEEP, "QLoRA", "Qwen2.5-1.5B", 2, 1024, "sdpa", 6827.67, 7400),
        (SWEEP, "QLoRA", "SmolLM2-1.7B", 4, 1024, "eager", 5297.27, 6996),
        (NOTEBOOK, "LoRA", "SmolLM2-135M", 2, 1024, "eager", 6490, 6952),
        (NOTEBOOK, "LoRA", "SmolLM2-135M", 2, 1024, "sdpa", 3314, 3530),
    ]
]
