"""After any call, interrupted or not, the user's program goes on as if there had been none."""

import collections
import functools
import gc
import io
import itertools
import queue
import random
import signal
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nbsize
from nbsize.tracer.phantom import Phantom
from tests.awkward_models import Net
from tests.own_loop.loops import LOOPS
from tests.support import untouched

TABLES = {}
CALLS = 0
SETTINGS = types.SimpleNamespace(scale=None)
NOISE = np.random.default_rng(0)


def rotary(frequencies, length):
    if length not in TABLES:
        TABLES[length] = torch.outer(torch.arange(float(length)), frequencies).cos()
    return TABLES[length]


@functools.lru_cache
def projection(seed=42):
    return torch.randn(8, generator=torch.Generator().manual_seed(seed))


@functools.cache
def from_numpy():
    return torch.from_numpy(np.sin(np.arange(8))).float()


def warm_up():
    global CALLS
    CALLS += 1
    return CALLS


def calibrated(x):
    SETTINGS.scale = SETTINGS.scale or torch.randn(9).std().item()
    return SETTINGS.scale


def in_a_default(x, memo={}):  # noqa: B006
    return memo.setdefault("noise", torch.randn(8))


class Scaled(nn.Linear):
    """Its factors are reached through the class, which a twin shares."""

    FACTORS = (
        lambda m, x: rotary(m.frequencies, len(x)),
        lambda m, x: projection(),
        lambda m, x: from_numpy(),
        lambda m, x: warm_up(),
        lambda m, x: calibrated(x),
        lambda m, x: in_a_default(x),
        lambda m, x: NOISE.random(),
    )

    def __init__(self, kind):
        super().__init__(8, 8)
        self.kind = kind
        self.register_buffer("frequencies", torch.linspace(0, 1, 8))

    def forward(self, x):
        return super().forward(x) * self.FACTORS[self.kind](self, x)


def start_afresh():
    global CALLS
    CALLS, SETTINGS.scale = 0, None
    for forget in (TABLES.clear, projection.cache_clear, from_numpy.cache_clear):
        forget()
    in_a_default.__defaults__[0].clear()
    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
    torch.manual_seed(0)


@pytest.mark.parametrize("call", [nbsize.frame, nbsize.measure])
@pytest.mark.parametrize("kind", range(len(Scaled.FACTORS)))
def test_what_a_forward_caches_or_counts(kind, call):
    model, x = Scaled(kind), torch.ones(4, 8)
    start_afresh()
    wanted = model(x)
    start_afresh()
    call(model, x)
    assert torch.equal(model(x), wanted)


def test_what_was_cached_before_stays():
    start_afresh()
    earlier = projection(7)
    nbsize.frame(Scaled(1), torch.ones(4, 8))
    assert projection.cache_info().currsize == 1
    assert projection(7) is earlier
    assert [type(projection(seed)) for seed in range(300)] == [torch.Tensor] * 300


LIBRARY = """
import functools, torch
CONSTANT = torch.ones(8)
PAIRS = {}

@functools.lru_cache(maxsize=4)
def table():
    return torch.rand(8, generator=torch.Generator().manual_seed(1))

def scale(x):
    return x * table() * PAIRS.setdefault("key", (torch.randn(8), 1))[0] * CONSTANT
"""


def test_a_library_that_is_imported_and_fills_its_caches_during_a_trace(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "a_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def run(m, x):
        import a_library

        return a_library.scale(m.fc(x))

    nbsize.frame(Net(run, fc=nn.Linear(8, 8)))
    library = sys.modules.pop("a_library")
    assert (library.PAIRS, library.table.cache_info().currsize) == ({}, 0)
    assert type(library.CONSTANT) is torch.Tensor


def test_a_hook_whose_owner_has_a_finaliser():
    class Watcher:
        def __init__(self, layer):
            self.mean, self.handle = 0, layer.register_forward_hook(self.see)

        def see(self, layer, inputs, output):
            self.mean = 0.9 * self.mean + 0.1 * output.detach().mean()

        def __del__(self):
            self.handle.remove()

    model = nn.Linear(8, 8)
    watcher = Watcher(model)
    nbsize.frame(model)
    gc.collect()
    assert (type(watcher.mean), len(model._forward_hooks)) == (int, 1)


def test_containers_of_other_libraries():
    def run(m, batch):
        batch["hidden"] = m.fc(batch["x"])
        m.log.loc[len(m.log)] = 1
        return batch["hidden"]

    model, batch = Net(run, fc=nn.Linear(8, 8)), collections.UserDict(x=torch.rand(2, 8))
    model.log = pd.DataFrame({"loss": [0]})
    nbsize.frame(model, batch)
    assert (list(batch), len(model.log)) == (["x"], 1)


def test_a_plain_iterator_and_a_log_file_are_spared():
    numbers, log = iter([1.0] * 9), io.StringIO()

    def step(model, x):
        print("step", file=log)
        return model(x).sum() * next(numbers)

    nbsize.frame(nn.Linear(2, 2), step=step)
    assert (len(list(numbers)), log.getvalue()) == (9, "")


RESULTS = queue.Queue()


class Reports(nn.Linear):
    def forward(self, x):
        RESULTS.put(1)
        return super().forward(x)


def test_a_global_queue_gets_nothing():
    nbsize.frame(Reports(2, 2))
    assert RESULTS.empty()


def trained(name, disturb):
    torch.manual_seed(0)
    model, inputs, step = LOOPS[name]()
    inputs = [item[:8] for item in inputs]
    for _ in range(3):
        disturb(model, inputs, step)
        step(model, *inputs)
    parts = model.values() if isinstance(model, dict) else [model]
    return torch.cat([item.detach().flatten() for part in parts for item in part.parameters()])


def process_state():
    return (
        torch.autocast.__init__,
        torch.clear_autocast_cache,
        threading.Thread.start,
        io.open,
        vars(Coach)["update"],
        gc.get_threshold(),
        len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_training_goes_on_to_the_same_numbers(name):
    def size(model, inputs, step):
        nbsize.frame(model, *inputs, step=step)

    assert torch.equal(trained(name, size), trained(name, lambda *_: None))


def interrupt_at(call_number):
    """Sends a real SIGINT from whichever thread makes that many calls of Python functions."""
    calls = iter(range(call_number, -1, -1))

    def count(frame, event, arg):
        if event != "call":
            return
        left = next(calls, None)
        if left == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        elif left is None:
            # The signal has been sent, and cleaning up is many times slower under a profiler.
            sys.setprofile(None)

    return count


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gan_with_a_gradient_penalty", "accumulation_with_a_scaler", "a_trainer_object"]
)
def test_interrupts_at_random_points(name):
    points, interrupted = random.Random(0), []

    def size(model, inputs, step):
        for device in ("cpu", "cuda") * 3:
            before = process_state()
            with untouched(model, inputs):
                try:
                    threading.setprofile(interrupt_at(points.randrange(20_000)))
                    nbsize.frame(model, *inputs, step=step, device=device)
                except KeyboardInterrupt:
                    interrupted.append(device)
                finally:
                    threading.setprofile(None)
            assert process_state() == before

    assert torch.equal(trained(name, size), trained(name, lambda *_: None))
    assert len(interrupted) >= 6


@pytest.mark.slow
def test_an_interrupt_at_every_line_of_the_calling_thread():
    model, x, before = (
        nn.Sequential(nn.Linear(2, 2), nn.Dropout()),
        torch.rand(3, 2),
        process_state(),
    )
    nbsize.frame(model, x)

    def tracer(line):
        lines = iter(range(line, -1, -1))

        def trace(frame, event, arg):
            is_ours = frame.f_code.co_filename.endswith(("apart.py", "session.py"))
            if event == "line" and next(lines, None) == 0:
                raise KeyboardInterrupt
            return trace if is_ours else None

        return trace

    interrupts = 0
    for line in range(60):
        with untouched(model, x):
            try:
                sys.settrace(tracer(line))
                nbsize.frame(model, x, device="cuda", precision="bf16-mixed")
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
        assert process_state() == before
    assert 20 < interrupts < 60


def test_a_loop_without_ops_can_be_interrupted():
    def run(m, x):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            pass

    before = process_state()
    with untouched(), pytest.raises(KeyboardInterrupt):
        nbsize.frame(Net(run), torch.ones(1))
    assert process_state() == before


def test_a_progress_bar_does_not_stop_writes_from_being_undone(monkeypatch):
    monkeypatch.setattr("nbsize.output.progress._PATIENCE_SECONDS", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    start_afresh()
    nbsize.frame(nn.Sequential(*(Scaled(3) for _ in range(100))), mode="eval")
    assert CALLS == 0


STUDENT, TEACHER = nn.Linear(8, 4, bias=False), nn.Linear(8, 4, bias=False)
OPTIMIZER = torch.optim.Adam(STUDENT.parameters())


class Coach:
    def __call__(self, model, x):
        self.update((model(x) - TEACHER(x).detach()).sum())

    def update(self, loss):
        OPTIMIZER.zero_grad()
        loss.backward()
        OPTIMIZER.step()

    @staticmethod
    def update_statically(loss):
        OPTIMIZER.zero_grad()
        loss.backward()
        OPTIMIZER.step()


def test_methods_that_name_a_global_optimizer_and_teacher():
    STUDENT(torch.ones(8)).sum().backward()
    with untouched(STUDENT, OPTIMIZER):
        frame = nbsize.frame(STUDENT, torch.ones(2, 8), step=Coach())
    assert frame["optimizer_bytes"].sum() == 2 * 32 * 4 + 4
    assert "TEACHER" in set(frame["layer"])


def test_an_optimizer_that_is_reached_through_a_class():
    STUDENT(torch.ones(8)).sum().backward()
    with untouched(STUDENT, OPTIMIZER):
        frame = nbsize.frame(STUDENT, step=lambda model, x: Coach.update_statically(model(x).sum()))
    assert frame["optimizer_bytes"].sum() == 2 * 32 * 4 + 4


def test_batches_from_an_iterator_are_no_leak_and_a_counter_is_copied():
    batches, steps = (torch.rand(512, 8) for _ in range(9)), itertools.count()

    def step(model):
        return model(next(batches)).sum() * next(steps)

    frame = nbsize.frame(nn.Linear(8, 4), step=step)
    assert (frame["growth_bytes"].sum(), next(steps), len(list(batches))) == (0, 0, 9)


@pytest.mark.slow
def test_nothing_of_a_steps_twin_is_left():
    def phantoms():
        gc.collect()
        return sum(issubclass(type(item), Phantom) for item in gc.get_objects())

    before = phantoms()
    for name in ("optimizers_in_gradient_hooks", "a_trainer_object", "dpo"):
        model, inputs, step = LOOPS[name]()
        nbsize.frame(model, *inputs, step=step)
    assert phantoms() <= before
