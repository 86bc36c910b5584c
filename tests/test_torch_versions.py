"""Which releases of torch are supported."""

import gc
import tomllib
from pathlib import Path

import torch
from torch import nn

import nbsize
from nbsize.introspect import private_api

ROOT = Path(__file__).parent.parent


def test_a_phantom_outlives_a_collected_cycle_that_held_its_storage():
    def step(model, x):
        output = model(x)
        cycle = [output.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect(1)
        return output.sum()

    frame = nbsize.frame(nn.Linear(2, 3), torch.ones(1, 2), step=step, mode="train")
    assert frame["grad_bytes"].sum() == (2 * 3 + 3) * 4


def test_the_floor_the_legs_of_ci_and_the_error_name_the_same_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch>={private_api.OLDEST_TORCH}" in project["dependencies"]
    for leg, release in {
        "oldest": private_api.OLDEST_TORCH,
        "newest": private_api.NEWEST_TORCH,
    }.items():
        assert f"\ntorch=={release}." in (ROOT / ".ci" / "pins" / f"{leg}.txt").read_text()
