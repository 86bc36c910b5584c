"""Every published measurement. To add a source, write a file like these and list it here."""

from tests.gpu_evidence import course, lora, nanogpt, nanovlm, recurrent, single_ops, vision

CASES = [
    case
    for module in (lora, course, nanogpt, nanovlm, vision, recurrent, single_ops)
    for case in module.CASES
]
