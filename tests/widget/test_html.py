import re
from html.parser import HTMLParser

import altair as alt
import pytest

from nbsize.widget import bundles
from nbsize.widget.html import to_html
from tests.widget import samples


class Parsed(HTMLParser):
    def __init__(self, markup: str) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.cells: list[str] = []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.tags and self.tags[-1] == "td" and data.strip():
            self.cells.append(data)


def test_a_page_is_written_or_returned(tmp_path):
    path = tmp_path / "report.html"
    assert to_html(samples.net(), path) is None
    assert path.read_text(encoding="utf-8").startswith("<!doctype html>")
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(FileNotFoundError, match="no folder"):
        to_html(samples.net(), tmp_path / "absent" / "report.html")


def test_a_fragment_is_ascii_with_no_markup_from_names():
    fragment = to_html(samples.hostile(), fragment=True)
    parsed = Parsed(fragment)
    assert fragment.isascii()
    assert not {"html", "body", "img"} & set(parsed.tags)
    assert parsed.tags.count("script") == 2
    assert parsed.cells[0] == samples.HOSTILE


def test_the_script_cannot_end_its_own_element():
    assert not re.search("</script|<!--", bundles.read("page.js"), re.IGNORECASE)


def test_the_static_table_folds_repeats_and_accounts_for_the_rest():
    cells = Parsed(to_html(samples.net(), fragment=True)).cells
    # A name, then parameters, weights, activations and the two peaks.
    assert list(zip(cells[::6], cells[2::6], strict=True)) == [
        ("blocks.*.mlp \u00d73", "12.0 KiB"),
        ("embed", "8.00 KiB"),
        ("blocks.*.attn \u00d73", "3.00 KiB"),
        ("blocks.*.norm \u00d73", "384 B"),
        ("spare", "256 B"),
        ("7 more", "0 B"),
    ]


def test_charts_keep_their_data_under_a_transformer_that_writes_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with alt.data_transformers.enable("json"):
        assert '"url"' not in to_html(samples.net())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_size_limits_hold():
    torchvision = pytest.importorskip("torchvision")
    import torch

    import nbsize

    with torch.device("meta"):
        frame = nbsize.frame(torchvision.models.resnet50())
    assert len(to_html(frame).encode()) <= 1_500_000
    assert len(bundles.read("widget.js").encode()) < 120_000


def test_the_static_table_has_the_verdicts():
    page = to_html(samples.net(), memory="100KiB")
    assert "<br>Training does not fit: it needs 115 KiB of 100 KiB" in page


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"memory": "lots"}, ValueError, "Cannot read memory"),
        ({"metric": "param"}, ValueError, "Did you mean 'params'"),
        ({"timeline": True}, TypeError, "the frame that nbsize.timeline returns"),
        ({"timeline": samples.net()}, ValueError, "needs a timeline frame"),
        ({"timeline": samples.timeline().iloc[1:]}, ValueError, "needs every row"),
        ({"timeline": samples.timeline().assign(live_bytes=1)}, ValueError, "not one of the fr"),
        ({"advice": samples.net()}, ValueError, "advice= needs the columns 'change'"),
        ({"advice": samples.advice()}, ValueError, "Pass the same memory"),
        ({"advice": samples.advice(), "memory": "50KiB"}, ValueError, "Pass the same memory"),
    ],
)
def test_what_does_not_belong_in_a_report_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        samples.net().size_report.to_html(**arguments)


def test_a_report_takes_the_frames_of_timeline_and_advise():
    import torch

    import nbsize

    model, x = torch.nn.Conv2d(16, 64, 3), torch.ones(64, 16, 32, 32)
    advice = nbsize.advise(model, x, memory="20MiB")
    page = nbsize.frame(model, x).size_report.to_html(
        memory="20MiB", advice=advice, timeline=nbsize.timeline(model, x, mode="eval")
    )
    assert advice["change"][0] in page
    assert '"_timelines": ["inference"]' in page
