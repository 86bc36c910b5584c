"""The CPU's rules. Phantoms claim this device, so torch itself picks kernels and autocasts."""

from nbsize.libraries import quirks
from nbsize.tracer.kernels import common, fused_transformer
from nbsize.tracer.kernels.cpu import lapack, onednn, operand_copies, work_buffers
from nbsize.tracer.kernels.rules import Bound, KernelRules


def cpu_rules() -> KernelRules:
    return KernelRules(
        kernels={
            **common.KERNELS,
            **operand_copies.KERNELS,
            **work_buffers.KERNELS,
            **onednn.KERNELS,
        },
        scratch={
            **common.SCRATCH,
            **operand_copies.SCRATCH,
            **work_buffers.SCRATCH,
            **lapack.SCRATCH,
            **onednn.SCRATCH,
            **quirks.CPU_SCRATCH,
        },
        bounds={
            **lapack.BOUNDS,
            **onednn.BOUNDS,
            **{name: Bound(*item) for name, item in quirks.CPU_BOUNDS.items()},
        },
        elementwise_scratch=operand_copies.promoted_operands,
        expansions=fused_transformer.expansions(),
        interceptors=onednn.INTERCEPTORS,
        estimated_ops=onednn.ESTIMATED_OPS,
    )
