"""CPU time of nbsize beside its peers, in one process.

python -m tests.benchmarks.speed [--skip-memtracker | --deep-models]

nbsize keeps nothing between calls. Each side runs once on a small model first, so that no figure
includes imports.
"""

import argparse
import functools
import gc
import itertools
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from unittest import mock

import torch
import torchinfo
import torchvision
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import nbsize
from nbsize.hardware.capacity import Replays
from nbsize.run.session import Session
from nbsize.run.sizing import Sizing
from nbsize.steps.default_steps import Updater
from nbsize.tracer.stacks.patterns import Pattern
from nbsize.tracer.stacks.shortening import Shortening
from tests.architectures import llama, llama_3
from tests.stacks.comparing import full_traces

TOKENS = (1, 2048)
RESIDENT_GROWTH = """
import re, nbsize
from tests.architectures import llama, llama_3
def kibibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
nbsize.frame(llama(), input_size=(1, 8))
before = kibibytes("VmRSS")
nbsize.frame(llama_3("405B"), input_size=(1, 2048))
print(1024 * (kibibytes("VmHWM") - before))
"""
VIEW_CHAIN = """
import re, time, torch, nbsize
def kibibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
class Chain(torch.nn.Linear):
    def forward(self, x, turns):
        x = super().forward(x)
        for _ in range(turns):
            x = x[1:]
        return x
nbsize.frame(Chain(4, 4), torch.rand(99, 4), 50)
before, started = kibibytes("VmRSS"), time.process_time()
nbsize.frame(Chain(4, 4), torch.rand(9000, 4), TURNS)
print(f"{time.process_time() - started:.2f} s, {(kibibytes('VmHWM') - before) / 1024:.0f} MiB")
"""
IMPORT_TIME = """
import time, pandas
started = time.process_time()
import nbsize
print(time.process_time() - started)
"""


def seconds(work, repeats=3):
    times = []
    for _ in range(repeats):
        gc.collect()
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def race(ours, theirs, repeats=5):
    """The best of each, taken in turns, so that a slow spell of the machine falls on both."""
    turns = [(seconds(ours, 1), seconds(theirs, 1)) for _ in range(repeats)]
    return map(min, zip(*turns, strict=True))


def between(work, other, repeats):
    """The median time of ``work``, and of its ratio to the runs of ``other`` on either side."""
    others, times = [seconds(other, 1)], []
    for _ in range(repeats):
        times.append(seconds(work, 1))
        others.append(seconds(other, 1))
    around = map(statistics.mean, itertools.pairwise(others))
    ratios = [ours / theirs for ours, theirs in zip(times, around, strict=True)]
    return statistics.median(times), statistics.median(ratios)


def python_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def in_new_process(script):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()


def fake_steps(config, *, tracked):
    """One bare step, or the two that MemTracker needs to reach a steady state."""
    mode = FakeTensorMode()
    with mode:
        torch.set_default_dtype(torch.bfloat16)
        model = type(llama())(config)
        torch.set_default_dtype(torch.float32)
        ids = torch.zeros(TOKENS, dtype=torch.long)

    def step(optimizer):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def run():
        # Its cache of results is the class's, and would carry over from the run before.
        FakeTensorMode.cache_clear()
        with mode:
            optimizer = torch.optim.AdamW(model.parameters())
            if not tracked:
                return step(optimizer)
            tracker = MemTracker()
            tracker.track_external(model, optimizer, ids)
            with tracker:
                step(optimizer)
                tracker.reset_mod_stats()
                return step(optimizer)

    return run


def report(work, ours, theirs, peer):
    print(
        f"{work:44} {ours:7.3f} s   {peer:28} {theirs:8.3f} s   {theirs / ours:6.1f}x", flush=True
    )


def against_peers(skip_memtracker):
    model = llama_3()
    ids = torch.zeros(TOKENS, dtype=torch.long, device="meta")
    resnet, images = torchvision.models.resnet50(), torch.rand(32, 3, 224, 224)
    times = race(
        lambda: nbsize.frame(model, mode="weights"), lambda: torchinfo.summary(model, verbose=0), 20
    )
    report("Llama-3-8B, weights", *times, "torchinfo")
    times = race(
        lambda: nbsize.frame(model, ids, mode="eval"),
        lambda: torchinfo.summary(model, input_data=ids, device="meta", verbose=0),
    )
    report("Llama-3-8B, 2,048 tokens, inference", *times, "torchinfo on meta")
    work = "Llama-3-8B, inference and training"
    both = functools.partial(nbsize.frame, model, input_size=TOKENS)
    report(work, *race(both, fake_steps(model.config, tracked=False)), "FakeTensorMode, 1 step")
    if not skip_memtracker:
        report(work, *race(both, fake_steps(model.config, tracked=True), 1), "MemTracker, 2 steps")
    times = race(
        lambda: nbsize.frame(resnet, images, mode="eval"),
        lambda: torchinfo.summary(resnet, input_data=images, verbose=0),
        2,
    )
    report("ResNet-50, batch 32, inference", *times, "torchinfo")


def scaling():
    def work(layers, batch):
        with torch.device("meta"):
            model = llama(num_hidden_layers=layers)
        return lambda: nbsize.frame(model, input_size=(batch, 512))

    base = work(16, 4)
    for label, scaled in (("10x the layers", work(160, 4)), ("10x the batch", work(16, 40))):
        before, after = race(base, scaled)
        heap = python_bytes(scaled) / python_bytes(base)
        print(f"{label}: {after / before:.2f}x the time, {heap:.2f}x the Python heap")


def deep_models():
    model = llama_3()
    size = functools.partial(nbsize.frame, input_size=TOKENS)
    with torch.device("meta"):
        config = type(model.config)(**model.config.to_dict() | {"num_hidden_layers": 128})
        deeper = type(model)(config).bfloat16()
    bare, frame = fake_steps(model.config, tracked=False), lambda: size(model)
    options = {"input_size": (8, 2048), "device": "H100"}
    # The first call imports peft, bitsandbytes and Liger.
    nbsize.advise(llama(num_hidden_layers=1), memory="1MiB", **options)
    deepseek = transformers.DeepseekV3Config()

    def in_full():
        with full_traces():
            frame()

    for name, work, unit, other, repeats in (
        ("frame, tracing every block", in_full, "bare steps", bare, 3),
        ("frame", frame, "bare steps", bare, 9),
        ("frame of 128 blocks", lambda: size(deeper), "frames", frame, 9),
        ("advise", lambda: nbsize.advise(model, **options), "bare steps", bare, 3),
        ("DeepSeek-V3", lambda: size(deepseek, device="H100"), "frames", frame, 1),
    ):
        time_taken, ratio = between(work, other, repeats)
        print(f"{name:28} {time_taken:6.2f} s {ratio:6.2f} {unit}", flush=True)
    for blocks, work in ((32, frame), (128, lambda: size(deeper))):
        runs = [shares_of(work, type(model)) for _ in range(5)]
        for name in runs[0]:
            share = statistics.median(run[name] for run in runs)
            print(f"{share:4.0%} of a frame of {blocks} blocks is {name}")
    with mock.patch.object(Session, "size", autospec=True, side_effect=Session.size) as sizing:
        rows = len(nbsize.advise(model, **options))
    print(f"advise traces {sizing.call_count} times, for {rows} rows")


def shares_of(work, model_class):
    """The time of a part leaves out that of the parts that it calls."""
    spent, running = Counter(), ["reading, copying and guarding the model"]

    def timing(name, owner, method):
        original = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args, **kwargs):
            started = time.process_time()
            running.append(name)
            try:
                return original(*args, **kwargs)
            finally:
                taken = time.process_time() - started
                spent[running.pop()] += taken
                spent[running[-1]] -= taken

        return mock.patch.object(owner, method, timed)

    tracing = "tracing four blocks and the layers around them"
    with (
        timing(tracing, model_class, "forward"),
        timing(tracing, torch.autograd, "backward"),
        timing(tracing, Updater, "step"),
        timing("rehearsing the other blocks", Pattern, "rehearse"),
        timing("expanding the traces, and building the table", Shortening, "whole_trace"),
        timing("expanding the traces, and building the table", Sizing, "frame"),
        timing("replaying the allocator", Replays, "least_capacity"),
    ):
        whole = seconds(work, 1)
    spent[running[0]] += whole
    return {name: part / whole for name, part in spent.items()}


def searches():
    model = llama_3()
    for checkpointing in (False, True):
        for memory in ("140GiB", "640GiB"):
            options = {"input_size": TOKENS, "checkpointing": checkpointing}
            once, search = race(
                functools.partial(nbsize.frame, model, **options),
                functools.partial(nbsize.max_batch_size, model, memory=memory, **options),
                3,
            )
            print(f"max_batch_size in {memory}, {checkpointing=}: {search / once:.1f}x one frame")


def generation():
    size = functools.partial(nbsize.frame, llama_3(), input_size=TOKENS, mode="eval")
    few, many = race(lambda: size(generate=8), lambda: size(generate=30_000))
    print(f"generate: {few:.2f} s for 8 tokens, and {many:.2f} s for 30,000")


def own_steps():
    """On a tiny model all is overhead, which must not grow with what else the process holds."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    batch, labels = torch.rand(8, 64), torch.zeros(8, dtype=torch.long)

    def step(model, batch):
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    size = functools.partial(nbsize.frame, model, batch, mode="train")
    for objects in (0, 3_000_000):
        heap = [[] for _ in range(objects)]
        default, own = race(size, functools.partial(size, step=step), 10)
        print(
            f"step= on a tiny model, with {len(heap):,} more objects alive: {own:.3f} s, "
            f"{own / default:.1f}x the default step"
        )


def view_chains():
    for turns in (500, 1000, 1500, 6000):
        print(
            f"{turns} turns of x = x[1:]: {in_new_process(VIEW_CHAIN.replace('TURNS', str(turns)))}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-memtracker", action="store_true", help="it takes minutes")
    parser.add_argument("--deep-models", action="store_true", help="only that part")
    arguments = parser.parse_args()
    small = llama()
    nbsize.frame(small, input_size=(1, 8), device="cuda")
    torchinfo.summary(small, input_data=torch.zeros(1, 8, dtype=torch.long), verbose=0)
    deep_models()
    if arguments.deep_models:
        return
    against_peers(arguments.skip_memtracker)
    scaling()
    searches()
    generation()
    own_steps()
    view_chains()
    print(
        f"Llama-3.1-405B: {float(in_new_process(RESIDENT_GROWTH)) / 1e6:.0f} MB of resident growth"
    )
    print(f"import nbsize: {1000 * float(in_new_process(IMPORT_TIME)):.0f} ms beyond pandas")


if __name__ == "__main__":
    main()
