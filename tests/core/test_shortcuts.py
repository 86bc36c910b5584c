"""What makes a trace cheap must not change what it sees."""

import gc

import torch
from torch import nn

import nbsize
from nbsize.introspect.torch_internals import modules_in

MIB = 2**20


def test_modules_are_listed_in_torchs_order():
    shared = nn.Sequential(nn.ReLU(), nn.Linear(2, 2))
    model = nn.Sequential(nn.Sequential(nn.GELU(), shared), shared, shared[1])
    model.register_module("absent", None)
    assert modules_in(model) == list(model.modules())


class LeavesCycles(nn.Linear):
    def forward(self, x):
        for _ in range(10):
            cycle = [x.new_zeros(MIB)]
            cycle.append(cycle)
            del cycle
            # Enough new objects to set off the collector.
            objects = [[] for _ in range(2 * self.threshold)]
            del objects
        return super().forward(x)


def test_tensors_in_cycles_are_collected_during_a_step():
    """Each takes 4 MiB. A few may outlive a young collection, but not all ten."""
    model = LeavesCycles(2, 2)
    model.threshold = gc.get_threshold()[0]
    report = nbsize.frame(model, torch.rand(1, 2), mode="eval").size_report
    assert (report.fits(4 * MIB), report.fits(21 * MIB)) == (False, True)
