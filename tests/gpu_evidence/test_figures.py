"""The README's claims about GPUs, against every figure that others published.

``figures.csv`` has each measurement beside the prediction that the docs give for it. The first test
traces each job, and checks that nbsize is no further from the measurement than that. The others
work out the claims from the table, so that no job is traced twice.
"""

import statistics

import pytest

from tests.gpu_evidence import margins, published
from tests.parallel.published import ROWS
from tests.support import IS_THE_DOCUMENTED_TORCH

JOBS = {case.title: case for case in published.CASES if case.source.exact}
JOBS |= {row.name: row for row in ROWS}
QUICK = (
    "wedsonlin 423M 4x512 eval bf16-mixed",
    "memsave resnet101 b64 training forward",
    "liger ",
    "20 linear layers",
)

#: How much further below and above a measurement nbsize may be than the docs say. Too low is the
#: worse error, since it could give a false "fits".
if IS_THE_DOCUMENTED_TORCH:
    SLACK = {"allocated": (0.0001, 0.001), "reserved": (0.0001, 0.001)}
else:
    SLACK = {"allocated": (0.005, 0.01), "reserved": (0.03, 0.05)}


@pytest.mark.parametrize(
    "title",
    [
        title if title.startswith(QUICK) else pytest.param(title, marks=pytest.mark.slow)
        for title in JOBS
    ],
)
def test_a_job_is_as_close_to_its_measurement_as_the_docs_say(title):
    job = JOBS[title]
    for library in job.libraries:
        pytest.importorskip(library)
    traced = margins.figures_of(title, job.measured, job.predict())
    documented = [figure for figure in margins.saved() if figure.title == title]
    for now, claim in zip(traced, documented, strict=True):
        below, above = SLACK[now.statistic]
        assert min(claim.ratio, 1) - below <= now.ratio <= max(claim.ratio, 1) + above, now
        assert now.kind == claim.kind
        if IS_THE_DOCUMENTED_TORCH and margins.could_give_a_false_yes([now]):
            assert margins.could_give_a_false_yes([claim]), now


def test_the_table_has_every_published_figure():
    expected = [
        (title, statistic, int(nbytes))
        for title, job in JOBS.items()
        for statistic, nbytes in job.measured.items()
    ]
    assert [(item.title, item.statistic, item.measured) for item in margins.saved()] == expected


def ratios(*names, on_several_gpus):
    return [
        figure.ratio
        for figure in margins.saved()
        if figure.statistic in names and (figure.kind == "several") == on_several_gpus
    ]


@pytest.mark.parametrize(("statistic", "percent"), [("allocated", 0.1), ("reserved", 0.7)])
def test_the_median_error_on_one_gpu(statistic, percent):
    errors = [abs(ratio - 1) for ratio in ratios(statistic, on_several_gpus=False)]
    assert round(100 * statistics.median(errors), 1) <= percent


def test_on_one_gpu_nine_in_ten_are_within_5_percent_and_the_worst_is_16():
    errors = [abs(ratio - 1) for ratio in ratios("allocated", "reserved", on_several_gpus=False)]
    assert len(errors) == 55
    assert sum(error <= 0.05 for error in errors) >= 0.9 * len(errors)
    assert max(errors) <= 0.16


@pytest.mark.parametrize(
    ("statistic", "count", "lowest", "highest"),
    [("allocated", 5, 0.955, 1.0), ("reserved", 10, 0.895, 1.2)],
)
def test_the_range_of_errors_on_several_gpus(statistic, count, lowest, highest):
    found = ratios(statistic, on_several_gpus=True)
    assert len(found) == count
    assert lowest <= min(found) <= max(found) <= highest
