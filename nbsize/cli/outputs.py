"""What the command makes of a frame."""

import argparse
import importlib.util
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from nbsize.analysis.model_frames import layer_frame
from nbsize.cli.arguments import FORMATS
from nbsize.cli.overwriting import what_would_be_lost
from nbsize.output.files import replacing, writable_target
from nbsize.records import notes, schema
from nbsize.records.errors import unknown_choice
from nbsize.records.inventory import Inventory, LayerRecord
from nbsize.report import frames
from nbsize.report.names import guard_formulas

STDOUT = "-"


def requested_files(arguments: argparse.Namespace) -> dict[str, str]:
    return {kind: path for kind in FORMATS if (path := getattr(arguments, kind)) is not None}


def check(files: dict[str, str], arguments: argparse.Namespace) -> None:
    """Fail before the model is built, and before any file is written."""
    _check_views(arguments)
    if "parquet" in files and importlib.util.find_spec("pyarrow") is None:
        raise ValueError("--parquet needs pyarrow. Install nbsize's parquet extra.")
    if arguments.ncdu and shutil.which("ncdu") is None:
        raise FileNotFoundError("--ncdu needs ncdu, which is not on the PATH.")
    if arguments.ncdu and not sys.stdout.isatty():
        raise ValueError("--ncdu needs a terminal. For a file, use df.size_report.to_ncdu(path).")
    taken: dict[Path, str] = {}
    for kind, path in files.items():
        if path == STDOUT:
            continue
        expanded = Path(os.path.expanduser(path))
        resolved = writable_target(path)
        if lost := taken.get(resolved) or what_would_be_lost(expanded, arguments.target):
            raise ValueError(f"--{kind} {path} would overwrite {lost}.")
        if not _is_stream(path) and not os.access(resolved.parent, os.W_OK):
            raise PermissionError(f"Cannot write {path}: {resolved.parent} is read-only.")
        taken[resolved] = f"the {kind} output"


def _check_views(arguments: argparse.Namespace) -> None:
    if arguments.depth is not None or arguments.line_length is not None:
        # The summary makes its own checks, here on a model without layers.
        empty = layer_frame(Inventory([LayerRecord(schema.ROOT, None, None, 0)]))
        empty.size_report.summary(
            arguments.depth, line_length=arguments.line_length, print_fn=lambda line: None
        )
    columns = schema.TENSOR_COLUMNS if arguments.tensors else schema.LAYER_COLUMNS
    if arguments.by and not (
        (column := schema.describe(arguments.by, columns)) and column.additive
    ):
        amounts = [name for name, column in columns.items() if column.additive]
        raise unknown_choice("amount", arguments.by, amounts)


def emit(frame: pd.DataFrame, arguments: argparse.Namespace) -> None:
    """No file is written until all that depends on the frame has been checked."""
    files = requested_files(arguments)
    has_summary = not (arguments.ncdu or arguments.quiet or STDOUT in files.values())
    if has_summary and arguments.layer_range and files:
        frame.size_report.summary(layer_range=arguments.layer_range, print_fn=lambda line: None)
    if arguments.ncdu:
        frames.require_known(frame, [frames.metric(frame, arguments.by)], "--ncdu")
    # A frame has the budget of its own card already, and another card needs other figures.
    budget = arguments.memory if isinstance(arguments.memory, int) else None
    for path, data in [(path, _encoded(frame, kind, budget)) for kind, path in files.items()]:
        _write(path, data)
    if arguments.ncdu:
        _browse(frame, arguments.by)
    elif has_summary:
        _print_summary(frame, arguments)


def _is_stream(path: str) -> bool:
    """A pipe or a device, which cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _write(path: str, data: bytes) -> None:
    if path == STDOUT:
        sys.stdout.buffer.write(data)
    elif _is_stream(path):
        Path(path).write_bytes(data)
    else:
        with replacing(path) as scratch:
            scratch.write_bytes(data)


def _encoded(frame: pd.DataFrame, kind: str, budget: int | None) -> bytes:
    if kind == "parquet":
        return frame.to_parquet(index=False)
    if kind == "csv":
        # The writer quotes a cell that holds a character of the line ending, and a name may hold
        # a carriage return as well as a newline.
        text = guard_formulas(frame).to_csv(index=False, lineterminator="\r\n")
    elif kind == "json":
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
        text = json.dumps({"nbsize": notes.facts(frame), "rows": rows}, indent=1) + "\n"
    else:
        text = frame.size_report.to_html(memory=None if budget is None else f"{budget}B")
    return text.encode(errors="backslashreplace")


def _print_summary(frame: pd.DataFrame, arguments: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A layer's name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    frame.size_report.summary(
        arguments.depth,
        layer_range=arguments.layer_range,
        show_trainable=arguments.show_trainable,
        show_shapes=arguments.show_shapes,
        show_memory=arguments.show_memory,
        line_length=arguments.line_length,
    )


def _browse(frame: pd.DataFrame, by: str | None) -> None:
    with tempfile.TemporaryDirectory(prefix="nbsize-") as folder:
        export = Path(folder, "model.json")
        frame.size_report.to_ncdu(export, by=by)
        status = subprocess.run(["ncdu", "-f", str(export)], check=False).returncode
    if status:
        raise OSError(f"ncdu exited with status {status}.")
