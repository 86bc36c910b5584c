"""Python 3.14 stopped pickling itertools' iterators, so nbsize copies them in two ways."""

import itertools

import pytest
import torch
from torch import nn

import nbsize

ITERATORS = {
    "cycle": itertools.cycle,
    "chain": lambda batches: itertools.chain(batches[:2], batches[2:]),
    "repeat": lambda batches: itertools.repeat(batches[1]),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_a_step_takes_its_batches_from_a_copy(name):
    data = [torch.rand(1, 8), *(torch.rand(512, 8) for _ in range(9))]
    batches = ITERATORS[name](data)
    next(batches)
    frame = nbsize.frame(nn.Linear(8, 4), step=lambda model: model(next(batches)).sum())
    assert frame["output_shape"][0] == "(512, 4)"
    assert next(batches) is data[1]
