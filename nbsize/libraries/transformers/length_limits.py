"""Moved. This file goes once nothing imports it."""

from nbsize.libraries.transformers.generating import longest_prompt

__all__ = ["longest_prompt"]
