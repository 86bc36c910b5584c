"""Frames as people have them give the right total, or an error that names the cause."""

import io

import pandas as pd
import pytest

from nbsize import compare
from nbsize.records import notes
from nbsize.records.schema import ROOT
from nbsize.report.frames import kind_of
from nbsize.report.hierarchy import is_part_of_a_model
from tests.report.examples import layer_frame, through_csv, tied_tensors, two_blocks
from tests.report.test_charts import sweep, timeline


def model():
    """1,234,567 + 2,000 + 500 parameters."""
    layers = {
        ROOT: {"type": "Net", "rows_inside": 4},
        "body": {"type": "Sequential", "rows_inside": 2},
        "body.0": {"params": 1_234_567, "weight_bytes": 4_938_268, "activation_mb": 1422.5},
        "body.1": {"params": 2000, "weight_bytes": 8000, "activation_mb": 0.125},
        "head": {"params": 500, "weight_bytes": 2000},
    }
    return layer_frame(layers, type="Linear", rows_inside=0)


PARAMS = 1_237_067


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def with_total(frame, label="Total", numeric_only=True):
    """As ``frame.loc[label] = frame.sum()``, which pandas 2 refuses for text."""
    rows = frame.set_index("layer").to_dict("index")
    rows[label] = frame.sum(numeric_only=True).to_dict()
    if not numeric_only:
        rows[label] |= {name: frame[name].str.cat() for name in ("type", "parent") if name in frame}
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="layer"))


@pytest.mark.parametrize("label", ["Total", "Gesamt"])
@pytest.mark.parametrize("dropped", [[], ["rows_inside"], ["rows_inside", "parent", "depth"]])
@pytest.mark.parametrize("numeric_only", [True, False])
def test_a_total_row(label, dropped, numeric_only):
    frame = with_total(model().drop(columns=dropped), label, numeric_only=numeric_only)
    for changed in (frame, through_csv(frame)):
        with pytest.raises(ValueError, match="total"):
            changed.size_report.totals()


def test_a_total_row_above_two_columns():
    frame = with_total(model()[["layer", "params"]]).iloc[::-1]
    with pytest.raises(ValueError, match="first row is the total"):
        frame.size_report.totals()


def test_layers_that_add_up_by_chance_are_no_total():
    sizes = {"a": 16, "b": 16, "sum": 32}
    frame = layer_frame({name: {"type": "Linear", "params": n} for name, n in sizes.items()})
    assert frame.size_report.totals()["params"] == 64


@pytest.mark.parametrize("make", [model, two_blocks, tied_tensors])
@pytest.mark.parametrize(
    "cut", [lambda t: t, lambda t: t[["params"]], lambda t: t[t["depth"] <= 1], lambda t: t[1:]]
)
def test_subtree_totals_through_csv(make, cut):
    tree = cut(make().size_report.tree())
    with pytest.raises(ValueError, match="contain one another"):
        through_csv(tree).size_report.totals()


@pytest.mark.parametrize("method", ["by_depth", "by_block"])
def test_tables_whose_rows_do_not_overlap_still_add_up(method):
    table = getattr(model().size_report, method)()
    assert through_csv(table).size_report.totals()["params"] == PARAMS


@pytest.mark.parametrize("make", [model, tied_tensors, timeline])
def test_concatenated_frames(make):
    with pytest.raises(ValueError, match="concatenated"):
        through_csv(pd.concat([make(), make()])).size_report.chart()


def test_rows_of_another_model_do_not_make_a_part_whole():
    foreign = layer_frame({"body.2": {"params": 7, "rows_inside": 0}})
    for own in (model(), model().head(4)):
        with pytest.raises(ValueError, match="more rows under"):
            pd.concat([own, foreign]).size_report.totals()
    assert is_part_of_a_model(model().head(4))


def test_a_renamed_copy_is_not_added():
    copy = model().assign(layer="b/" + model()["layer"])
    with pytest.raises(ValueError, match=r"'b/\(model\)' has no parent"):
        pd.concat([model(), copy]).size_report.totals()


def test_files_that_were_joined():
    with pytest.raises(ValueError, match="header appears again among the rows"):
        read(2 * model().to_csv(index=False)).size_report.totals()


@pytest.mark.parametrize("spell", [str.upper, " {} ".format, lambda n: n.replace("_", " ").title()])
def test_respelt_headers(spell):
    frame = through_csv(two_blocks().set_index("layer")).rename(columns=spell)
    for changed in (frame, frame.set_index(spell("layer"))):
        sizes = changed.size_report.by_dtype()["weight_bytes"]
        assert sizes.to_dict() == {"float32": 800, "float16": 200}


def test_a_sweep_with_respelt_headers_is_still_drawn_by_batch_size():
    frame = sweep().rename(columns=lambda name: name.replace("_", " ").title())
    assert frame.size_report.chart().title.text == "Training memory by batch size"


def test_blank_rows():
    both = compare({"a": model(), "b": model().head(4)})
    header, first, *rest = both.to_csv(index=False).splitlines()
    blank = "," * header.count(",")
    frame = read("\n".join([header, first, blank, *rest, blank]))
    assert frame.size_report.totals()["params"].tolist() == [PARAMS, PARAMS - 500]
    assert frame.size_report.by_type().loc[("b", "Linear"), "layers"] == 2


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\N{NO-BREAK SPACE},", "'."])
def test_thousands_separators(marks):
    frame = model()
    for name in ("params", "weight_bytes", "activation_mb"):
        frame[name] = [f"{n:,}".translate(str.maketrans(",.", marks)) for n in frame[name]]
    totals = through_csv(frame).size_report.totals()
    assert (totals["params"], totals["activation_mb"]) == (PARAMS, 1422.625)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer,params\na,160.400\nb,12", "If the dot separates thousands"),
        ('layer,activation_mb\na,"1,234"', "'1,234' is ambiguous"),
        ("layer;params\na;1", "sep=';'"),
        ("layer\tparams\na\t1", r"sep='\\t'"),
        ("Sizes,,\nlayer,type,params\na,Linear,1", "a title.*skiprows"),
        ("Sizes\nlayer,type,params\na,Linear,1", "a title.*skiprows"),
        ("Sizes\nlayer;params\na;1", "skiprows.*sep=';'"),
    ],
)
def test_a_misread_file_says_how_to_read_it(text, message):
    with pytest.raises(ValueError, match=message):
        read(text).size_report.totals()


OWN_COLUMNS = [
    *(["role"], ["tensor"], ["bytes"], ["phase", "op"], ["live_bytes"], ["model", "present"]),
    *(["train_required_bytes"], ["bytes", "source"], ["change", "options"], ["weight_bytes"]),
]


@pytest.mark.parametrize(
    "make", [model, tied_tensors, timeline, lambda: compare({"a": model(), "b": model()})]
)
def test_own_columns_never_change_the_kind(make):
    frame = make()
    for names in OWN_COLUMNS:
        assert kind_of(frame.assign(**dict.fromkeys(names, 1))) == kind_of(frame), names


def test_own_columns_on_few_of_ours():
    assert kind_of(model()[["layer", "params"]].assign(role="encoder")) == "layer"
    assert kind_of(tied_tensors()[["layer", "role", "params"]]) == "tensor"
    assert kind_of(sweep().assign(layer="all", bytes=1)) == "sweep"


def test_a_newer_format_is_refused():
    frame = notes.annotate(model(), {"format": notes.FORMAT_VERSION + 1, "version": "9.0"})
    for call in (frame.size_report.totals, frame.size_report.notes, frame.size_report.chart):
        with pytest.raises(ValueError, match=r"from a newer nbsize \(9\.0\)"):
            call()


def test_advice_has_notes():
    columns = ["change", "options", "required_bytes", "spare_bytes", "effect"]
    advice = notes.annotate(pd.DataFrame(columns=columns), {}, ["It fits already."])
    assert advice.size_report.notes() == ["It fits already."]
    with pytest.raises(ValueError, match="not an advice frame"):
        advice.size_report.totals()


def test_a_column_of_empty_text_is_unknown():
    frame = read("layer,params,weight_bytes\na,1,\nb,2,", dtype=str, keep_default_na=False)
    assert frame.size_report.totals().tolist() == [3, pd.NA]
