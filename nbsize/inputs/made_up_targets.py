"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.inputs.targets import MissingTargets as Wanted
from nbsize.inputs.targets import may_be_broadcast, with_targets
from nbsize.inputs.targets import missing_targets as wanted_by
