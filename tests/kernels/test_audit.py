"""A sample of the audit, and of the random models. ``tests/benchmarks`` has them in full."""

import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbsize.tracer.kernels.audited import AUDITED
from nbsize.tracer.kernels.cpu import cpu_rules
from tests.kernels import audit, blocks
from tests.kernels.cases import CASES, CONVOLUTIONS, RECURRENT
from tests.kernels.drawing import outcomes

#: These only change how a tensor is viewed, though their schemas do not say so.
VIEWS = {"_unsafe_view", "unsafe_split", "squeeze", "unsqueeze", "transpose"}
NOT_IN_EVERY_RELEASE = {"linalg_polar", "linalg_matrix_sqrth", "_grouped_mm"}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_the_list_of_audited_ops_is_what_the_audit_runs():
    calls = audit.real_calls([(case, audit.Variant()) for case in CASES.values()])
    assert [name for name, its_calls in zip(CASES, calls, strict=True) if not its_calls] == []
    reached = {call.name.removeprefix("_foreach_") for its_calls in calls for call in its_calls}
    assert reached - VIEWS <= AUDITED
    assert AUDITED - reached <= NOT_IN_EVERY_RELEASE


def test_each_case_in_one_variant(without_onednn):
    draw, rules = random.Random(0), cpu_rules()
    variants = [variant for variant in audit.all_variants() if variant.size == 1]
    # With mixed dtypes the meta kernels of a few losses give a result of the wider one.
    variants = [variant for variant in variants if variant.dtypes != "mixed"]
    cases = [case for name, case in CASES.items() if name not in CONVOLUTIONS | RECURRENT]
    runs = audit.real_calls([(case, draw.choice(variants)) for case in cases])
    findings = [audit.finding(call, rules) for calls in runs for call in calls]
    assert len(findings) > 1000
    assert [audit.describe(item.call) for item in findings if not item.agrees] == []


def differentiates_a_loss_of_mixed_dtypes():
    prediction = torch.ones(2, requires_grad=True)
    try:
        torch.nn.functional.mse_loss(prediction, torch.ones(2).bfloat16()).backward()
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("name", ["add", "lt", "updates", "cat", "mse_loss"])
def test_mixed_dtypes(name):
    if name == "mse_loss" and not differentiates_a_loss_of_mixed_dtypes():
        pytest.skip("this torch refuses it in backward")
    findings = audit.audit(CASES[name], [audit.Variant(dtypes="mixed")])
    assert findings
    assert [audit.describe(item.call) for _, item in findings if not item.agrees] == []


def test_torchs_own_convolutions(without_onednn):
    rules = cpu_rules()
    runs = audit.real_calls([(case, audit.Variant()) for case in CONVOLUTIONS.values()])
    findings = [audit.finding(call, rules) for calls in runs for call in calls]
    assert len(findings) >= 2 * len(CONVOLUTIONS)
    assert [audit.describe(item.call) for item in findings if not item.agrees] == []


@pytest.mark.slow
def test_onednn_with_avx2():
    """In a process of its own, since oneDNN reads its limit once."""
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.kernels.with_avx2"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=limited, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(200_000, 200_003), id="3"),
        pytest.param(range(200_003, 200_050), id="47", marks=pytest.mark.slow),
    ],
)
def test_random_models(seeds, without_onednn):
    """The rules were developed on seeds below 2,100. Never fit a rule to these."""
    assert len(blocks.KINDS) >= 80
    peaks = [outcome for seed in seeds for outcome in outcomes(seed)]
    # The docs give 1 miss in 600 peaks. A smaller sample may have one too.
    misses = [outcome for outcome in peaks if outcome.is_miss]
    assert len(misses) <= len(peaks) / 50, misses
    errors = [abs(outcome.predicted / outcome.real - 1) for outcome in peaks]
    assert statistics.median(errors) <= 0.001
