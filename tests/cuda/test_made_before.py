"""Autocast objects and scalers that were made before the call, which torch has disabled."""

import functools
import warnings

import pytest
import torch
from torch import nn

import nbsize
from nbsize.options.declared import parse_options
from nbsize.run.session import Session
from nbsize.tracer.cuda.mixed_precision import MAY_BE_ON
from tests.awkward_models import Net
from tests.support import cell, notes_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA|cuda.amp)")

USES_AMP = True
OUTPUTS = 256 * 512

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    AMP = torch.autocast(device_type="cuda", dtype=torch.bfloat16)
    FULL = torch.autocast("cuda", torch.bfloat16, False)

    class Ways(nn.Module):
        def __init__(self, way, given=None):
            super().__init__()
            self.way, self.fc, self.handed = way, nn.Linear(64, 512), given
            self.mixed, self.exact = torch.autocast("cuda"), torch.autocast("cuda", enabled=False)

        def forward(self, x):
            return getattr(self, self.way)(x)

        @torch.autocast("cuda", dtype=torch.bfloat16)
        def decorated(self, x):
            return self.fc(x)

        @torch.cuda.amp.autocast()
        @torch.no_grad()
        def old_spelling(self, x):
            return self.fc(x)

        @torch.autocast("cuda", enabled=USES_AMP)
        def by_a_setting(self, x):
            return self.fc(x)

        @torch.autocast("cuda", enabled=torch.cuda.is_available())
        def where_there_is_a_gpu(self, x):
            return self.fc(x)

        @AMP
        def decorated_by_name(self, x):
            return self.fc(x)

        def attribute(self, x):
            with self.mixed:
                return self.fc(x)

        def global_variable(self, x):
            with AMP:
                return self.fc(x)

        @torch.cuda.amp.autocast(False)
        def decorated_off(self, x):
            return self.fc(x)

        def off_inside_on(self, x):
            with AMP:
                return self.decorated_off(x)

        def attribute_off(self, x):
            with self.mixed, self.exact:
                return self.fc(x)

        def global_off(self, x):
            with FULL:
                return self.fc(x)

        def untraceable(self, x):
            with self.handed:
                return self.fc(x)


def sized(model, **options):
    return nbsize.frame(model, torch.rand(256, 64), **{"mode": "eval", "device": "A10"} | options)


@pytest.mark.parametrize(
    ("way", "itemsize"),
    [
        *((way, 2) for way in ("decorated", "old_spelling", "by_a_setting", "decorated_by_name")),
        *((way, 2) for way in ("where_there_is_a_gpu", "attribute", "global_variable")),
        *((way, 4) for way in ("decorated_off", "off_inside_on", "attribute_off", "global_off")),
    ],
)
def test_autocast_acts_as_on_a_gpu(way, itemsize):
    model = Ways(way)
    contexts = (AMP, FULL, model.mixed, model.exact)
    before = [dict(vars(context)) for context in contexts]
    frame = sized(model)
    assert cell(frame, "fc", "output_bytes") == OUTPUTS * itemsize
    assert MAY_BE_ON not in notes_of(frame)["assumptions"]
    assert [vars(context) for context in contexts] == before


def test_a_variable_of_the_function_around_the_forward():
    context = torch.autocast("cuda")

    def run(model, x):
        with context:
            return model.fc(x)

    assert cell(sized(Net(run, fc=nn.Linear(64, 512))), "fc", "output_bytes") == OUTPUTS * 2


def test_a_variable_of_the_same_name_in_another_function():
    context = torch.autocast("cuda", enabled=False)

    def run(model, x):
        with context:
            return model.fc(x)

    frame = sized(Net(run, fc=nn.Linear(64, 512)))
    assert cell(frame, "fc", "output_bytes") == OUTPUTS * 4
    assert MAY_BE_ON not in notes_of(frame)["assumptions"]


def test_cuda_autocast_does_nothing_on_the_cpu():
    assert cell(sized(Ways("decorated"), device="cpu"), "fc", "output_bytes") == OUTPUTS * 4


def test_a_step_that_is_wrapped_by_a_call():
    def wrapped_step(model, x):
        return model(x)

    frame = sized(nn.Sequential(nn.Linear(64, 512)), step=torch.autocast("cuda")(wrapped_step))
    assert cell(frame, "0", "output_bytes") == OUTPUTS * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, torch leaves it on.")
def test_one_whose_source_does_not_tell_stays_off_with_room_for_its_casts():
    model = Ways("untraceable", functools.partial(torch.autocast, "cuda")())
    sizing = Session(model, (torch.rand(256, 64),), None).size(
        parse_options({"mode": "eval", "device": "A10"})
    )
    assert cell(sizing.frame(), "fc", "output_bytes") == OUTPUTS * 4
    # Half of the weights and the input, and the output once more.
    assert sizing.assumptions[MAY_BE_ON] == (65 * 512 + 256 * 64) * 2 + OUTPUTS * 4


def test_custom_fwd_casts_its_inputs_and_custom_bwd_follows_it():
    class Doubled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            return gradient * 2

    def run(model, x):
        with AMP:
            return model.last(Doubled.apply(model.fc(x)))

    frame = sized(Net(run, fc=nn.Linear(64, 512), last=nn.ReLU()), mode="train")
    assert [cell(frame, name, "output_bytes") / OUTPUTS for name in ("fc", "last")] == [2, 4]


@pytest.mark.parametrize("is_on", [True, False])
def test_a_scaler_acts_as_on_a_gpu(is_on):
    model = nn.Sequential(nn.Linear(64, 512))
    optimizer = torch.optim.AdamW(model.parameters())
    scaler, idle = torch.amp.GradScaler(), torch.amp.GradScaler(enabled=False)

    def train(model, x, chosen):
        with torch.autocast("cuda", enabled=chosen.is_enabled()):
            loss = model(x).sum()
        chosen.scale(loss).backward()
        chosen.unscale_(optimizer)
        chosen.step(optimizer)
        chosen.update()
        optimizer.zero_grad()

    def step(model, x):
        assert (scaler.is_enabled(), idle.is_enabled()) == (True, False)
        train(model, x, scaler if is_on else idle)

    before = dict(vars(scaler))
    frame = sized(model, step=step, mode="train")
    assert cell(frame, "0", "output_bytes") == OUTPUTS * (2 if is_on else 4)
    assert cell(frame, "0", "optimizer_bytes") == 2 * 65 * 512 * 4
    assert vars(scaler) == before
