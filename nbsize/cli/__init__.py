"""The ``nbsize`` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

import nbsize
from nbsize.cli import outputs
from nbsize.cli.arguments import parse_arguments, trace_options
from nbsize.cli.targets import load_target
from nbsize.records.errors import one_line
from nbsize.report.names import printable

__all__ = ["main"]

_INTERRUPTED = 130
#: What nbsize raises for bad input, with a message that needs no class name in front.
_EXPECTED = (ValueError, TypeError, OSError, ImportError, nbsize.TraceError)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 after an error. Bad usage exits with 2."""
    arguments = parse_arguments(argv)
    try:
        _run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if arguments.traceback:
            raise
        message = " ".join(str(error).split()) if isinstance(error, _EXPECTED) else one_line(error)
        print(f"nbsize: error: {printable(message)}", file=sys.stderr)
        return 1
    return 0


def _run(arguments: argparse.Namespace) -> None:
    files = outputs.requested_files(arguments)
    outputs.check(files, arguments)
    make_frame = nbsize.tensors if arguments.tensors else nbsize.frame
    # What a model prints must not end up in a CSV on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        options = trace_options(arguments)
        target = load_target(arguments.target, meta=arguments.meta, is_traced=bool(options))
        frame = make_frame(target, **options)
    for kind, path in files.items():
        outputs.write(frame, kind, path)
    if arguments.ncdu:
        outputs.browse(frame, arguments.by)
    elif not arguments.quiet and outputs.STDOUT not in files.values():
        outputs.print_summary(frame, arguments)
