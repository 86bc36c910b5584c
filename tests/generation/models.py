"""Small models whose cache, and not their weights, is most of the memory."""

import pytest

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(**changes):
    config = transformers.LlamaConfig(**SIZES | {"intermediate_size": 64} | changes)
    return transformers.LlamaForCausalLM(config)


def sliding():
    settings = {"intermediate_size": 64, "num_key_value_heads": 2, "sliding_window": 24}
    return transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, **settings))


def gpt2(positions=128):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=positions))


def t5():
    sizes = {"vocab_size": 200, "d_model": 64, "d_kv": 64, "d_ff": 64, "num_heads": 4}
    config = transformers.T5Config(**sizes, num_layers=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def mamba():
    config = transformers.MambaConfig(vocab_size=200, hidden_size=32, num_hidden_layers=1)
    return transformers.MambaForCausalLM(config)
