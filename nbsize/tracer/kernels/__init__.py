"""What each device's kernels do to memory, beyond what a meta kernel tells."""

import dataclasses

from nbsize.hardware.device import Hardware
from nbsize.tracer.kernels import in_place_paths
from nbsize.tracer.kernels.cpu import cpu_rules
from nbsize.tracer.kernels.cuda import cuda_rules
from nbsize.tracer.kernels.rules import Assume, KernelRules


def rules_for(hardware: Hardware, assume: Assume) -> KernelRules:
    rules = cuda_rules(hardware, assume) if hardware.is_gpu else cpu_rules()
    return dataclasses.replace(rules, interceptors=in_place_paths.around(rules.interceptors))
