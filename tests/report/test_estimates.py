import pandas as pd
import pytest
import torch
from torch import nn

import nbsize
from tests.report.examples import through_csv

MIB = 2**20


class Two(nn.Module):
    """Two inputs and two outputs."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 5), nn.Linear(4, 2)

    def forward(self, a, b):
        return self.left(a), self.right(b)


class Flat(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def lenet(flatten):
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(flatten, nn.Linear(3136, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 10)),
    )


@pytest.mark.slow
def test_lightning_on_vgg16():
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        model = torchvision.models.vgg16()
    frame = nbsize.frame(model, input_size=(1, 3, 224, 224))
    assert frame.size_report.lightning_estimate().to_dict() == {
        "input_bytes": 602_112,
        "param_bytes": 553_430_176,
        "forward_backward_bytes": 229_408_576,
        "total_bytes": 783_440_864,
    }


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize(
    ("model", "features", "params", "outputs"),
    [
        (nn.Linear(3, 5), [3], 20, 5),
        (nn.Sequential(nn.Sequential(nn.Linear(3, 5), nn.ReLU()), nn.Linear(5, 2)), [3], 32, 12),
        (Two(), [3, 4], 30, 7),
    ],
    ids=["one layer", "nested", "two inputs and outputs"],
)
def test_lightning_by_hand(model, features, params, outputs, batch):
    frame = nbsize.frame(model, *(torch.zeros(batch, size) for size in features))
    parts = [4 * batch * sum(features), 4 * params, 2 * 4 * batch * outputs]
    assert frame.size_report.lightning_estimate().tolist() == [*parts, sum(parts)]


def test_without_a_trace():
    report = nbsize.frame(nn.Linear(3, 5), mode="weights").size_report
    assert report.lightning_estimate().tolist() == [pd.NA, 80, pd.NA, pd.NA]
    with pytest.raises(ValueError, match="<NA> in every row"):
        report.caffe2dml_estimate()


@pytest.mark.parametrize("flatten", [nn.Flatten(), Flat()])
def test_caffe2dml_on_lenet(flatten):
    frame = nbsize.frame(lenet(flatten), input_size=(64, 1, 28, 28))
    table = frame.size_report.caffe2dml_estimate()
    assert list(table.index) == ["(input)", *"012345789", "10"]
    mebibytes = table[["train_bytes", "test_bytes"]] / MIB
    assert mebibytes.loc[["0", "3", "7"]].round().to_numpy().tolist() == [
        [25, 12],
        [38, 7],
        [797, 13],
    ]
    assert mebibytes.sum().round().tolist() == [910, 55]
    pd.testing.assert_frame_equal(through_csv(frame).size_report.caffe2dml_estimate(), table)


def test_caffe2dml_counts_of_a_convolution():
    frame = nbsize.frame(nn.Sequential(nn.Conv2d(3, 4, 2)), input_size=(5, 3, 7, 8))
    outputs, params = 5 * 4 * 6 * 7, 4 * 3 * 2 * 2 + 4
    assert frame.size_report.caffe2dml_estimate().loc["0"].to_dict() == {
        "type": "Conv2d",
        "outputs": outputs,
        "errors": outputs,
        "weights": 48,
        "bias": 4,
        "gradients": 5 * params,
        "test_bytes": 8 * (outputs + params),
        "train_bytes": 8 * (2 * outputs + 6 * params),
        "im2col_bytes": 8 * (3 * 2 * 2) * (6 * 7),
        "reshape_col_bytes": 8 * 4 * (6 * 7),
    }
