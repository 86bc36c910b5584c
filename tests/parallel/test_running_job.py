"""Models that are wrapped already, and the job that a trace must leave alone."""

import gc
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

import nbsize
from tests.parallel import real_job
from tests.parallel.models import KINDS, ViT, images, slow
from tests.plain_loop import loop_peak
from tests.support import cell

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")

VIT = KINDS["vit"]


def peak_of(frame):
    return frame["train_peak_bytes"].sum(skipna=False)


def local_values(model):
    return [getattr(item, "_local_tensor", item).detach().clone() for item in model.parameters()]


@pytest.mark.parametrize("has_trained", [*slow(False), True])
@pytest.mark.parametrize("layout", ["ddp=4", "fsdp=3", "tp=2", *slow("zero1=4", "zero2=2,tp=2")])
def test_a_wrapped_model_is_sized_as_it_is(layout, has_trained):
    size = 4 if "," in layout else int(layout[-1])
    with real_job.fake_job(size, rank=size - 1):
        model, x = real_job.spread(ViT(), VIT, layout), images()["x"]
        optimizer = real_job.optimizer_for(model, layout)

        def train():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        if has_trained:
            train()
        before = local_values(model)
        first, second = (nbsize.frame(model, x, optimizer=optimizer) for _ in range(2))
        torch.testing.assert_close(local_values(model), before, equal_nan=True)
        assert all(item.grad is None for item in model.parameters())
        train()
        assert peak_of(first) == pytest.approx(real_job.train_peak(VIT, layout), rel=0.02)
    assert first.equals(second)
    assert first["params"].sum() == sum(item.numel() for item in ViT().parameters())
    assert any(f"spread over {size} ranks" in note for note in first.size_report.notes())


@pytest.mark.parametrize(
    "setting", ["gradient_as_bucket_view", *slow("find_unused_parameters", "static_graph")]
)
def test_the_settings_of_ddp_are_kept(setting):
    def prepare():
        model, x = real_job.ddp(ViT(), **{setting: True}), images()["x"]
        optimizer = torch.optim.AdamW(model.parameters())
        return lambda: (model(x).sum().backward(), optimizer.step(), optimizer.zero_grad())

    with real_job.fake_job(2):
        frame = nbsize.frame(real_job.ddp(ViT(), **{setting: True}), images()["x"])
        assert peak_of(frame) == pytest.approx(loop_peak(prepare), rel=0.02)


@pytest.mark.slow
def test_the_settings_of_fsdp_are_kept_and_outlive_their_job():
    with real_job.fake_job(2):
        model = real_job.spread(ViT(), VIT, "fsdp=2", mixed=True, checkpointed=True)
        real = real_job.train_peak(VIT, "fsdp=2", mixed=True, checkpointed=True)
        measured = nbsize.measure(model, images()["x"]).loc["train", "measured_bytes"]
    assert peak_of(nbsize.frame(model, images()["x"])) == pytest.approx(real, rel=0.02)
    assert measured == pytest.approx(real, rel=0.02)
    with pytest.raises(ValueError, match="spread over ranks already"):
        nbsize.frame(model, images()["x"], parallel="ddp=2")


class Gathering(nn.Module):
    """Its output's size depends on values that it gets from the other ranks."""

    def forward(self, x):
        count = torch.tensor(len(x))
        dist.all_reduce(count)
        counts = functional.all_gather_tensor(torch.tensor([len(x)]), 0, dist.group.WORLD)
        objects = [None] * dist.get_world_size()
        dist.all_gather_object(objects, 5)
        return x.new_zeros(int(count), int(counts.sum()), sum(objects))


def test_other_ranks_are_taken_to_hold_the_same_values():
    frame = nbsize.frame(Gathering(), torch.ones(3), parallel="ddp=4", mode="eval")
    assert cell(frame, "(model)", "output_shape") == "(12, 12, 20)"


def test_a_collective_on_a_group_that_no_copy_reaches():
    class Model(nn.Linear):
        group = None

        def forward(self, x):
            count = torch.tensor([3])
            dist.all_reduce(count, group=type(self).group)
            return super().forward(x).repeat(int(count), 1)

    with real_job.fake_job(4):
        Model.group = dist.new_group([0, 1])
        frame = nbsize.frame(Model(2, 2), torch.ones(1, 2))
    assert cell(frame, "(model)", "output_shape") == "(6, 2)"
    assert any("none was sent" in note for note in frame.size_report.notes())


def test_the_job_is_as_it_was_even_to_another_thread_meanwhile():
    seen = []

    class Asking(nn.Linear):
        def forward(self, x):
            other = threading.Thread(target=lambda: seen.append(dist.get_world_size()))
            other.start()
            other.join()
            return super().forward(x).repeat(dist.get_world_size(), seen[-1])

    with real_job.fake_job(3, rank=1):
        world, group, hook = dist.distributed_c10d._world, dist.group.WORLD, sys.excepthook
        groups, count = dict(world.pg_names), world.group_count
        frame = nbsize.frame(Asking(8, 8), torch.ones(1, 8), parallel="fsdp=8", mode="eval")
        assert (dist.distributed_c10d._world, dist.group.WORLD, sys.excepthook) == (
            world,
            group,
            hook,
        )
        assert (world.pg_names, world.group_count) == (groups, count)
    assert cell(frame, "(model)", "output_shape") == f"(8, {3 * 8})"


@pytest.mark.parametrize("failure", [*slow(None, KeyboardInterrupt), ZeroDivisionError])
@pytest.mark.slow
def test_no_group_is_left_behind(failure):
    names = []

    def plan(model, mesh):
        raise LookupError(mesh.get_group().group_name)

    def step(model, x):
        loss = model(x).sum()
        if failure:
            raise failure
        return loss

    with pytest.raises(ValueError, match="nbsize:") as caught:
        nbsize.frame(ViT(), parallel="tp=2", tp_plan=plan)
    names.append(str(caught.value).rpartition(" ")[2])
    world = dist.distributed_c10d._world
    try:
        nbsize.frame(ViT(), images()["x"], step=step, parallel="fsdp=2")
    except (nbsize.TraceError, KeyboardInterrupt):
        assert failure
    gc.collect()
    assert dist.distributed_c10d._world is world
    assert world.pg_map == {}
    with pytest.raises(RuntimeError, match="resolve"):
        dist.distributed_c10d._resolve_process_group(names[0])
