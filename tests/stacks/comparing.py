"""Sizes a model with its deep stacks shortened and in full, and compares all that is found."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pandas as pd

from nbsize.introspect.patching import do_nothing
from nbsize.options.declared import parse_options
from nbsize.run import passes
from nbsize.run.session import Session
from nbsize.tracer.stacks.shortening import Shortening
from nbsize.tracer.stacks.watching import Doubt


@dataclass
class Outcome:
    #: The traces that were expanded, and kept.
    shortened: int = 0
    #: Why each of the others that had left a block out was made again.
    doubts: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def full_traces():
    # A mock would keep its arguments, and with them the twin, which is slow to clean up after.
    return mock.patch.object(Shortening, "start", do_nothing)


@contextmanager
def counting():
    outcome = Outcome()

    def counted(name, backend_at):
        original = getattr(passes, name)

        def call(*args):
            shortening = args[backend_at].capture.shortening
            try:
                result = original(*args)
            except (Doubt, Exception) as error:
                if shortening.has_left_out:
                    (outcome.doubts if type(error) is Doubt else outcome.errors).append(str(error))
                raise
            outcome.shortened += result is not None and shortening.has_left_out
            return result

        return mock.patch.object(passes, name, call)

    with counted("run_workload", 3), counted("_as_pass", 2):
        yield outcome


def assert_same(model, *inputs, kwargs=None, **options):
    """The frames must be equal, and so must each event of each trace."""

    def size():
        return Session(model, inputs, kwargs).size(parse_options(options))

    with counting() as outcome:
        short = size()
    with full_traces():
        full = size()
    assert short.passes.traced.keys() == full.passes.traced.keys()
    for ours, theirs in zip(short.passes.traced.values(), full.passes.traced.values(), strict=True):
        for position, pair in enumerate(zip(ours.trace.events, theirs.trace.events, strict=False)):
            assert type(pair[0]) is type(pair[1]), (position, pair)
            assert pair[0] == pair[1], (position, pair)
        assert ours.trace == theirs.trace
        assert ours.unreached == theirs.unreached
        assert set(ours.recomputed) == set(theirs.recomputed)
    ours, theirs = short.frame(), full.frame()
    pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    assert ours.attrs == theirs.attrs
    return outcome
