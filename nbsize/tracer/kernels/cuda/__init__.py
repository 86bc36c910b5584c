"""CUDA's rules, applied to phantoms that claim the CPU.

No CUDA tensor is ever made, real or fake: on a CPU-only build of torch a fake one that requires
grad aborts the interpreter.
"""

import torch

from nbsize.hardware.device import Hardware
from nbsize.tracer.kernels import common, fused_transformer
from nbsize.tracer.kernels.cuda import attention, attention_scratch, recurrent, single_ops
from nbsize.tracer.kernels.cuda.autocast import Autocast
from nbsize.tracer.kernels.rules import Assume, KernelRules


def cuda_rules(
    hardware: Hardware, autocast_dtype: torch.dtype | None, assume: Assume
) -> KernelRules:
    autocast = Autocast(autocast_dtype)
    fused = attention.Attention(hardware, assume)
    choices = {
        "scaled_dot_product_attention": fused.intercept,
        **single_ops.INTERCEPTORS,
        **recurrent.INTERCEPTORS,
    }
    return KernelRules(
        kernels=common.KERNELS,
        scratch={
            **common.SCRATCH,
            **attention_scratch.scratch_rules(hardware),
            **single_ops.SCRATCH,
        },
        expansions=fused_transformer.expansions(fused.fused_or_none),
        interceptors=autocast.around(choices),
        ambient=autocast.ambient,
        caveat=single_ops.caveat,
    )
