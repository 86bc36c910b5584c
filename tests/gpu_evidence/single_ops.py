"""torch's side of Liger Kernel's benchmarks: forward and backward, never zeroing the gradients."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.gpu_evidence.cases import MIB, Case, Source, floats, integers, predict

ADDRESS = "github.com/linkedin/Liger-Kernel@ead96b6 benchmark/data/all_benchmark_data.csv"
A100, H100, B200 = (Source("liger", card, ADDRESS) for card in ("A100 80GB", "H100", "B200"))
HALF = torch.bfloat16


class Bench(nn.Module):
    """Layers and their input, which is a parameter because its gradient accumulates too."""

    def __init__(self, x, **layers):
        super().__init__()
        self.x = nn.Parameter(x)
        for name, layer in layers.items():
            self.add_module(name, layer)


def linear(n_in, n_out):
    return nn.Linear(n_in, n_out, bias=False, dtype=HALF, device="meta")


def cross_entropy(device):
    def step(bench, targets):
        F.cross_entropy(bench.x, targets).backward()

    return predict(Bench(floats(16384, 32768)), integers(16384), step=step, device=device)


def linear_cross_entropy(device):
    def loss_of(bench, targets):
        logits = bench.head(bench.x)
        return F.cross_entropy(logits, targets)

    def step(bench, targets):
        loss_of(bench, targets).backward()

    # The script builds Liger's head too, whichever it measures.
    heads = {name: linear(4096, 128256) for name in ("head", "unused")}
    bench = Bench(floats(16384, 4096, dtype=HALF), **heads)
    return predict(bench, integers(16384), step=step, device=device)


def swiglu(device):
    def step(bench, _):
        output = bench.down(F.silu(bench.gate(bench.x)) * bench.up(bench.x))
        output.backward(torch.randn_like(output), retain_graph=True)

    layers = {"gate": linear(4096, 11008), "up": linear(4096, 11008), "down": linear(11008, 4096)}
    bench = Bench(floats(4, 8192, 4096, dtype=HALF), **layers)
    return predict(bench, integers(1), step=step, device=device)


def norm(build, shape, device):
    def step(bench, gradient):
        output = bench.norm(bench.x)
        output.backward(gradient, retain_graph=True)

    bench = Bench(floats(*shape), norm=build(device="meta"))
    return predict(bench, floats(*shape), step=step, device=device)


def rms_norm(device):
    def step(bench, _):
        output = bench.norm(bench.x)
        output.sum().backward()

    layer = nn.RMSNorm(16384, dtype=HALF, device="meta")
    bench = Bench(floats(4096, 1, 16384, dtype=HALF), norm=layer)
    return predict(bench, integers(1), step=step, device=device)


layer_norm = partial(norm, partial(nn.LayerNorm, 16384), (4096, 16384))
group_norm = partial(norm, partial(nn.GroupNorm, 512, 2048), (128, 2048, 512))

CASES = [
    Case(source, name, rebuild, {"allocated": allocated * MIB})
    for source, name, rebuild, allocated in [
        (A100, "cross-entropy 16384x32768", cross_entropy, 10240.126),
        (A100, "linear and cross-entropy 16384x128256", linear_cross_entropy, 15302.376),
        (A100, "SwiGLU 4x8192", swiglu, 6372.25),
        (A100, "LayerNorm 4096x16384", layer_norm, 1280.531),
        (B200, "GroupNorm 128x2048x512", group_norm, 2564.0625),
        (H100, "RMSNorm 4096x16384", rms_norm, 640.110),
    ]
]
