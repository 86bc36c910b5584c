"""Work that a step does only later counts, however the step keeps count."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import nbsize

MIB = 2**20


def sized(is_due, **state):
    """The step takes 4 MiB for a moment whenever `is_due(state)`, and next to nothing else."""
    model, state = nn.Linear(2, 2), SimpleNamespace(**{"step": 0, "epoch": 0} | state)
    optimizer = torch.optim.SGD(model.parameters())
    state.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)

    def step(model, x):
        state.loss = model(x).sum()
        state.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state.scheduler.step()
        state.step += 1
        if is_due(state):
            x.new_zeros(MIB)

    return nbsize.frame(model, torch.rand(1, 2), step=step).size_report


def every_fortieth_epoch(state):
    if state.step % 50:
        return False
    state.epoch += 1
    return state.epoch % 40 == 0


def looks_back(state):
    state.losses.append(state.loss.item())
    return state.step % 100 == 0 and state.losses[-100] is not None


CASES = {
    "count": (lambda state: next(state.steps) % 20 == 0, {"steps": itertools.count(1)}),
    "enumerate": (lambda state: next(state.steps)[0] % 20 == 0, {"steps": enumerate([0] * 99, 1)}),
    "numpy": (lambda state: state.step % 20 == 0, {"step": np.int64(0)}),
    "scheduler": (lambda state: state.scheduler.last_epoch % 20 == 0, {}),
    "milestones": (lambda state: state.step in {20, 30}, {}),
    "stages": (lambda state: min(state.step // 10, 2) == 2, {}),
    "curriculum": (lambda state: min(200, state.step * 10) == 200, {}),
    "epochs": (every_fortieth_epoch, {}),
    "history": (looks_back, {"losses": []}),
    "length": (
        lambda state: state.losses.append(1.0) or len(state.losses) % 20 == 0,
        {"losses": []},
    ),
    "multinomial": (lambda state: torch.multinomial(torch.tensor([99.0, 1]), 1).item(), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_later_work_is_in_the_peak(case):
    is_due, state = CASES[case]
    report = sized(is_due, **state)
    assert (report.fits(4 * MIB), report.fits(5 * MIB)) == (False, True)


class CountsOnItsLayer(nn.Sequential):
    def forward(self, x):
        self[0].calls += 1
        if self[0].calls % 20 == 0:
            x.new_zeros(MIB)
        return self[0](x)


def test_a_counter_on_a_layer_that_holds_only_numbers_is_found():
    model = CountsOnItsLayer(nn.Linear(2, 2))
    model[0].calls = 0
    report = nbsize.frame(model, torch.rand(1, 2), mode="train").size_report
    assert (report.fits(4 * MIB), report.fits(5 * MIB)) == (False, True)


def test_a_step_that_slices_its_data_by_a_counter_is_described_with_a_whole_batch():
    data, state = torch.rand(640, 8), SimpleNamespace(step=0)

    def step(model):
        state.step += 1
        return model(data[state.step * 32 : (state.step + 1) * 32]).sum()

    frame = nbsize.frame(nn.Linear(8, 4, bias=False), step=step)
    assert frame["flops"].sum() == 2 * 32 * 8 * 4
    assert frame["train_flops"].sum() == 2 * 2 * 32 * 8 * 4
    assert frame.size_report.fits("1MiB")


def test_periodic_work_that_keeps_more_each_time_is_no_yes():
    def keep(state):
        if state.step % 50 == 0:
            state.snapshots.append(torch.zeros(99))

    assert sized(keep, snapshots=[]).verdict("1GiB")["outcome"]["train"] == "may fit"


def test_a_lightning_module_that_logs_saves_and_waits_for_an_epoch():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            self.logger.experiment.add_scalar("index", index)
            if self.global_step % 100 == 99:
                self.trainer.save_checkpoint("last.ckpt")
            if self.current_epoch >= 30:
                batch.new_zeros(MIB)
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    module.net = nn.Linear(2, 2)
    report = nbsize.frame(module, torch.rand(1, 2), mode="train").size_report
    assert (report.fits(4 * MIB), report.fits(5 * MIB)) == (False, True)
