"""Every column nbsize produces, declared once.

A declaration says what a column means and where it shows: in a comparison, a sweep, the text
summary, the explorer. All of those read this file, and so does the column reference in the docs.
A new column needs its declaration here and the code that fills it, and nothing else.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
import pandas as pd

from nbsize.records import colours

ROOT = "(model)"
INPUT = "(input)"
LOSS = "(loss)"

#: Joins several layer names, dtypes or shapes in one cell.
LIST_SEPARATOR = ", "
#: Joins the output shapes of calls that disagree.
CALL_SEPARATOR = " | "

#: Joins sentences that are read back one by one. A line break would not survive every editor.
_SENTENCE_SEPARATOR = " // "

DTYPE_PREFIX = "bytes_"

#: Matches one shape as ``shape_text`` writes it.
SHAPE_PATTERN = re.compile(r"\([\d, ]*\)")

_PANDAS_DTYPES: dict[str, Any] = {
    name: pd.api.types.pandas_dtype(name) for name in ("string", "Int64", "Float64", "bool")
}

Unit = Literal["text", "count", "bytes", "MB", "bits", "ratio", "flag", "flops"]
_DTYPES = {"text": "string", "count": "Int64", "bytes": "Int64", "flag": "bool"}


@dataclass(frozen=True)
class Column:
    name: str
    #: Its header in the explorer.
    label: str
    unit: Unit
    meaning: str
    #: Whether rows aggregate by their sum. The other columns describe a row.
    additive: bool
    #: Whether a compare frame has it. An additive one gets a difference and a ratio too.
    compared: bool = False
    #: Whether a sweep has its total.
    swept: bool = False
    #: The explorer shows those with a priority by default, and drops the highest when narrow.
    priority: int | None = None
    #: With one, the text summary has a line for the total, unless that is 0 or unknown.
    summary_label: str | None = None
    #: For a chart's title, where ``label`` is too terse.
    chart_label: str | None = None
    #: For a column that adds up the bytes of a layer's tensors, the roles of those tensors.
    roles: tuple[str, ...] = ()
    #: For a category of live memory, the colour of its part of a stack.
    colour: str = colours.GREY

    @property
    def dtype(self) -> str:
        return _DTYPES.get(self.unit, "Float64")


class _Uses(TypedDict, total=False):
    """The optional fields of ``Column``, so that the helpers below are type-checked."""

    compared: bool
    swept: bool
    priority: int
    summary_label: str
    chart_label: str
    roles: tuple[str, ...]
    colour: str


def _text(name: str, label: str, meaning: str, **uses: Unpack[_Uses]) -> Column:
    return Column(name, label, "text", meaning, additive=False, **uses)


def _count(
    name: str, label: str, meaning: str, *, additive: bool = True, **uses: Unpack[_Uses]
) -> Column:
    return Column(name, label, "count", meaning, additive, **uses)


def _bytes(name: str, label: str, meaning: str, **uses: Unpack[_Uses]) -> Column:
    return Column(name, label, "bytes", meaning, additive=True, **uses)


def _flops(name: str, label: str, meaning: str) -> Column:
    """They are stored as floats, since a large model's sum can pass 2^63."""
    return Column(name, label, "flops", meaning, additive=True, compared=True, swept=True)


def _by_name(*columns: Column) -> dict[str, Column]:
    return {column.name: column for column in columns}


_PLACE = (
    _text("layer", "Layer", "Dotted path, as in `named_modules()`. The root is `(model)`."),
    _text("type", "Type", "The layer's class name.", priority=6),
    _text("parent", "Parent", "The layer that contains it."),
    _count("depth", "Depth", "Levels below the root.", additive=False),
)
_PARAMS = (
    _count(
        "params",
        "Params",
        "Logical parameter elements. Packed weights count as the weights they stand for; "
        "scales do not count.",
        compared=True,
        swept=True,
        priority=2,
    ),
    _count("trainable_params", "Trainable", "Those of `params` that require grad.", compared=True),
)

#: Columns that need no forward pass. A `bytes_<dtype>` column per dtype follows `weight_bytes`.
WEIGHT_COLUMNS = _by_name(
    *_PLACE,
    _count(
        "rows_inside",
        "Rows inside",
        "How many rows lie under it. A frame that lacks some of them is only part of a model.",
        additive=False,
    ),
    _text(
        "dtype", "Dtype", "Storage dtypes of its parameters, else of its buffers.", compared=True
    ),
    _text("device", "Device", "Where its tensors are now."),
    _text(
        "weight_shape", "Weight shape", "Logical shape of its weight, or of the first of several."
    ),
    _text("bias_shape", "Bias shape", "Shape of its bias, or of the first of several."),
    _text("shared_with", "Shared with", "The layers that own memory it also uses."),
    *_PARAMS,
    _bytes("param_bytes", "Param memory", "Memory held by its parameters.", roles=("parameter",)),
    _bytes("buffer_bytes", "Buffers", "Memory held by its buffers.", roles=("buffer",)),
    _bytes(
        "weight_bytes",
        "Weights",
        "Parameters plus buffers, quantization state included. For a meta model, once loaded.",
        roles=("parameter", "buffer"),
        compared=True,
        swept=True,
        priority=0,
    ),
    _bytes(
        "other_bytes",
        "Other",
        "Other tensors it holds now: plain attributes and `.grad`.",
        roles=("gradient", "attribute"),
        summary_label="Other tensors",
    ),
    Column(
        "bits",
        "Bits",
        "bits",
        "Nominal width of its weights. For GGUF it includes the scales.",
        additive=False,
        compared=True,
    ),
    _bytes(
        "packed_bytes",
        "Packed",
        "Size with weights packed at `bits`, plus biases, scales and zero points. "
        "Equals `weight_bytes` for an unquantized layer. Not a file size.",
        compared=True,
        chart_label="Packed size",
    ),
    _bytes("scale_bytes", "Scales", "The part of `packed_bytes` that is scales and zero points."),
)

#: From the inference pass, or from the training forward where no inference pass ran.
FORWARD_COLUMNS = _by_name(
    _count("calls", "Calls", "Times it was called in one forward pass.", additive=False),
    _text("inputs", "Inputs", "The layers whose outputs it reads."),
    _text("output_shape", "Output shape", "Shapes it returns; a bar separates calls that differ."),
    _count("output_elements", "Output elements", "The elements behind `output_bytes`."),
    _bytes(
        "output_bytes",
        "Output",
        "Logical size of what a leaf returns, over all calls. On `(input)`, the inputs.",
    ),
    _bytes(
        "activation_bytes",
        "Activations",
        "New memory its own ops allocate in forward. Views and in-place ops add none.",
        compared=True,
        swept=True,
        priority=3,
        summary_label="Activations in forward",
    ),
    Column("activation_mb", "Activations (MB)", "MB", "`activation_bytes` / 10^6.", additive=True),
    _flops(
        "flops",
        "FLOPs",
        "Operations of its own matrix products, convolutions and attention in forward, at two for "
        "each multiply-add.",
    ),
)

INFERENCE_COLUMNS = _by_name(
    _bytes(
        "kv_cache_bytes",
        "KV cache",
        "Its part of the cache that a decoder returns.",
        compared=True,
        swept=True,
        summary_label="KV cache",
    ),
    _bytes("inference_bytes", "Inference sum", "Weights plus activations. A sum, not a peak."),
    _bytes(
        "inference_peak_bytes",
        "Inference peak",
        "What it has alive at the inference peak.",
        compared=True,
        priority=7,
    ),
    _text("inference_peak_phase", "Inference peak: phase", "On the root, where that peak falls."),
    _bytes(
        "inference_peak_activation_bytes",
        "Inference peak: activations",
        "The part of `inference_peak_bytes` that is results of ops.",
    ),
    _bytes(
        "inference_peak_temporary_bytes",
        "Inference peak: temporaries",
        "The part of `inference_peak_bytes` that is a kernel's scratch memory.",
    ),
)

TRAINING_COLUMNS = _by_name(
    _bytes(
        "saved_bytes",
        "Saved",
        "Memory it allocated that autograd keeps for backward, autocast's weight copies included.",
        compared=True,
        swept=True,
        summary_label="Saved for backward",
        chart_label="Saved for backward",
    ),
    _bytes(
        "grad_bytes",
        "Gradients",
        "Gradients of its parameters.",
        compared=True,
        swept=True,
        summary_label="Gradients",
    ),
    _bytes(
        "optimizer_bytes",
        "Optimizer",
        "Optimizer state of its parameters.",
        roles=("optimizer",),
        compared=True,
        swept=True,
        summary_label="Optimizer state",
    ),
    _bytes(
        "train_bytes",
        "Training sum",
        "Weights, saved, gradients and optimizer state. A sum, not a peak.",
    ),
    _bytes(
        "train_peak_bytes",
        "Training peak",
        "What it has alive at the training peak.",
        compared=True,
        priority=4,
    ),
    _text("train_peak_phase", "Training peak: phase", "On the root, where that peak falls."),
    _bytes(
        "train_peak_activation_bytes",
        "Training peak: activations",
        "The part of `train_peak_bytes` allocated by forward or by the loss.",
    ),
    _bytes(
        "train_peak_grad_bytes",
        "Training peak: gradients",
        "The part of `train_peak_bytes` that is gradients of parameters.",
    ),
    _bytes(
        "train_peak_temporary_bytes",
        "Training peak: temporaries",
        "The part of `train_peak_bytes` that is working memory of backward, the optimizer "
        "or a kernel.",
    ),
    _flops(
        "train_flops",
        "Training FLOPs",
        "As `flops`, for a whole step on one batch: forward, the loss, backward with what it "
        "recomputes, and the optimizer.",
    ),
)


#: From the training step, or from inference where only that leaks.
GROWTH_COLUMNS = _by_name(
    _bytes(
        "growth_bytes",
        "Growth",
        "What each further step leaves behind, on the layer that holds it. Above 0 means a leak.",
        swept=True,
        summary_label="Left behind by each step",
    )
)


def _cuda_columns(prefix: str, label: str) -> tuple[Column, ...]:
    return (
        _bytes(f"{prefix}_workspace_bytes", f"{label}: workspaces", "cuBLAS workspaces."),
        _bytes(
            f"{prefix}_slack_bytes",
            f"{label}: allocator slack",
            "What rounding and fragmentation add to the peak, even when memory is short.",
        ),
        _bytes(
            f"{prefix}_cached_bytes",
            f"{label}: allocator cache",
            "What the allocator reserves besides, and would give back if memory were short.",
        ),
    )


#: Present with ``device="cuda"``. The amounts belong to no layer, so they stand on the root.
CUDA_COLUMNS = _by_name(
    *_cuda_columns("inference", "Inference"), *_cuda_columns("train", "Training")
)

#: Present with those.
CARD_COLUMNS = _by_name(
    _bytes("context_bytes", "CUDA context", "The card's allowance for the CUDA context."),
    _bytes("nccl_bytes", "NCCL", "Several ranks only: the allowance for NCCL's own memory."),
    _bytes(
        "host_peak_bytes",
        "Host peak",
        "What it has in host memory when that is at its highest, in the pass that takes more.",
        swept=True,
    ),
)

_CARD = _text("card", "Card", "What it was traced for: a card's name, `cuda` or `cpu`.")
_PREMISES = _text(
    "premises", "Premises", "What nbsize chose about the job, such as a made-up batch size."
)
_MARGIN = "All that could be missing from what is required. `<NA>` if that has no bound."
_PASSES = (("inference", "Inference"), ("train", "Training"))

#: What a verdict needs beyond the peaks, as columns so that CSV keeps it. They stand on the root.
MARGIN_COLUMNS = _by_name(
    _CARD,
    _text("main_pass", "Main pass", "The pass that `fits()` is about: `train` or `inference`."),
    *(_bytes(f"{name}_margin_bytes", f"{label}: margin", _MARGIN) for name, label in _PASSES),
    *(
        _text(f"{name}_doubts", f"{label}: doubts", f"What `{name}_margin_bytes` is for.")
        for name, label in _PASSES
    ),
    _text("leaks", "Leaks", "The passes that leave `growth_bytes` behind."),
    _PREMISES,
)

#: Present where the model is spread over several ranks.
RANK_COLUMNS = _by_name(
    *(
        _bytes(
            f"{prefix}_peak_communication_bytes",
            f"{label} peak: communication",
            f"The part of `{prefix}_peak_bytes` that is gathered weights and collectives' buffers.",
        )
        for prefix, label in (("inference", "Inference"), ("train", "Training"))
    )
)

LAYER_COLUMNS = (
    WEIGHT_COLUMNS
    | FORWARD_COLUMNS
    | INFERENCE_COLUMNS
    | TRAINING_COLUMNS
    | GROWTH_COLUMNS
    | CUDA_COLUMNS
    | CARD_COLUMNS
    | MARGIN_COLUMNS
    | RANK_COLUMNS
)

TENSOR_COLUMNS = _by_name(
    _text("tensor", "Tensor", "Dotted path of the tensor."),
    *_PLACE,
    _text(
        "role",
        "Role",
        "`parameter`, `buffer`, `gradient`, `attribute`, or `optimizer` for a checkpoint's "
        "optimizer state.",
        priority=5,
    ),
    _text("shape", "Shape", "Shape as stored."),
    _text("dtype", "Dtype", "Storage dtype."),
    _text("device", "Device", "Where it is now."),
    _text("shared_with", "Shared with", "The tensor that owns memory it also uses."),
    *_PARAMS,
    _bytes("bytes", "Memory", "Memory it holds, less what an earlier tensor owns.", priority=1),
)

#: Only a model that is spread over several ranks has this kind of memory, and this column.
COMMUNICATION = "communication_bytes"
#: Only the timeline of a real run's snapshot has this one.
UNCLASSIFIED = "unclassified_bytes"

#: The kinds of live memory.
CATEGORY_COLUMNS = _by_name(
    _bytes(
        "weight_bytes",
        "Weights",
        "Parameters, buffers and tensors held as attributes.",
        colour=colours.BLUE,
    ),
    _bytes("input_bytes", "Inputs", "The inputs.", colour=colours.YELLOW),
    _bytes(
        "activation_bytes",
        "Activations",
        "Results of ops in forward and in the loss.",
        colour=colours.ORANGE,
    ),
    _bytes("grad_bytes", "Gradients", "Gradients of parameters.", colour=colours.GREEN),
    _bytes("optimizer_bytes", "Optimizer state", "The optimizer's state.", colour=colours.PURPLE),
    _bytes(
        "temporary_bytes",
        "Temporaries",
        "Working memory of backward, the optimizer or a kernel.",
        colour=colours.SKY,
    ),
    _bytes(
        COMMUNICATION,
        "Communication",
        "Several ranks only: gathered weights, and the buffers of collectives.",
        colour=colours.OLIVE,
    ),
    _bytes(
        UNCLASSIFIED,
        "Unclassified",
        "Snapshots only: memory whose category is not known.",
        colour=colours.SLATE,
    ),
)

_SOURCE = _text(
    "source",
    "Source",
    "`package/file.py:line`, or the path inside the project, of the innermost frame outside torch "
    "and nbsize. In backward, the forward's.",
)

TIMELINE_COLUMNS = _by_name(
    _count("step", "Step", "Position among the ops that allocate, from 0.", additive=False),
    _text(
        "phase",
        "Phase",
        "`start`, `forward`, `loss`, `backward`, `optimizer` or `end`. In generation, `prefill` "
        "and `decode`.",
    ),
    _text("layer", "Layer", "The layer the op ran for."),
    _text("op", "Op", "The operator's name."),
    _SOURCE,
    *CATEGORY_COLUMNS.values(),
    _bytes("live_bytes", "Live", "All memory alive while the op runs."),
    _bytes(
        "overhead_bytes",
        "Overhead",
        "What a budget must hold beyond the highest `live_bytes`. It is the same in every row.",
    ),
    _bytes(
        "margin_bytes",
        "Margin",
        "The part of `overhead_bytes` that is the verdict's margin. `<NA>` if that has no bound.",
    ),
    _bytes("growth_bytes", "Growth", "What each further step leaves behind, in every row."),
    _CARD,
    _text("doubts", "Doubts", "In the first row, what `margin_bytes` is for."),
    _PREMISES,
)

ALLOCATION_COLUMNS = _by_name(
    _bytes("bytes", "Memory", "Its size. The rows add up to the peak."),
    _text(
        "category",
        "Category",
        "`weight`, `input`, `activation`, `grad`, `optimizer`, `temporary` or `communication`.",
    ),
    _text("layer", "Layer", "The layer that it belongs to."),
    _text("op", "Op", "The operator that made it."),
    _text("phase", "Phase", "When it was made. The phases are those of the timeline."),
    _text("shape", "Shape", "The shape of the tensor that it was made for."),
    _text("dtype", "Dtype", "That tensor's dtype."),
    _SOURCE,
)

#: Every allocation of a pass, from which follows what is alive at any step of its timeline.
LIFETIME_COLUMNS = ALLOCATION_COLUMNS | _by_name(
    _count("first_step", "First step", "The first `step` at which it is alive.", additive=False),
    _count("last_step", "Last step", "The last `step` at which it is alive.", additive=False),
)

PEAK_COLUMNS = _by_name(
    *(column for column in CATEGORY_COLUMNS.values() if column.name != UNCLASSIFIED),
    _bytes("peak_bytes", "Peak", "The sum of the parts above: tensor memory at its highest."),
    _bytes("workspace_bytes", "Workspaces", "CUDA only: cuBLAS workspaces."),
    _bytes(
        "reserved_bytes",
        "Reserved",
        "CUDA only: what the allocator reserves on a GPU with room to spare.",
    ),
    _bytes("context_bytes", "Context", "CUDA only: the allowance for the CUDA context."),
    _bytes("nccl_bytes", "NCCL", "Several GPUs only: the allowance for NCCL's own memory."),
    _bytes(
        "required_bytes",
        "Required",
        "What the device must have free. On a CPU, the peak. On CUDA, the context and NCCL plus "
        "the least that the allocator must reserve, which can be under `reserved_bytes`.",
    ),
)

_OUTCOME = _text("outcome", "Outcome", "`fits`, `may fit`, `does not fit`, `leaks` or `unknown`.")
_SPARE = _bytes(
    "spare_bytes", "Spare", "The budget less those two. Negative if there is no room for both."
)

VERDICT_COLUMNS = _by_name(
    _OUTCOME,
    _bytes("required_bytes", "Required", "What the device must have free, as in `peak()`."),
    _bytes("margin_bytes", "Margin", _MARGIN),
    _SPARE,
    _text("phase", "Phase", "Where the peak falls."),
    _text("reason", "Reason", "The outcome in words, with what it rests on."),
)

#: All that the verdicts on one job rest on.
NEED_COLUMNS = _by_name(
    _bytes("inference_required_bytes", "Inference needs", "`required_bytes` for inference."),
    _bytes("train_required_bytes", "Training needs", "`required_bytes` for training."),
    *(LAYER_COLUMNS[f"{name}_peak_phase"] for name, _ in _PASSES),
    *GROWTH_COLUMNS.values(),
    *MARGIN_COLUMNS.values(),
)

#: A sweep has one column per option it varied, then these.
SWEEP_COLUMNS = _by_name(
    *(column for column in LAYER_COLUMNS.values() if column.swept),
    _bytes("inference_peak_bytes", "Inference peak", "Tensor memory at the inference peak."),
    _bytes("train_peak_bytes", "Training peak", "Tensor memory at the training peak."),
    *NEED_COLUMNS.values(),
    _text("reason", "Reason", "Why figures in this row are missing."),
)

#: The columns of a layer frame that a compare frame only sets side by side.
COMPARED_DESCRIPTIONS = [
    name for name, column in LAYER_COLUMNS.items() if column.compared and not column.additive
]
#: Those that it also measures against the first model. The peaks come last, as in a sweep.
COMPARED_AMOUNTS = sorted(
    (name for name, column in LAYER_COLUMNS.items() if column.compared and column.additive),
    key=lambda name: name.endswith("_peak_bytes"),
)


def _against_first_model(name: str) -> tuple[Column, Column]:
    amount = LAYER_COLUMNS[name]
    diff = f"`{name}` less that of the same layer in the first model."
    ratio = f"`{name}` over that of the same layer in the first model; unknown where that is 0."
    return (
        Column(f"{name}_diff", f"{amount.label}: difference", amount.unit, diff, additive=True),
        Column(f"{name}_ratio", f"{amount.label}: ratio", "ratio", ratio, additive=False),
    )


#: What a compare frame has beyond its part of ``LAYER_COLUMNS``.
COMPARE_COLUMNS = _by_name(
    _text("model", "Model", "The name the model was given."),
    Column(
        "present",
        "Present",
        "flag",
        "Whether the model has this layer. If not, its amounts are 0.",
        additive=False,
    ),
    *(column for name in COMPARED_AMOUNTS for column in _against_first_model(name)),
    # These stand on each model's root, and are about the whole model whichever rows are kept.
    *(replace(column, additive=False) for column in NEED_COLUMNS.values()),
)

ADVICE_COLUMNS = _by_name(
    _text("change", "Change", "What to change, in words."),
    _text("options", "Options", "As JSON, the options of `frame` to lay over those of the call."),
    _bytes("required_bytes", "Required", "What the device must then have free, on each rank."),
    _bytes("margin_bytes", "Margin", _MARGIN),
    _SPARE,
    _OUTCOME,
    Column(
        "extra_flops",
        "Extra FLOPs",
        "ratio",
        "The fraction by which the work for each sample grows.",
        additive=False,
    ),
    _text("effect", "Effect", "On the result: `none`, `numerics` or `training`."),
    _text("code", "Code", "What to change in one's own script."),
    VERDICT_COLUMNS["reason"],
)

MEASURE_COLUMNS = _by_name(
    _bytes("predicted_bytes", "Predicted", "The predicted peak, with workspaces on CUDA."),
    _bytes("measured_bytes", "Measured", "The peak that the real allocator reached."),
    Column("ratio", "Ratio", "ratio", "Predicted over measured.", additive=False),
    _bytes("predicted_reserved_bytes", "Predicted reserved", "CUDA only: `reserved_bytes`."),
    _bytes("measured_reserved_bytes", "Measured reserved", "CUDA only: the most really reserved."),
)


def dtype_column(dtype: str) -> Column:
    meaning = f"The part of `weight_bytes` stored as {dtype}."
    return _bytes(DTYPE_PREFIX + dtype, dtype, meaning)


def describe(name: str, columns: Mapping[str, Column] = LAYER_COLUMNS) -> Column | None:
    """The declaration of a column, or None for one that a user added."""
    if name in columns:
        return columns[name]
    # A user's `bytes_per_param` names no dtype, and must not be summed.
    if name.startswith(DTYPE_PREFIX) and "per_" not in name:
        return dtype_column(name.removeprefix(DTYPE_PREFIX))
    return None


def build_frame(values: Mapping[str, Sequence[Any]], columns: Mapping[str, Column]) -> pd.DataFrame:
    """A frame with the declared dtypes, in which None has become ``<NA>``."""
    arrays = {}
    for name, cells in values.items():
        column = describe(name, columns)
        arrays[name] = _array(cells, column.dtype) if column else cells
    return pd.DataFrame(arrays, copy=False)


def _array(cells: Sequence[Any], dtype: str) -> Any:
    # Most columns are whole integers or wholly unknown, and pandas is slow to find that out.
    if dtype == "Int64" and isinstance(cells, list):
        kinds = set(map(type, cells))
        if kinds == {int}:
            return pd.arrays.IntegerArray(np.array(cells, np.int64), np.zeros(len(cells), bool))
        if kinds == {type(None)}:
            return pd.arrays.IntegerArray(np.zeros(len(cells), np.int64), np.ones(len(cells), bool))
    return pd.array(cells, dtype=_PANDAS_DTYPES[dtype])


def shape_text(shape: Iterable[int]) -> str:
    """Shapes are strings such as ``(32, 3)``, because tuples do not survive parquet."""
    return str(tuple(shape))


def first_shape(cell: object) -> tuple[int, ...] | None:
    """Reads ``shape_text`` back: the first shape in a cell such as ``(1, 3), (2, 4)``, if any."""
    match = SHAPE_PATTERN.match(cell) if isinstance(cell, str) else None
    if match is None:
        return None
    return tuple(int(size) for size in re.findall(r"\d+", match[0]))


def abridged(texts: Iterable[str], most: int = 3, separator: str = LIST_SEPARATOR) -> str:
    """The first ``most`` texts, then ``...`` if there are more."""
    items = list(texts)
    if len(items) > most:
        items = [*items[:most], "..."]
    return separator.join(items)


def join_sentences(sentences: Iterable[str]) -> str | None:
    return _SENTENCE_SEPARATOR.join(sentences) or None


def split_sentences(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, cell.split(_SENTENCE_SEPARATOR)))


def in_stack_order(categories: Iterable[str]) -> list[str]:
    """For a timeline. What stays flat goes at the bottom, so as not to ride on the others."""
    steady = ("overhead_bytes", UNCLASSIFIED, "weight_bytes", "input_bytes", "optimizer_bytes")
    return sorted(categories, key=lambda name: name not in steady)


def categories_in(names: Container[str]) -> dict[str, Column]:
    """The kinds of live memory of a timeline or a peak that has these columns."""
    return {
        name: column
        for name, column in CATEGORY_COLUMNS.items()
        if name not in (COMMUNICATION, UNCLASSIFIED) or name in names
    }


def counted_kinds(kinds: Iterable[object]) -> str:
    """``12 Block, 1 Head``: how many there are of each, commonest first."""
    return abridged(f"{count} {kind}" for kind, count in Counter(kinds).most_common())
