"""Tracing another rank than the default one, against hand arithmetic and torch's own split."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from nbsize.options.declared import parse_options
from nbsize.run.session import Session
from tests.parallel import real_job
from tests.support import cell

X = torch.ones(2, 100)


def as_rank(rank, model, **options):
    return Session(model, (X,)).size(parse_options(options), rank).frame()


def layers(*widths):
    sizes = zip((100, *widths), widths, strict=False)
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes))


#: Ten rows over three ranks are cut as 4, 4 and 2.
@pytest.mark.parametrize(("rank", "rows"), [(None, 4), (1, 4), (2, 2)])
def test_the_last_rank_of_an_uneven_split_has_fewer_rows(rank, rows):
    plan = {"0": ColwiseParallel()}
    frame = as_rank(rank, layers(10), parallel="tp=3", tp_plan=plan, mode="train", loss="sum")
    assert cell(frame, "0", "grad_bytes") == rows * 100 * 4
    assert cell(frame, "0", "output_shape") == f"(2, {rows})"
    assert cell(frame, "0", "params") == 10 * 100
    with real_job.fake_job(3, rank or 0):
        real = parallelize_module(layers(10), init_device_mesh("cpu", (3,)), plan)
        part = real[0].weight.to_local()
    assert part.shape == (rows, 100)
    # torch sends every rank four rows, so the last one's part can be a view of more memory.
    assert cell(frame, "0", "weight_bytes") == part.untyped_storage().nbytes()


def test_fsdp_pads_the_last_ranks_shard():
    frame = as_rank(2, layers(10), parallel="fsdp=3", mode="weights")
    with real_job.fake_job(3, 2):
        real = real_job.fully_shard(layers(10), mesh=init_device_mesh("cpu", (3,)))
        shard = real[0].weight.to_local()
    assert shard.shape == (2, 100)
    assert frame["weight_bytes"].sum() == shard.untyped_storage().nbytes() == 4 * 100 * 4
    assert any("of fsdp=3: rank 2." in note for note in frame.size_report.notes())


#: The weights have 1,000 and 300 values, and the third rank gets neither.
@pytest.mark.parametrize(("rank", "values"), [(None, 1000), (1, 300), (2, 0)])
def test_zero_gives_each_rank_its_own_parameters(rank, values):
    with_momentum = functools.partial(torch.optim.SGD, momentum=0.9)
    frame = as_rank(rank, layers(10, 30), parallel="zero1=3", optimizer=with_momentum, mode="train")
    assert frame["optimizer_bytes"].sum() == values * 4
    with real_job.fake_job(3, rank or 0):
        real = ZeroRedundancyOptimizer(layers(10, 30).parameters(), torch.optim.SGD)
    assert sum(item.numel() for item in real.optim.param_groups[0]["params"]) == values


def test_a_rank_that_cannot_be_traced():
    with pytest.raises(ValueError, match="no rank 3 in a job of 3"):
        as_rank(3, layers(10), parallel="ddp=3")
    with real_job.fake_job(2), pytest.raises(ValueError, match="spread already"):
        as_rank(1, real_job.ddp(layers(10)))
