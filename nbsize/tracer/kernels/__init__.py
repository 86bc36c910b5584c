"""What each device's kernels do to memory, beyond what a meta kernel tells."""

from nbsize.hardware.device import Hardware
from nbsize.tracer.kernels.cpu import cpu_rules
from nbsize.tracer.kernels.cuda import cuda_rules
from nbsize.tracer.kernels.rules import Assume, KernelRules


def rules_for(hardware: Hardware, assume: Assume) -> KernelRules:
    return cuda_rules(hardware, assume) if hardware.is_gpu else cpu_rules()
