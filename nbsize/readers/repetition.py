"""Moved. This file goes once nothing imports it."""

from nbsize.readers.tree import LISTS, outermost, repeated_blocks

__all__ = ["LISTS", "outermost", "repeated_blocks"]
