"""Keeps a few cases of a parametrized test in ``make test``, and marks the others as slow."""

import pytest


def quick_first(count, names, cases, **settings):
    """Like ``pytest.mark.parametrize``, but all cases after the first ``count`` are slow."""
    marked = [
        pytest.param(
            *([case] if isinstance(names, str) else case),
            marks=[pytest.mark.slow] if index >= count else [],
        )
        for index, case in enumerate(cases)
    ]
    return pytest.mark.parametrize(names, marked, **settings)
