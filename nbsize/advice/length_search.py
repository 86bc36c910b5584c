"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.advice.fitting import longest_input, sequence_input, sequence_length_of, with_a_length
