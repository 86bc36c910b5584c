"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.models.model_set import other_models
