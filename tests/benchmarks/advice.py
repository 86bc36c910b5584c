"""The time of ``advise`` on Llama-3-8B, against one ``frame``.

python -m tests.benchmarks.advice
"""

import functools

import nbsize
from tests.architectures import llama, llama_3
from tests.benchmarks.speed import seconds

JOBS = [
    {"input_size": (1, 1024), "device": "RTX 4090"},
    {"input_size": (1, 1024), "device": "A100 40GB"},
    {"input_size": (8, 2048), "device": "H100"},
    {"input_size": (4, 4096), "device": "L40S"},
    {"input_size": (2, 2048), "device": "T4"},
    {"input_size": (1, 32768), "device": "RTX 4090"},
    {"input_size": (4, 4096), "device": "A100 40GB", "parallel": "ddp=8"},
    {"input_size": (16, 4096), "device": "L4", "generate": 1024},
]
#: In float32 more ways apply, so these are the longest searches.
FLOAT32_JOBS = [
    {"input_size": (4, 8192), "device": "H100"},
    {"input_size": (4, 2048), "device": "A100 40GB"},
    {"input_size": (8, 2048), "device": "RTX 4090"},
]


def report(model, job, memory=None):
    one = seconds(functools.partial(nbsize.frame, model, **job))
    whole = seconds(functools.partial(nbsize.advise, model, memory=memory, **job), repeats=1)
    title = f"{model.dtype} {job} {memory or ''}"
    print(f"{title}: {whole:.0f} s, {whole / one:.1f} times one frame", flush=True)


def main():
    nbsize.advise(llama(), input_size=(2, 64), device="H100", memory="1MiB")
    model = llama_3()
    for job in JOBS:
        report(model, job)
    report(model, {"input_size": (1, 512), "device": "T4"}, memory="4GiB")
    for job in FLOAT32_JOBS:
        report(model.float(), job)


if __name__ == "__main__":
    main()
