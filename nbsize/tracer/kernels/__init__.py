"""What each device's kernels do to memory, beyond what a meta kernel tells."""

import torch

from nbsize.hardware.device import Hardware
from nbsize.tracer.kernels.cpu import cpu_rules
from nbsize.tracer.kernels.cuda import cuda_rules
from nbsize.tracer.kernels.rules import Assume, KernelRules


def rules_for(
    hardware: Hardware, autocast_dtype: torch.dtype | None, assume: Assume
) -> KernelRules:
    return cuda_rules(hardware, autocast_dtype, assume) if hardware.is_gpu else cpu_rules()
