"""What each device's kernels do to memory, beyond what a meta kernel tells."""

import dataclasses

import torch

from nbsize.hardware.device import Hardware
from nbsize.tracer.kernels import in_place_paths
from nbsize.tracer.kernels.cpu import cpu_rules
from nbsize.tracer.kernels.cuda import cuda_rules
from nbsize.tracer.kernels.rules import KernelRules


def rules_for(hardware: Hardware, autocast_dtype: torch.dtype | None) -> KernelRules:
    rules = cuda_rules(hardware, autocast_dtype) if hardware.is_gpu else cpu_rules()
    return dataclasses.replace(rules, interceptors=in_place_paths.around(rules.interceptors))
