"""A run draws from streams of its own, and no other thread can tell."""

import random
import threading
from random import random as imported_random
from random import seed as imported_seed

import numpy as np
import torch
from torch import manual_seed, nn

import nbsize
from nbsize.guard.random_streams import own_random_streams
from tests.support import global_state


def draws():
    dropped = nn.functional.dropout(torch.ones(32))
    python = random.random(), imported_random(), random.gauss(0, 1)
    return *python, np.random.rand(), np.random.ranf(), torch.rand(2).tolist(), dropped.tolist()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def test_the_threads_streams_are_seeded_and_leave_the_global_ones_alone():
    seed_all(0)
    expected = draws()
    before = global_state()
    with own_random_streams():
        assert draws() == expected
        imported_seed(5)
        manual_seed(5)
        torch.default_generator.manual_seed(6)
        assert torch.initial_seed() == 6
    assert global_state() == before
    assert "default_generator" in vars(torch)


def test_another_thread_goes_on_with_the_global_streams():
    seed_all(7)
    expected = [draws(), draws()]
    seed_all(7)
    drawn = []
    with own_random_streams():
        seed_all(1)
        draws()
        thread = threading.Thread(target=lambda: drawn.append(draws()))
        thread.start()
        thread.join()
    assert [*drawn, draws()] == expected


def test_a_measured_model_that_reseeds_and_draws():
    class Noisy(nn.Linear):
        def forward(self, x):
            seed_all(3)
            draws()
            return nn.functional.dropout(super().forward(x))

    model, x = Noisy(4, 4), torch.rand(2, 4)
    before = global_state()
    nbsize.measure(model, x, mode="train")
    assert global_state() == before
