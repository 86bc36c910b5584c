"""The ``nbsize`` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

import pandas as pd

import nbsize
from nbsize.cli import outputs
from nbsize.cli.arguments import parse_arguments, trace_options
from nbsize.cli.targets import load_target
from nbsize.hardware.device import Hardware
from nbsize.records.errors import one_line
from nbsize.report import fit, frames
from nbsize.report.names import printable

__all__ = ["main"]

_DOES_NOT_FIT = 3
_INTERRUPTED = 130
#: What nbsize raises for bad input, with a message that needs no class name in front.
_EXPECTED = (ValueError, TypeError, OSError, ImportError, nbsize.TraceError)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for an error, or 3 if ``--memory`` is not enough."""
    arguments = parse_arguments(argv)
    status, verdict = 0, ""
    try:
        frame = _size(arguments)
        # Judged before any output, so that a closed pipe cannot turn a failure into status 0.
        status, verdict = _judge(frame, arguments)
        outputs.emit(frame, arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The pipe was closed, as by `head`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if arguments.traceback:
            raise
        message = " ".join(str(error).split()) if isinstance(error, _EXPECTED) else one_line(error)
        print(f"nbsize: error: {printable(message)}", file=sys.stderr)
        return 1
    if verdict:
        print(f"nbsize: {printable(verdict)}", file=sys.stderr)
    return status


def _size(arguments: argparse.Namespace) -> pd.DataFrame:
    outputs.check(arguments)
    # What a model prints must not end up in a CSV on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        options = trace_options(arguments)
        if arguments.memory is not None:
            # A verdict needs a trace, so a model's folder is built from its config.
            options.setdefault("mode", "both")
        target = load_target(arguments.target, meta=arguments.meta, options=options)
        if arguments.tensors:
            return nbsize.tensors(target, **options)
        return nbsize.frame(target, **options)


def _judge(frame: pd.DataFrame, arguments: argparse.Namespace) -> tuple[int, str]:
    """The exit status, and what to say of it."""
    if (memory := arguments.memory) is None:
        return 0, ""
    budget = memory.name if isinstance(memory, Hardware) else f"{memory}B"
    verdict, reason = fit.decide(frames.normalized(frame), budget, None)
    return 0 if verdict.fits else _DOES_NOT_FIT, reason
