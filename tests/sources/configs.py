LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "tie_word_embeddings": True,
}
#: Four projections of attention and three of the MLP.
LLAMA_LINEAR = 4 * 64 * 64 + 3 * 64 * 128
#: With the tied embedding and three norms.
LLAMA_PARAMS = LLAMA_LINEAR + 100 * 64 + 3 * 64

#: Stands for a repository's code, and leaves a file behind if it is ever run.
TELLTALE = "open(__file__ + '.ran', 'w')"


def assumptions(frame):
    return frame.attrs["nbsize"]["assumptions"]
