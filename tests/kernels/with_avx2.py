"""Checks of oneDNN's convolutions, for a process in which oneDNN is limited to AVX2."""

import pytest
import torch
from torch import nn

from nbsize.tracer.kernels.cpu import cpu_rules
from tests.kernels import audit
from tests.kernels.cases import CONVOLUTIONS
from tests.kernels.test_models import assert_agrees


def main():
    assert_agrees(nn.Conv2d(4, 8, 1, stride=2, padding=1), torch.rand(4, 4, 128, 128))
    # An image that is lower than the filter has no direct kernel for the weight's gradient.
    for height, width in [(2, 2), (2, 4), (4, 2)]:
        assert_agrees(nn.Conv2d(256, 256, 3, padding=1), torch.rand(4, 256, height, width))
    rules = cpu_rules()
    runs = audit.real_calls([(case, audit.Variant(size=3)) for case in CONVOLUTIONS.values()])
    assert all(runs)
    for call in (call for calls in runs for call in calls):
        found = audit.finding(call, rules)
        assert found.predicted == pytest.approx(found.real, rel=0.1), audit.describe(call)


if __name__ == "__main__":
    main()
