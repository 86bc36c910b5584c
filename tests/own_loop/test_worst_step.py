"""A job is sized in its worst step. The real peaks are those of long runs or the worst draws."""

import math
import random
import weakref
from collections import OrderedDict, deque
from random import random as imported_random

import numpy as np
import pytest
import torch
from torch import nn, optim

import nbsize
from tests.plain_loop import loop_peak
from tests.slow_cases import quick_first

WIDTH, BATCH = 32, 256
ACTIVATION = WIDTH * BATCH * 4


class Net(nn.Module):
    def __init__(self, run, **members):
        super().__init__()
        self.run, self.steps = run, 0
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4)
        )
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.run(self, x)


def sized(model, **options):
    options = {"loss": "sum", "mode": "train", "optimizer": optim.SGD} | options
    return nbsize.frame(model, torch.rand(BATCH, WIDTH), **options)


def peak_of(frame):
    return frame.size_report.peak()["peak_bytes"]["train"]


def real_peak(build, steps=2, optimizer=optim.SGD, batch=BATCH):
    def prepare():
        model, x = build(), torch.rand(batch, WIDTH)
        stepper = optimizer(model.parameters())

        def step():
            output = model(x)
            output.sum().backward()
            stepper.step()
            stepper.zero_grad()

        return step

    return loop_peak(prepare, steps)


# Random branches


def dropping(is_dropped, **members):
    def run(model, x):
        for block in model.blocks:
            x = x if is_dropped(model) else x + block(x)
        return x

    return Net(run, **members)


DROPS = {
    "below": lambda model: random.random() < 0.95,
    "above": lambda model: random.random() > 0.3,
    "imported": lambda model: imported_random() < 0.7,
    "numpy": lambda model: np.random.uniform(0, 10) > 2,
    "coin": lambda model: np.random.binomial(1, 0.8),
    "new generator": lambda model: np.random.default_rng().random() < 0.8,
    "new Random": lambda model: random.Random(1).random() < 0.8,
    "new RandomState": lambda model: np.random.RandomState(1).rand() < 0.8,
    "held by the model": lambda model: model.python.random() < 0.8,
    "numpy's, held": lambda model: model.numpy.integers(5) != 3,
    "bound method": lambda model: model.draw() < 0.8,
    "middle": lambda model: not 0.4 < random.random() < 0.45,
    "two draws": lambda model: random.random() < 0.8 or np.random.rand() > 0.2,
    "torch": lambda model: torch.rand(()) < 0.8,
}


@pytest.fixture(scope="module")
def with_every_block():
    return real_peak(lambda: dropping(lambda model: False))


@quick_first(4, "case", DROPS)
def test_layer_drop_keeps_every_layer(case, with_every_block):
    members = {"python": random.Random(1), "numpy": np.random.default_rng(1)}
    model = dropping(DROPS[case], draw=random.Random(2).random, **members)
    assert peak_of(sized(model)) == pytest.approx(with_every_block, rel=0.02)


def test_a_rate_of_one_drops_every_layer():
    frame = sized(dropping(lambda model: random.random() < 1.0), mode="eval")
    assert frame.set_index("layer")["calls"]["blocks.0"] == 0


def first_of_shuffled(shuffle):
    scales = [2, 1, 9, *[1] * 9]
    shuffle(scales)
    return scales[0]


SCALES = {
    "shuffle": lambda: first_of_shuffled(random.shuffle),
    "numpy's shuffle": lambda: first_of_shuffled(np.random.shuffle),
    "permutation": lambda: int(np.random.permutation(9)[0]) + 1,
    "choice": lambda: random.choice([2, 9, 4, 1]),
    "randint": lambda: random.randint(10, 90) // 10,
    "randrange": lambda: random.randrange(1, 11, 2),
    "index": lambda: (2, 9, 4, 1)[np.random.randint(4)],
    "weighted": lambda: int(np.random.choice([1, 9, 20], p=[0.99, 0.01, 0])),
    "sample": lambda: random.sample([2, 9, 4, 1], 2)[0],
    "torch": lambda: int(torch.randint(1, 10, ())),
}


@quick_first(4, "case", SCALES)
def test_multi_scale_training_takes_the_largest_scale(case):
    def build(scale):
        return Net(lambda model, x: model.blocks[0](x.repeat(scale(), 1)))

    real = real_peak(lambda: build(lambda: 9))
    assert peak_of(sized(build(SCALES[case]))) == pytest.approx(real, rel=0.02)


def test_every_branch_has_its_optimizer_state():
    frame = sized(Net(lambda model, x: random.choice(model.blocks)(x)), optimizer="adamw")
    # Two moments for each parameter, and a count for each of the eight tensors.
    assert frame["optimizer_bytes"].sum() == 2 * 4 * (WIDTH + 1) * WIDTH * 4 + 8 * 4


def test_a_loop_that_draws_until_two_differ_ends():
    def run(model, x):
        first = second = 0
        while first == second:
            first, second = (random.randrange(2) for _ in range(2))
        return model.blocks[first](x)

    assert peak_of(sized(Net(run))) > 2 * ACTIVATION


def test_measure_takes_the_same_draws(with_every_block):
    model = dropping(DROPS["below"])
    options = {"loss": "sum", "mode": "train", "optimizer": optim.SGD}
    measured = nbsize.measure(model, torch.rand(BATCH, WIDTH), **options)
    assert measured["measured_bytes"].iloc[0] == pytest.approx(with_every_block, rel=0.02)


# Later steps


class Preconditioned(optim.Optimizer):
    """Like Shampoo, it makes a large preconditioner anew now and then."""

    def __init__(self, parameters, is_due, start=lambda: 0):
        super().__init__(parameters, {"frequency": 13})
        self.is_due, self.start = is_due, start

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for parameter in group["params"][:2]:
            state = self.state[parameter]
            state["step"] = state.get("step", self.start()) + 1
            if self.is_due(state, group["frequency"]):
                state["root"] = torch.ones(300, 300).sqrt()


def counts_to(state, period):
    if is_due := state["step"] == period:
        state["step"] = 0
    return is_due


SCHEDULES = {
    "every nth": (lambda state, n: state["step"] % n == 0,),
    "offset": (lambda state, n: (state["step"] + 2) % 11 == 7,),
    "not": (lambda state, n: not state["step"] % n,),
    "first": (lambda state, n: state["step"] == 1,),
    "reset": (counts_to,),
    "rectified": (lambda state, n: math.pow(0.9, state["step"]) < 0.5,),
    "after a warm-up": (lambda state, n: state["step"] % 10 == 0 and state["step"] > 15,),
    "tensor": (lambda state, n: int(state["step"]) % n == 0, lambda: torch.zeros(())),
}


@pytest.mark.parametrize("case", SCHEDULES)
def test_an_optimizers_occasional_work_counts(case):
    def build():
        return Net(lambda model, x: model.blocks[0](x))

    def optimizer(parameters):
        return Preconditioned(parameters, *SCHEDULES[case])

    frame = sized(build(), optimizer=optimizer)
    real = real_peak(build, steps=31, optimizer=optimizer)
    # An optimizer's state is taken to be there before the first step has made it.
    assert real * 0.98 <= peak_of(frame) <= real * (1.02 if case != "first" else 1.4)
    assert frame["growth_bytes"].sum() == 0


def test_radam_is_sized_past_its_fifth_step():
    def build():
        return nn.Linear(WIDTH, 4096)

    frame = nbsize.frame(build(), torch.rand(1, WIDTH), loss="sum", optimizer="radam")
    real = real_peak(build, steps=8, optimizer=optim.RAdam, batch=1)
    assert peak_of(frame) == pytest.approx(real, rel=0.02)


def test_a_steps_lazy_regularizer_counts_but_not_in_the_flops():
    def job():
        model = nn.Linear(WIDTH, WIDTH)
        optimizer, calls = optim.SGD(model.parameters()), 0

        def step(model, x):
            nonlocal calls
            calls += 1
            model(x.repeat(8, 1) if calls % 16 == 0 else x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if calls >= 5000:
                raise SystemExit

        return model, torch.rand(BATCH, WIDTH), step

    def prepare():
        model, x, step = job()
        return lambda: step(model, x)

    model, x, step = job()
    frame = nbsize.frame(model, x, step=step)
    assert peak_of(frame) == pytest.approx(loop_peak(prepare, steps=17), rel=0.02)
    assert frame["flops"].sum() == 2 * BATCH * WIDTH * WIDTH


def test_a_later_step_that_cannot_be_sized_is_no_yes():
    def run(model, x):
        model.steps += 1
        return model.blocks[0](x if model.steps % 50 else x[:, 1:])

    frame = sized(Net(run))
    assert "A later step failed" in frame.attrs["nbsize"]["assumptions"]
    assert frame.size_report.verdict("1GiB")["outcome"]["train"] == "may fit"


def test_a_step_that_insists_on_a_plain_int_is_still_sized():
    def run(model, x):
        model.steps += 1
        return model.blocks[{int: 0}[type(model.steps)]](x)

    assert peak_of(sized(Net(run))) > 2 * ACTIVATION


def test_a_step_with_no_optimizer_has_room_for_adamw_in_its_margin():
    def step(model, x):
        model(x).sum().backward()

    frame = nbsize.frame(nn.Linear(512, 512, bias=False), torch.rand(1, 512), step=step)
    assert frame.size_report.verdict("1GiB")["margin_bytes"]["train"] == 3 * 2**20


def test_a_model_in_eval_mode_has_room_for_train_mode_in_its_margin():
    model = Net(lambda model, x: model.blocks[0](x.repeat(4, 1) if model.training else x))
    frame = sized(model.eval(), loss=None, step=lambda model, x: model(x).sum())
    margin = frame.size_report.verdict("1GiB")["margin_bytes"]["train"]
    trained = sized(model.train(), loss=None, step=lambda model, x: model(x).sum())
    assert margin >= peak_of(trained) - peak_of(frame) > 4 * ACTIVATION


def test_a_tensor_that_the_step_holds_counts_unread():
    model, held = nn.Linear(WIDTH, WIDTH), {"spare": torch.zeros(2**18)}

    def step(model, x):
        return model(x).sum() * len(held)

    def without(model, x):
        return model(x).sum() * 1

    peaks = [peak_of(sized(model, loss=None, step=item)) for item in (step, without)]
    assert peaks[0] - peaks[1] == 2**20


def test_reading_a_data_sets_next_sample_is_no_leak():
    class Samples(torch.utils.data.Dataset):
        def __init__(self):
            self.samples, self.position = [torch.rand(4, WIDTH) for _ in range(20)], 0

    data = Samples()

    def step(model, x):
        data.position += 1
        return model(data.samples[data.position]).sum()

    assert sized(nn.Linear(WIDTH, WIDTH), loss=None, step=step)["growth_bytes"].sum() == 0


def test_proxies_among_the_variables_are_not_looked_into():
    class Lazy:
        @property
        def __class__(self):
            raise ImportError

    def run(model, x):
        vars(model).update(gone=weakref.proxy(nn.Identity()), lazy=Lazy())
        return model.blocks[0](x)

    assert peak_of(sized(Net(run))) > 2 * ACTIVATION


# Queues

LENGTH = 21


def pop_when_over(model, y):
    model.bank.append(y)
    if len(model.bank) > LENGTH:
        model.bank.pop(0)


def pop_when_equal(model, y):
    if len(model.bank) == model.capacity:
        del model.bank[0]
    model.bank.append({"key": y[:1]})


def slice_anew(model, y):
    model.bank = [*model.bank, (y, y.sum())][-LENGTH:]


def overwrite(model, y):
    model.bank[model.steps] = y
    model.steps = (model.steps + 1) % LENGTH


def evict(model, y):
    model.steps += 1
    model.bank[model.steps] = y
    while len(model.bank) > LENGTH:
        model.bank.popitem(last=False)


def concatenate(model, y):
    model.bank = torch.cat([model.bank, y])[-LENGTH * BATCH :]


def flush(model, y):
    model.bank.append(y)
    model.steps += 1
    if model.steps % LENGTH == 0:
        model.bank.clear()


def append(model, y):
    model.bank.append(y)


QUEUES = {
    "deque": (append, lambda: deque(maxlen=LENGTH)),
    "pop when over": (pop_when_over, list),
    "pop when equal": (pop_when_equal, list),
    "slice": (slice_anew, list),
    "ring": (overwrite, lambda: [None] * LENGTH),
    "ring in a dict": (overwrite, dict),
    "least recently used": (evict, OrderedDict),
    "tensor": (concatenate, lambda: torch.zeros(0, WIDTH)),
    "flushed": (flush, list),
}


def remembering(keep, bank):
    def run(model, x):
        y = model.blocks[0](x)
        keep(model, y.detach())
        return y

    return Net(run, bank=bank(), capacity=LENGTH)


@quick_first(2, "case", QUEUES)
def test_a_bounded_queue_is_sized_full(case):
    frame = sized(remembering(*QUEUES[case]))
    assert frame["growth_bytes"].sum() == 0
    real = real_peak(lambda: remembering(*QUEUES[case]), steps=2 * LENGTH + 2)
    # A list that is flushed is taken to be full all through a step, though it is so only in part.
    extra = ACTIVATION if case == "flushed" else 0
    assert peak_of(frame) == pytest.approx(real + extra, rel=0.02)


def test_a_very_long_queue():
    frame = sized(remembering(append, lambda: deque(maxlen=100_000)))
    assert frame["growth_bytes"].sum() == 0
    assert peak_of(frame) == pytest.approx(100_000 * ACTIVATION, rel=0.001)


def by_step(model, y):
    model.steps += 1
    model.bank[model.steps] = y


def beside_a_queue(model, y):
    model.bank[0].append(y)
    model.bank[1].append(y.clone())


@pytest.mark.parametrize(
    "leak",
    [
        (append, list),
        (append, deque),
        (by_step, dict),
        (
            lambda model, y: setattr(model, "bank", torch.cat([model.bank, y])),
            lambda: torch.zeros(0, WIDTH),
        ),
        (beside_a_queue, lambda: (deque(maxlen=LENGTH), [])),
    ],
    ids=["list", "deque", "dict", "tensor", "beside a queue"],
)
def test_a_leak_is_still_a_leak(leak):
    assert sized(remembering(*leak))["growth_bytes"].sum() == ACTIVATION
