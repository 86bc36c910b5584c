"""What is sent to the browser, read back by a decoder written from the format's description."""

import gzip
import io
import json
import math
import struct

import pandas as pd
import pytest

from nbsize.records import notes, schema
from nbsize.report import frames, side_by_side
from nbsize.widget.explorer_data import ExplorerData
from nbsize.widget.html import to_html
from tests.widget import samples


def sent(frame, tensors=None):
    """The header's ``meta``, and each row's cells by its path."""
    raw = gzip.decompress(ExplorerData.of(frame, tensors).payload())
    (length,) = struct.unpack_from("<Q", raw)
    assert length % 8 == 0
    header = json.loads(raw[8 : 8 + length])
    count, columns = header["rowCount"], {}
    for array in header["arrays"]:
        values = struct.unpack_from(f"<{count}d", raw, 8 + length + 8 * count * array["place"])
        levels = array.get("levels")
        columns[array["name"]] = [
            None if math.isnan(value) else levels[int(value)] if levels else value
            for value in values
        ]
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return header["meta"], {row["_path"]: row for row in rows}


def marks(rows):
    return {path: row["_mark"] for path, row in rows.items() if row["_mark"]}


def test_large_amounts_arrive_exact_and_unknown_ones_unknown():
    frame = samples.net()
    frame.loc[frame["layer"] == "embed", "weight_bytes"] = 2**52 + 1
    frame.loc[frame["layer"] == "spare", "weight_bytes"] = pd.NA
    meta, rows = sent(frame)
    assert rows["embed"]["weight_bytes"] == 2**52 + 1
    assert rows["spare"]["weight_bytes"] is None
    assert meta["summary"]["totals"][1]["value"] is None


def test_never_called_spares_containers_inputs_and_torchscript():
    frame = samples.net()
    assert marks(sent(frame)[1]) == {"spare": "never called"}
    frame.loc[frame["layer"].str.startswith("blocks."), "calls"] = pd.NA
    assert marks(sent(frame)[1]) == {"spare": "never called"}


def test_tensors_stand_under_their_layers_with_their_part_of_each_column():
    tensors = samples.tensors_of(samples.net())
    tensors.loc[tensors["tensor"] == "embed.bias", "role"] = "gradient"
    _, rows = sent(samples.net(), tensors)
    weight, gradient = rows["blocks.1.mlp.weight"], rows["embed.bias"]
    assert list(rows)[int(weight["_parent"])] == "blocks.1.mlp"
    assert weight["_pattern"] == "blocks.*.mlp.weight"
    assert (weight["weight_bytes"], weight["bytes_float32"]) == (4 * 1016, 4 * 1016)
    assert weight["activation_bytes"] is None
    assert (gradient["weight_bytes"], gradient["other_bytes"]) == (0, 32)


def test_optimizer_state_is_split_by_tensor_only_where_it_is_listed():
    tensors = samples.tensors_of(samples.net())
    assert sent(samples.net(), tensors)[1]["embed.bias"]["optimizer_bytes"] is None
    tensors.loc[tensors["tensor"] == "embed.bias", "role"] = "optimizer"
    state = sent(samples.net(), tensors)[1]["embed.bias"]
    assert (state["weight_bytes"], state["optimizer_bytes"]) == (0, 4 * 8)


def test_a_pass_that_did_not_run_is_explained_and_not_shown_by_default():
    frame = samples.net()
    frame[[name for name in frame if name.startswith("train_peak")]] = pd.NA
    meta, _ = sent(notes.annotate(frame, {}, reasons={"training": "No loss."}))
    usual = {column["name"] for column in meta["columns"] if column["priority"] is not None}
    assert usual == {"type", "params", "weight_bytes", "activation_bytes", "inference_peak_bytes"}
    assert [peak["peak"] for peak in meta["summary"]["peaks"]] == [None, 24_192]
    assert meta["summary"]["notes"] == [{"label": "Unknown (training):", "text": "No loss."}]


def test_on_cuda_a_budget_is_held_against_more_than_the_peak():
    frame = samples.net()
    on_root = (frame["depth"] == 0).astype("Int64")
    frame = frame.assign(**dict.fromkeys(schema.CUDA_COLUMNS, 0)).assign(
        train_workspace_bytes=1000 * on_root,
        train_slack_bytes=24 * on_root,
        train_cached_bytes=500 * on_root,
    )
    training = sent(frame)[0]["summary"]["peaks"][0]
    assert training["peak"] == 117_760
    assert training["required"] == 117_760 + 1024 + 768 * 2**20
    assert sum(part["bytes"] for part in training["parts"]) == training["required"]


def test_some_layers_have_no_peak_of_their_own():
    summary = sent(samples.net().query("type == 'Linear'"))[0]["summary"]
    assert [peak["peak"] for peak in summary["peaks"]] == [None]
    assert summary["facts"][0] == "only some layers"


def test_added_columns_are_shown_but_not_summed():
    meta, rows = sent(samples.net().assign(error=0.5, owner="me", frozen=True))
    added = [(c["name"], c["unit"], c["additive"]) for c in meta["columns"][-3:]]
    assert added == [
        ("error", "number", False),
        ("owner", "text", False),
        ("frozen", "text", False),
    ]
    assert [rows["embed"][name] for name, _, _ in added] == [0.5, "me", "True"]


def test_a_frame_from_csv_gives_the_same_rows():
    frame = samples.net()
    meta, rows = sent(pd.read_csv(io.StringIO(frame.to_csv(index=False))))
    assert rows == sent(frame)[1]
    assert meta["summary"]["title"] == "Net"


def test_a_comparison_opens_on_what_differs():
    frame = samples.comparison()
    assert ExplorerData.of(frame).table.metric == "weight_bytes:full"
    assert ExplorerData.of(frame.assign(weight_bytes=1)).table.metric == "packed_bytes:full"
    _, rows = sent(frame)
    assert rows["embed"]["weight_bytes_diff:small"] == 2048 - 8192
    assert set(marks(rows)) == {"blocks.2", "blocks.2.attn", "blocks.2.mlp", "blocks.2.norm"}


def test_names_that_differ_at_length_become_letters():
    names = ("resnet_adamw_float32_checkpointed", "resnet_adamw_bfloat16", "resnet_sgd", "vit")
    frame = side_by_side.align(dict.fromkeys(names, frames.normalized(samples.net())))
    summary = sent(frame)[0]["summary"]
    assert (summary["title"], summary["facts"][1]) == ("A vs B vs C vs D", f"B: {names[1]}")


@pytest.mark.parametrize(
    "frame",
    [
        samples.net().iloc[:0],
        samples.net().iloc[:1],
        samples.net()[["layer", "params"]],
        samples.net().set_index("layer"),
        samples.net().assign(weight_bytes=None),
        samples.tensors_of(samples.net()).iloc[:0],
        samples.comparison().query("model == 'small' and present"),
    ],
    ids=["empty", "root", "two columns", "indexed", "unknown", "no tensors", "one model"],
)
@pytest.mark.slow
def test_a_cut_down_frame_still_makes_a_report(frame):
    assert next(iter(sent(frame)[1])) == "(model)"
    assert "<table>" in to_html(frame)
