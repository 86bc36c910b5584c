"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.models.recognition import check_spreadable
