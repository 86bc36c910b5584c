import io

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbsize.records import notes
from nbsize.records.schema import ROOT
from tests.report.examples import layer_frame, through_csv, tied_tensors, two_blocks

AGGREGATES = ["by_type", "by_dtype", "by_depth", "by_block", "tree"]


def test_totals_are_exact_integers():
    frame = layer_frame(
        {"a": {"weight_bytes": 2**60, "activation_mb": 0.5}, "b": {"weight_bytes": 1}}
    )
    assert frame.size_report.totals().to_dict() == {"weight_bytes": 2**60 + 1, "activation_mb": 0.5}


def test_by_type_is_largest_first():
    table = two_blocks().size_report.by_type().head(3)
    assert list(table.index) == ["Embedding", "Linear", "LayerNorm"]
    assert table["layers"].tolist() == [1, 2, 2]
    assert table["weight_bytes"].tolist() == [400, 400, 200]
    assert table["share"].tolist() == [0.4, 0.4, 0.2]


def test_share_follows_by():
    table = two_blocks().size_report.by_type(by="activation_bytes")
    assert table["share"].head(4).to_dict() == {
        "Linear": 0.4,
        "Embedding": 0.3,
        "LayerNorm": 0.2,
        "Block": 0.1,
    }


def test_a_users_column_is_summed_only_on_request():
    frame = two_blocks().assign(latency=2, bytes_per_param=4)
    assert not {"latency", "bytes_per_param"} & set(frame.size_report.by_type())
    assert frame.size_report.by_type(by="latency").loc["Linear", "latency"] == 4


def test_by_dtype():
    layers = two_blocks().size_report.by_dtype()
    assert layers["weight_bytes"].to_dict() == {"float32": 800, "float16": 200}
    assert layers["layers"].tolist() == [3, 2]
    tensors = tied_tensors().size_report.by_dtype()
    assert tensors["bytes"].to_dict() == {"float32": 600, "float16": 100}
    assert tensors["tensors"].tolist() == [4, 2]


def test_by_depth_takes_in_what_is_below():
    report = two_blocks().size_report
    assert report.by_depth(0)["weight_bytes"].to_dict() == {ROOT: 1000}
    assert report.by_depth(1)["weight_bytes"].to_dict() == {ROOT: 0, "embed": 400, "h": 600}
    assert report.by_depth(2).loc["h.1", ["type", "activation_bytes"]].tolist() == ["Block", 35]


def test_by_block_counts_the_repeats():
    table = two_blocks().size_report.by_block()
    assert list(table.index) == [ROOT, "embed", "h", "h.*", "h.*.attn", "h.*.norm"]
    assert table.loc["h.*.attn", ["layers", "weight_bytes", "parent"]].tolist() == [2, 400, "h.*"]


def test_tree_has_subtree_totals():
    table = two_blocks().size_report.tree()
    assert table["weight_bytes"].tolist() == [1000, 400, 600, 300, 200, 100, 300, 200, 100]
    assert table.loc["h", "share"] == 0.6
    assert table.loc["h", "activation_mb"] == pytest.approx(70e-6)


def test_tree_is_not_summed_again():
    with pytest.raises(ValueError, match="count layers twice"):
        two_blocks().size_report.tree().size_report.totals()


def test_an_aggregate_by_layer_is_a_layer_frame():
    assert two_blocks().size_report.by_block().size_report.totals()["weight_bytes"] == 1000


def test_tensor_frames_get_their_ancestors():
    report = tied_tensors().size_report
    assert report.tree()["bytes"].to_dict() == {
        **{ROOT: 700, "embed": 400, "h": 300},
        **{"h.0": 150, "h.0.fc": 150, "h.1": 150, "h.1.fc": 150, "head": 0},
    }
    assert report.by_block().loc["h.*.fc", ["layers", "tensors", "bytes"]].tolist() == [2, 4, 300]


def test_filtered_frames_get_their_ancestors():
    linears = two_blocks().query("type == 'Linear'")
    assert linears.size_report.by_depth(1)["weight_bytes"].to_dict() == {"h": 400}
    assert linears.size_report.tree().loc[ROOT, "layers"] == 2


def test_top():
    rows = two_blocks().size_report.top(2, by="activation_bytes")
    assert list(rows)[:4] == ["layer", "type", "activation_bytes", "share"]
    assert rows["layer"].tolist() == ["embed", "h.0.attn"]
    assert rows["share"].tolist() == [0.3, 0.2]
    assert tied_tensors().size_report.top(1)["tensor"].item() == "embed.weight"


def test_an_unknown_part_makes_the_sum_unknown():
    frame = two_blocks()
    frame.loc[frame["layer"] == "h.1.attn", ["weight_bytes", "bytes_float32"]] = pd.NA
    report = frame.size_report
    assert report.totals()["weight_bytes"] is pd.NA
    assert report.by_type().loc["Linear", "weight_bytes"] is pd.NA
    assert report.by_type().loc["LayerNorm", "weight_bytes"] == 200
    assert report.by_type()["share"].isna().all()
    assert report.by_dtype().loc["float32", "weight_bytes"] is pd.NA
    tree = report.tree()
    assert list(tree.index[tree["weight_bytes"].isna()]) == [ROOT, "h", "h.1", "h.1.attn"]


def test_unknown_types_are_a_group():
    frame = layer_frame({"a": {"weight_bytes": 1}, "b": {"weight_bytes": 2}}, type=None)
    assert frame.size_report.by_type()["weight_bytes"].tolist() == [3]


@pytest.mark.parametrize("name", [*AGGREGATES, "top"])
def test_an_empty_selection_holds_nothing(name):
    table = getattr(two_blocks().head(0).size_report, name)()
    assert table["weight_bytes"].sum() == 0


@pytest.mark.parametrize("name", AGGREGATES)
@pytest.mark.parametrize("make", [two_blocks, tied_tensors])
def test_files_change_nothing(make, name):
    pytest.importorskip("pyarrow")
    frame = make()
    frame.loc[1, "params"] = pd.NA
    expected = getattr(frame.size_report, name)()
    for copy in (through_csv(frame), pd.read_parquet(io.BytesIO(frame.to_parquet()))):
        pd.testing.assert_frame_equal(getattr(copy.size_report, name)(), expected)


def test_the_frame_is_left_as_it_was():
    frame = through_csv(two_blocks())
    before = frame.copy()
    for name in [*AGGREGATES, "top", "totals"]:
        getattr(frame.size_report, name)()
    pd.testing.assert_frame_equal(frame, before)


def test_notes():
    frame = notes.annotate(two_blocks(), {}, ["A batch of 1."], {"training": "Nothing trains."})
    assert frame.size_report.notes() == ["A batch of 1.", "<NA> for training: Nothing trains."]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.top(by="weigth_bytes"), ValueError, "Did you mean 'weight_bytes'"),
        (lambda r: r.by_type(by="depth"), ValueError, "not an amount"),
        (lambda r: r.top("params"), TypeError, "whole number"),
        (lambda r: r.by_depth(-1), ValueError, "at least 0"),
        (lambda r: r.peak(), ValueError, "needs the columns 'optimizer_bytes'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(two_blocks().size_report)


paths = st.lists(st.sampled_from(["0", "1", "10", "a", "b2", "b3"]), min_size=1, max_size=4)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(
        paths.map(".".join), st.tuples(st.sampled_from("AB"), st.integers(1, 2**40)), min_size=1
    ),
    st.integers(0, 4),
)
def test_aggregates_sum_to_the_total(layers, depth):
    rows = {name: {"type": kind, "weight_bytes": size} for name, (kind, size) in layers.items()}
    report = layer_frame(rows).size_report
    total = sum(size for _, size in layers.values())
    for table in (report.by_type(), report.by_depth(depth), report.by_block()):
        assert table.index.is_unique
        assert table["weight_bytes"].sum() == total
        assert table["share"].sum() == pytest.approx(1)
    for layer, subtotal in report.tree()["weight_bytes"].items():
        inside = [n for n in layers if layer == ROOT or f"{n}.".startswith(f"{layer}.")]
        assert subtotal == sum(layers[name][1] for name in inside)
