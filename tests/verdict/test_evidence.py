"""The margins against what others measured on real GPUs."""

import pytest

import nbsize
from tests.gpu_evidence import margins, published, vision
from tests.gpu_evidence.cases import floats

#: Margins are set in steps of half a percent.
STEP = 0.005


def test_at_most_one_figure_in_twenty_could_give_a_false_yes():
    figures = margins.saved()
    assert len(margins.could_give_a_false_yes(figures)) <= len(figures) / 20


@pytest.mark.parametrize("kind", margins.SHARES)
def test_no_margin_could_be_smaller(kind):
    figures, smaller = margins.saved(), margins.SHARES | {kind: margins.SHARES[kind] - STEP}
    assert len(margins.could_give_a_false_yes(figures, smaller)) > len(figures) / 20


@pytest.mark.parametrize(
    "title",
    [
        # MobileNetV3 is the closest case.
        title if "mobilenet" in title else pytest.param(title, marks=pytest.mark.slow)
        for title in vision.XMEM_CAPS
    ],
)
def test_a_job_fits_under_just_the_caps_that_it_ran_under(title):
    """A cap is on the allocator, so the context is outside it."""
    pytest.importorskip("torchvision")
    [case] = [item for item in published.CASES if item.source is vision.XMEM and item.name == title]
    name, classes, batch = case.rebuild.args
    model, images = vision.build(name, num_classes=classes), floats(batch, 3, 86, 86)
    job = {"loss": "cross_entropy", "device": case.source.device, "mode": "train"}
    report = nbsize.frame(model, images, **job).size_report
    context = report.peak()["context_bytes"]["train"]
    failed, ran = vision.XMEM_CAPS[title]
    fitting = [cap for cap in failed + ran if report.fits(cap * vision.XMEM_CARD_BYTES + context)]
    assert fitting == ran
