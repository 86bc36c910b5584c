"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.steps.optimizers import regroup
