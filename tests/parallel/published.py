"""Per-rank peaks that others measured on real GPUs, and nbsize's for the same jobs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import nbsize
from tests.gpu_evidence.cases import statistics_of
from tests.parallel import titan

GIB, MB = 2**30, 10**6
TITAN = "github.com/pytorch/torchtitan"
RECIPE = "github.com/pytorch/tutorials@01c6302 recipes_source/zero_redundancy_optimizer.rst"


class Row(NamedTuple):
    name: str
    source: str
    allocated: float | None
    reserved: float | None
    frame: Callable
    libraries: tuple[str, ...] = ()

    @property
    def measured(self):
        both = {"allocated": self.allocated, "reserved": self.reserved}
        return {name: nbytes for name, nbytes in both.items() if nbytes}

    def predict(self):
        return statistics_of(self.frame(), "train")

    def predicted(self):
        found = self.predict()
        return found["allocated"], found["reserved"]


def titan_run(shape, size, recomputation, month, parallel="fsdp=8", device="H100"):
    """``month`` says which of the loop's changes the run had."""
    with torch.device("meta"):
        model = titan.Llama(shape, recomputation, 65536 if month < "2024-04" else size[1])
    return nbsize.frame(
        model,
        torch.zeros(size, dtype=torch.long),
        step=titan.Loop(model, keeps_logits=month < "2024-07", widens_first=month < "2024-12"),
        parallel=parallel,
        precision="bf16-mixed",
        device=device,
        allocator="expandable_segments:True" if month > "2024-10" else None,
    )


def transformers_run():
    """The first row's job as a user would ask for it, with transformers' Llama."""
    import transformers

    config = transformers.LlamaConfig(use_cache=False)
    options = {"precision": "bf16-mixed", "checkpointing": True, "device": "H100", "mode": "train"}
    return nbsize.frame(config, input_size=(8, 2048), parallel="fsdp=8", **options)


def recipe_run(parallel):
    """It ran on a torch whose Adam stepped one tensor at a time."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(20)))
    optimizer = partial(torch.optim.Adam, foreach=False)
    return nbsize.frame(
        model,
        input_size=(20, 2000),
        loss="mse",
        optimizer=optimizer,
        parallel=parallel,
        mode="train",
    )


SEVEN = partial(titan_run, "Llama-2-7B", (8, 2048), month="2024-03")
EIGHT = partial(titan_run, "Llama-3-8B")
ROWS = [
    Row(
        "7B, 8 x 2,048, full", f"{TITAN}/pull/165", 22.73 * GIB, 31.02 * GIB, partial(SEVEN, "full")
    ),
    Row(
        "the same, transformers' Llama",
        f"{TITAN}/pull/165",
        22.73 * GIB,
        31.02 * GIB,
        transformers_run,
        libraries=("transformers",),
    ),
    Row(
        "7B, 8 x 2,048, per op",
        f"{TITAN}/pull/165",
        49.54 * GIB,
        59.41 * GIB,
        partial(SEVEN, "per op"),
    ),
    Row(
        "8B, 1 x 8,192, per op, A100",
        f"{TITAN}/pull/355",
        None,
        59.48 * GIB,
        partial(EIGHT, (1, 8192), "per op", "2024-06", device="A100 80GB"),
    ),
    Row(
        "8B, 2 x 8,192, per op",
        f"{TITAN}/pull/382",
        None,
        69.04 * GIB,
        partial(EIGHT, (2, 8192), "per op", "2024-07"),
    ),
    Row(
        "8B, 1 x 8,192, none",
        f"{TITAN}/pull/467",
        None,
        78.38 * GIB,
        partial(EIGHT, (1, 8192), "none", "2024-07"),
    ),
    Row(
        "8B, 1 x 8,192, per op, expandable",
        f"{TITAN}/pull/822",
        None,
        49.41 * GIB,
        partial(EIGHT, (1, 8192), "per op", "2025-02"),
    ),
    Row(
        "the same, zero2",
        f"{TITAN}/pull/822",
        None,
        62.18 * GIB,
        partial(EIGHT, (1, 8192), "per op", "2025-02", "zero2=8"),
    ),
    Row(
        "8B, 2 x 8,192, per op, expandable",
        f"{TITAN}@b5bcd76 benchmarks",
        None,
        82.4 * GIB,
        partial(EIGHT, (2, 8192), "per op", "2024-12"),
    ),
    Row(
        "the same, 128 ranks",
        f"{TITAN}@b5bcd76 benchmarks",
        None,
        67.0 * GIB,
        partial(EIGHT, (2, 8192), "per op", "2024-12", "fsdp=128"),
    ),
    Row("20 linear layers, ddp=2", RECIPE, 1697 * MB, None, partial(recipe_run, "ddp=2")),
    Row("20 linear layers, zero1=2", RECIPE, 1361 * MB, None, partial(recipe_run, "zero1=2")),
]
