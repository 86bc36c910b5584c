"""The code in the ``code`` column of advice. Each piece runs in a script that has a ``model``.

Names from the user's model are inserted only through ``repr``, so they cannot become code.
"""

from collections.abc import Sequence
from inspect import cleandoc

from nbsize.advice.job import Job

GPUS_IN_A_MACHINE = 8
_TRAINED = "[p for p in model.parameters() if p.requires_grad]"
_OWN_SETTINGS = "# Pass your own lr, weight_decay and parameter groups, as you do now."

FUSED_ADAMW = (
    f"import torch\n{_OWN_SETTINGS}\noptimizer = torch.optim.AdamW({_TRAINED}, fused=True)"
)
ADAMW_8BIT = f"""import bitsandbytes
import torch
{_OWN_SETTINGS}
optimizer = bitsandbytes.optim.AdamW8bit({_TRAINED})
manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
for module in model.modules():  # keep 32-bit state for embeddings, as Hugging Face's Trainer does
    if isinstance(module, torch.nn.Embedding):
        manager.register_module_override(module, "weight", {{"optim_bits": 32}})"""
WITHOUT_MIXED_PRECISION = (
    "# Switch off mixed precision: autocast, a GradScaler and FSDP's mp_policy."
)
ADAPTERS_IN_HALF = (
    "# Pass autocast_adapter_dtype=False to get_peft_model. Otherwise the adapters are float32."
)
UNPADDED = (
    "# The figures assume that a batch of one text has no padding, since a padding mask takes\n"
    "# more memory. In compute_loss, strip the padding. For a decoder, you can instead pad on the\n"
    "# right and leave out attention_mask."
)
BATCH_SIZE = "batch_size = {}  # pass it to your DataLoader, or wherever you make batches"
OWN_CHECKPOINTING = "model.{}()\nmodel.config.use_cache = False"
CAST = "import torch\nmodel.to(torch.{})  # and cast your float inputs too"
#: transformers refuses to cast a model that it has quantized.
CAST_ON_LOADING = (
    "# Load the model with dtype and bnb_4bit_compute_dtype set to torch.{}, and\n"
    "# without prepare_model_for_kbit_training. Cast your float inputs too."
)
#: For each thing that a loss may average over, the code that counts it in a batch.
_COUNTS = {
    "samples": "return tensors[0].shape[{dim}]",
    "labels": "return (tensors[-1] != -100).sum()  # the last tensor must be the labels",
    "next tokens": (
        "return (tensors[-1][..., 1:] != -100).sum()  # the last tensor must be the labels"
    ),
}
_WITHOUT_LABELS = (
    "        # Under DDP or FSDP every rank must run every part. A mean over no labels is NaN, so",
    "        # such a part gets dummy labels, which count for nothing.",
    "        if not share:",
    "            part[-1] = part[-1].clamp(min=0)",
)

_CROSS_ENTROPY = """
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

def cross_entropy(logits, labels):  # call this instead of F.cross_entropy
    def summed(logits, labels):
        return F.cross_entropy(logits.float(), labels, reduction="sum")
    pairs = zip(logits.chunk({chunks}), labels.chunk({chunks}))
    sums = [checkpoint(summed, *pair, use_reentrant=False) for pair in pairs]
    return torch.stack(sums).sum() / (labels != -100).sum()
"""
_NEXT_TOKEN_LOSS = """
def next_token_loss(logits, labels, *args, num_items_in_batch=None, **kwargs):
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].flatten()
    loss = cross_entropy(logits.flatten(0, -2), labels)
    if num_items_in_batch is None:
        return loss
    return loss * (labels != -100).sum() / num_items_in_batch

{owner}.loss_function = next_token_loss
"""
JOIN_JOB = """
import os
import torch
import torch.distributed as dist

if not dist.is_initialized():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
"""


def allocator(settings: str) -> str:
    return cleandoc(f"""
        import os
        # Set this before the GPU is first used. On Windows, torch ignores expandable_segments.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {settings!r}
    """)


def optimizer_kernel(settings: str) -> str:
    return cleandoc(f"""
        # Run this before the first step, or pass the same settings when you build the optimizer.
        for group in optimizer.param_groups:
            group.update({settings})
    """)


def chunked_loss(chunks: int, language_models: Sequence[str]) -> str:
    """``language_models`` has the paths of submodules. The empty path is the model itself."""
    code = _CROSS_ENTROPY.format(chunks=chunks)
    if language_models:
        owners = [f"model.get_submodule({path!r})" if path else "model" for path in language_models]
        code += _NEXT_TOKEN_LOSS.format(owner=".loss_function = ".join(owners))
    return code.strip()


def accumulation(size: int, dim: int, mean_over: str | None) -> str:
    """``mean_over`` is None for a loss that is a sum."""
    along = f", dim={dim}" if dim else ""
    loop = cleandoc(f"""
        # Call this instead of compute_loss(*batch).backward(), and leave the batch on the CPU.
        def accumulate(compute_loss, *batch):
            device = next(model.parameters()).device
            for part in zip(*(tensor.split({size}{along}) for tensor in batch)):
                part = [tensor.to(device) for tensor in part]
    """)
    if mean_over is None:
        return f"{loop}\n        compute_loss(*part).backward()"
    lines = [
        f"def count(tensors):  # how many {mean_over} the loss averages over",
        f"    {_COUNTS[mean_over].format(dim=dim)}\n\n{loop}",
        "        share = count(part) / max(count(batch), 1)",
        *([] if mean_over == "samples" else _WITHOUT_LABELS),
        "        (compute_loss(*part) * share).backward()",
    ]
    return "\n".join(lines)


def checkpointing(names: Sequence[str], *, has_cache: bool) -> str:
    code = cleandoc(f"""
        import functools
        from torch.utils.checkpoint import checkpoint

        for name in {listed(names)}:
            block = model.get_submodule(name)
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    """)
    if not has_cache:
        return code
    return f"{code}\n" + cleandoc("""
        for config in (module.config for module in model.modules() if hasattr(module, "config")):
            config.use_cache = False
    """)


def listed(names: Sequence[str]) -> str:
    prefix = names[0].removesuffix("0") if names else ""
    if len(names) > 2 and list(names) == [f"{prefix}{index}" for index in range(len(names))]:
        return f"[{prefix!r} + str(index) for index in range({len(names)})]"
    return repr(list(names))


def autocast(device_type: str, dtype: str) -> str:
    code = cleandoc(f"""
        import torch
        model.forward = torch.autocast({device_type!r}, torch.{dtype})(model.forward)
        # If you compute the loss outside the model, use autocast there too, so it runs in float32:
        # with torch.autocast({device_type!r}, torch.{dtype}): loss = ...
    """)
    scaler = "\nscaler = torch.amp.GradScaler()  # scale the loss and step the optimizer with it"
    return code + scaler if dtype == "float16" else code


def lora(rank: int, excluded: str | None, *, is_half: bool) -> str:
    """PEFT widens the adapters of a half-precision model to float32, unless it is told not to."""
    exclusion = f", exclude_modules={excluded!r}" if excluded else ""
    setting = ", autocast_adapter_dtype=False" if is_half else ""
    return cleandoc(f"""
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r={rank}, target_modules="all-linear"{exclusion})
        model = get_peft_model(model, config{setting})  # build the optimizer after this
    """)


def quantized(scheme: str, dtype: str, compute_dtype: str) -> str:
    settings = "load_in_8bit=True"
    if scheme != "int8":
        settings = (
            f"load_in_4bit=True, bnb_4bit_quant_type={scheme!r}, "
            f"bnb_4bit_compute_dtype=torch.{compute_dtype}"
        )
    return (
        "import torch\nfrom transformers import BitsAndBytesConfig\n\n"
        f"config = BitsAndBytesConfig({settings})\n"
        + _reloaded(f"quantization_config=config, dtype=torch.{dtype}")
    )


def quantized_training(switch: str | None, *, widens: bool) -> str:
    """``switch`` turns on the checkpointing that the model had before it was loaded again."""
    lines = ["model.train()  # from_pretrained sets eval mode, which disables checkpointing"]
    if switch:
        lines.append(f"model.{switch}()")
    if widens:
        lines += [
            "from peft import prepare_model_for_kbit_training",
            "model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)",
        ]
    return "\n".join(lines)


def _reloaded(settings: str) -> str:
    """Passing the config keeps the model's settings, such as its attention implementation."""
    return cleandoc(f"""
        model = type(model).from_pretrained(  # replaces your current from_pretrained call
            model.name_or_path, config=model.config, {settings}
        )
    """)


def launch(gpus: int, group: int = 1) -> str:
    """Every machine gets the same number of ranks, and no tensor parallel ``group`` spans two."""
    each = max((n for n in range(group, GPUS_IN_A_MACHINE + 1, group) if not gpus % n), default=1)
    if each == gpus:
        return f"# Start it with: torchrun --nproc-per-node {gpus} script.py"
    return (
        f"# Start it with: torchrun --nnodes {gpus // each} --nproc-per-node {each} "
        "--rdzv-backend c10d --rdzv-endpoint HOST:29400 script.py\n"
        "# Run that on every machine, with the name of the first one as HOST."
    )


def fully_sharded(job: Job, gpus: int, *, offloads: bool) -> str:
    lines = [launch(gpus), JOIN_JOB.strip(), "from torch.distributed import fsdp", ""]
    mixed = job.options.mixed_dtype
    if job.normalizes_batches:
        lines.append("model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)")
    lines += unsharded_scalars(job)
    settings = "".join(f", {item}" for item in fsdp_settings(job, offloads=offloads))
    remark = "build the optimizer after this" + (", and remove autocast" if mixed else "")
    lines += [
        f"blocks = [model.get_submodule(name) for name in {listed(job.fsdp_units)}]",
        f"for module in [*blocks, model]:  # {remark}",
        f"    fsdp.fully_shard(module{settings})",
    ]
    return "\n".join(lines)


def fsdp_settings(job: Job, *, offloads: bool) -> list[str]:
    """The keyword arguments of ``fully_shard``. They need the lines of ``unsharded_scalars``."""
    settings = []
    if mixed := job.options.mixed_dtype:
        settings.append(f"mp_policy=fsdp.MixedPrecisionPolicy({mixed}, torch.float32)")
    if offloads:
        settings.append("offload_policy=fsdp.CPUOffloadPolicy()")
    return [*settings, "ignored_params=scalars"] if job.has_scalar_parameters else settings


def unsharded_scalars(job: Job) -> list[str]:
    if not job.has_scalar_parameters:
        return []
    return [
        "scalars = {p for p in model.parameters() if not p.dim()}  # FSDP cannot shard scalars",
        "# Average their gradients over the ranks yourself.",
    ]


def tensor_parallel(gpus: int) -> str:
    return (
        f"{launch(gpus)}\nfrom transformers import DistributedConfig\n\n"
        f"config = DistributedConfig(tp_size={gpus})\n"
        + _reloaded("distributed_config=config, dtype=model.dtype")
    )


def tensor_parallel_size(size: int, gpus: int) -> str:
    setting = f"tp_size = {size}  # for your device mesh, or your DistributedConfig"
    return f"{launch(gpus, size)}\n{setting}"
