"""The reports on traced models, against figures that are published or counted by hand."""

import copy
import io

import pandas as pd
import pytest
import torch
from torch import nn

import nbsize
from nbsize.report import charts
from tests.report.examples import through_csv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def resnet():
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    return nbsize.frame(model, input_size=(2, 3, 224, 224))


@pytest.fixture(scope="module")
def gpt2():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def mlp():
    return nn.Sequential(nn.Linear(256, 64), nn.LayerNorm(64), nn.Linear(64, 32, bias=False))


def summary(frame, *args):
    lines = []
    frame.size_report.summary(*args, print_fn=lines.append)
    return "\n".join(lines)


def test_resnet_aggregates(resnet):
    report = resnet.size_report
    assert report.by_type().loc["Conv2d", "layers"] == 53
    assert report.by_block().loc["layer3.*.conv2", ["layers", "params"]].tolist() == [
        6,
        6 * 256 * 256 * 3 * 3,
    ]
    assert report.by_dtype().loc["int64", "weight_bytes"] == 53 * 8
    totals = report.totals().astype(float)
    assert totals["params"] == 25_557_032
    for table in (report.by_type(), report.by_depth(2), report.by_block()):
        assert table[totals.index].sum().tolist() == pytest.approx(totals.tolist())


def test_resnet_read_back_from_files(resnet):
    pytest.importorskip("pyarrow")
    for frame in (through_csv(resnet), pd.read_parquet(io.BytesIO(resnet.to_parquet()))):
        pd.testing.assert_frame_equal(frame.size_report.peak(), resnet.size_report.peak())
        pd.testing.assert_frame_equal(frame.size_report.tree(), resnet.size_report.tree())


def test_resnet_has_every_chart(resnet):
    kinds = charts.kinds(resnet)
    assert {"layers", "treemap", "training", "peak"} <= set(kinds)
    for kind in kinds:
        assert "ResNet" in resnet.size_report.chart(kind).to_dict()["title"]["subtitle"][0]


def test_only_branching_models_list_connections(resnet):
    assert "Connected to" in summary(resnet)
    assert "Connected to" not in summary(resnet, 1)
    nested = nn.Sequential(mlp(), nn.ReLU())
    assert "Connected to" not in summary(nbsize.frame(nested, torch.zeros(2, 256)))


def test_gpt2_folds_and_counts_its_tied_head_once(gpt2):
    for frame in (nbsize.frame(gpt2, mode="weights"), nbsize.tensors(gpt2)):
        row = frame.size_report.by_block().loc["transformer.h.*.attn.c_attn"]
        assert row[["layers", "params"]].tolist() == [12, 12 * (768 + 1) * 2304]
        assert "Total params: 124,439,808 (475 MiB)" in summary(frame, 2)


def test_compare_traces_models_on_the_same_inputs():
    wide = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    both = nbsize.compare(
        {"narrow": nn.Sequential(nn.Linear(4, 2)), "wide": wide}, torch.zeros(3, 4)
    )
    totals = both.size_report.totals()
    assert totals["params"].tolist() == [10, 40]
    assert totals["activation_bytes"].tolist() == [3 * 2 * 4, 2 * 3 * 8 * 4]


def test_a_timeline_marks_the_frames_peak():
    arguments = (mlp(), torch.zeros(512, 256))
    peak = nbsize.frame(*arguments).size_report.peak().loc["train", "peak_bytes"]
    areas = nbsize.timeline(*arguments).size_report.chart().layer[0].data
    assert areas.drop(columns="step").sum(axis="columns").max() == pytest.approx(peak / 2**20, 1e-5)


def test_a_sweep_draws_a_line_per_combination():
    options = {"batch_size": [1, 8], "optimizer": ["sgd", "adamw"], "checkpointing": [False]}
    points = nbsize.sweep(mlp(), torch.zeros(1, 256), **options).size_report.chart().data
    assert points.groupby("name")["batch_size"].agg(list).to_dict() == {
        "sgd": [1, 8],
        "adamw": [1, 8],
    }


def stored_bytes(model, integer_bits):
    """What torchao holds, with the integers that it leaves unpacked taken at their width."""
    total = 0
    for parameter in model.parameters():
        if not hasattr(parameter, "qdata"):
            total += parameter.nbytes
            continue
        total += parameter.qdata.numel() * integer_bits // 8 + parameter.scale.nbytes
        zero_point = getattr(parameter, "zero_point", None)
        if zero_point is not None and zero_point.any():
            total += zero_point.numel() * integer_bits // 8
    return total


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric"),
    [(8, None, True), (4, 32, True), (4, 32, False), (2, 64, True), (4, None, False)],
)
def test_the_what_if_agrees_with_torchao(bits, group_size, symmetric, dtype):
    ao = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    model = mlp().to(dtype)
    config = ao.IntxWeightOnlyConfig(
        weight_dtype=getattr(torch, f"int{bits}"),
        granularity=ao.PerAxis(0) if group_size is None else ao.PerGroup(group_size),
        mapping_type=ao.MappingType.SYMMETRIC if symmetric else ao.MappingType.ASYMMETRIC,
    )
    real = copy.deepcopy(model)
    ao.quantize_(real, ao.Int8WeightOnlyConfig() if bits == 8 else config)
    report = nbsize.frame(model, mode="weights").size_report
    # Int8WeightOnlyConfig keeps its scales in float32 whatever the model's dtype.
    scale_dtype = torch.float32 if bits == 8 else None
    what_if = report.quantized(bits, group_size, symmetric=symmetric, scale_dtype=scale_dtype)
    assert what_if["packed_bytes"].sum() == stored_bytes(real, bits)
