"""Lightning modules, against Lightning's own trainer."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import nbsize
from tests.own_loop.loops import WIDTH, batch, mlp, squares
from tests.plain_loop import loop_peak
from tests.slow_cases import quick_first
from tests.support import cell, notes_of, untouched

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")

LAYER = (WIDTH + 1) * WIDTH * 4


class SimCLR(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = mlp()

    def training_step(self, views, index):
        features = F.normalize(torch.cat([self.encoder(view) for view in views]))
        loss = F.cross_entropy(
            features @ features.T, torch.arange(len(features)).roll(len(views[0]))
        )
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler}}


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(), mlp(1)

    def training_step(self, pair):
        real, noise = pair
        losses = (
            lambda: self.critic(self.generator(noise)).mean(),
            lambda: squares(self.critic(real)) + squares(self.critic(self.generator(noise))),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [optim.Adam(part.parameters()) for part in (self.generator, self.critic)], []


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.example_input_array = torch.rand(4, WIDTH)

    def forward(self, x):
        return self.net(x)

    def training_step(self, pair, index):
        return {"loss": (self(pair[0]) - pair[1]).abs().mean()}

    def configure_optimizers(self):
        return optim.RMSprop(self.parameters())


def trainer(folder):
    return lightning.Trainer(
        accelerator="cpu", max_steps=6, barebones=True, default_root_dir=folder, max_epochs=1
    )


@quick_first(2, "cls", [SimCLR, Gan, Regressor])
def test_the_peak_is_that_of_a_real_fit(cls, tmp_path):
    module, pair = cls(), (batch(), batch())
    with untouched(module, pair):
        frame = nbsize.frame(module, pair)

    def prepare():
        module, batches = cls(), [(batch(), batch())] * 3
        return lambda: trainer(tmp_path).fit(module, torch.utils.data.DataLoader(batches, None))

    assert frame["train_peak_bytes"].sum() == pytest.approx(loop_peak(prepare, 1), rel=0.02)


def test_its_own_optimizer_unless_another_is_asked_for():
    own = nbsize.frame(SimCLR(), batch(), batch())
    assert (notes_of(own)["optimizer"], cell(own, "encoder.0", "optimizer_bytes")) == ("SGD", LAYER)
    assert notes_of(own)["reason_inference"] == "The module has no forward."
    other = nbsize.frame(SimCLR(), (batch(), batch()), optimizer="adam", accumulation_steps=2)
    assert cell(other, "encoder.0", "optimizer_bytes") == 2 * LAYER + 8
    with pytest.raises(ValueError, match=r"optimizer does not apply.*manually"):
        nbsize.frame(Gan(), (batch(), batch()), optimizer="adam")


def test_inference_takes_the_first_item_of_a_batch():
    frame = nbsize.frame(Regressor(), (batch(), batch()), batch_size=8)
    assert cell(frame, "net.0", "inference_bytes") == LAYER + 8 * WIDTH * 4


@pytest.mark.parametrize("mode", ["both", "train"])
def test_an_input_that_suits_only_forward(mode):
    frame = nbsize.frame(Regressor(), batch_size=64, mode=mode)
    assert "does not suit training_step" in notes_of(frame)["assumptions"]
    assert cell(frame, "net.1", "saved_bytes") == 64 * WIDTH * 4
    with pytest.warns(nbsize.AssumptionWarning, match="training_step"):
        nbsize.max_batch_size(Regressor(), memory="50MiB")


@pytest.mark.slow
def test_an_input_that_suits_neither():
    with pytest.raises(nbsize.TraceError, match=r"failed on float32 \(2, 3\)"):
        nbsize.frame(Regressor(), (torch.rand(2, 3), torch.rand(2, 3)))


def test_a_module_that_has_been_fitted_leaves_its_trainer_alone(tmp_path):
    module, fitter = SimCLR(), trainer(tmp_path)
    loader = torch.utils.data.DataLoader([(batch(), batch())], None)
    fitter.fit(module, loader)
    optimizers = list(fitter.optimizers)
    with untouched(module, optimizers):
        frame = nbsize.frame(module, loader)
    assert cell(frame, "encoder.0", "grad_bytes") == LAYER
    assert (fitter.optimizers, fitter.global_step, module.trainer) == (optimizers, 1, fitter)


def test_a_loss_of_the_users_means_forward():
    frame = nbsize.frame(Regressor(), batch(), loss=nn.MSELoss(), target=batch())
    assert notes_of(frame)["optimizer"] == "AdamW"
