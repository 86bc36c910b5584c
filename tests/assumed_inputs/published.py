"""Settings in the shape of published models, for classes whose defaults do not make one."""

import tempfile

_SDXL = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_SD_VAE = {
    "sample_size": 512,
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
DIFFUSERS = {
    "sd-1.5": ("UNet2DConditionModel", {"sample_size": 64, "cross_attention_dim": 768}),
    "sdxl": ("UNet2DConditionModel", _SDXL),
    "sd-vae": ("AutoencoderKL", _SD_VAE),
}

_FORECAST = {"prediction_length": 24, "num_time_features": 2}
_VICUNA = {"model_type": "llama", "vocab_size": 32_064, "max_position_embeddings": 4096}
#: By the start of a class's name.
_TRANSFORMERS = {
    "TimeSeries": _FORECAST,
    "Informer": _FORECAST,
    "Autoformer": _FORECAST,
    "BeitForMasked": {"use_mask_token": True},
    "Gemma3ForConditional": {"vision_config": {"image_size": 896, "patch_size": 14}},
    "Idefics3": {
        "vision_config": {"image_size": 364, "patch_size": 14},
        "text_config": {"model_type": "llama", "vocab_size": 128_259},
    },
    "LlavaFor": {"text_config": _VICUNA},
    "LlavaNext": {"text_config": _VICUNA},
    "Qwen2VL": {"vision_config": {"hidden_size": 8192}},
    "Qwen2_5_VL": {"vision_config": {"hidden_size": 1280, "out_hidden_size": 8192}},
    "Qwen3VL": {"vision_config": {"out_hidden_size": 4096}},
}


def transformers_settings(name):
    import transformers

    # These would ask the Hub for their default backbone.
    if name.startswith(("Detr", "ConditionalDetr", "DeformableDetr")):
        stages = [2, 3, 4] if name.startswith("Deformable") else [4]
        return {"backbone_config": transformers.ResNetConfig(out_indices=stages)}
    return next((found for start, found in _TRANSFORMERS.items() if name.startswith(start)), {})


def sentence_transformer(encoder, max_seq_length):
    """An encoder with mean pooling. The library loads from a folder, so a stub is swapped out."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
        stub = transformers.BertConfig(vocab_size=2, intermediate_size=4, **sizes)
        transformers.BertModel(stub).save_pretrained(folder)
        transformers.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1}).save_pretrained(folder)
        first = modules.Transformer(folder, max_seq_length=max_seq_length)
        pooling = modules.Pooling(encoder.config.hidden_size)
        model = SentenceTransformer(modules=[first, pooling], device="cpu")
    first.model = encoder
    return model
