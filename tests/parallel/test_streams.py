"""Reserved memory when a job allocates on several CUDA streams, as FSDP does."""

import pytest
import torch
from torch import nn

import nbsize
from nbsize.hardware.allocator import CachingAllocator
from nbsize.hardware.allocator_settings import parse_settings
from nbsize.hardware.expandable import ExpandableAllocator

MIB = 2**20


@pytest.mark.parametrize("allocator", [CachingAllocator, ExpandableAllocator])
def test_a_stream_does_not_reuse_anothers_memory(allocator):
    requests = [("first", 40 * MIB), ("first", None), ("second", 40 * MIB)]
    settings = parse_settings("allocator", "")
    assert allocator(settings).replay(requests) == 40 * MIB
    assert allocator(settings).replay(requests, {"second": 1}) == 80 * MIB
    # It is given back when memory is short.
    assert allocator(settings, 50 * MIB).replay(requests, {"second": 1}) == 40 * MIB


def test_fsdp_gathers_on_a_stream_of_its_own():
    class Spreading(nn.Sequential):
        def forward(self, x):
            return super().forward(x).new_empty(16 * MIB)

    with torch.device("meta"):
        model = Spreading(*(nn.Sequential(nn.Linear(2048, 2048, bias=False)) for _ in range(2)))
    frame = nbsize.frame(model, input_size=(1, 2048), parallel="fsdp=2", mode="eval")
    # The default stream has a 20 MiB segment for two shards, one for cuBLAS, 2 MiB for small
    # tensors, a gathered weight of 16 MiB and the 64 MiB output. The other has two flat buffers.
    expected = 20 + 20 + 2 + 16 + 64 + 2 * 16
    assert frame.size_report.peak()["reserved_bytes"]["inference"] == expected * MIB
