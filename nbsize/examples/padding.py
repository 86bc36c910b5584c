"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.examples.example import needs_padding, padding_mask
