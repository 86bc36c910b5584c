"""Moved. This file goes once nothing imports it."""

from nbsize.options.parsers import describe_lora, describe_quantize

__all__ = ["describe_lora", "describe_quantize"]
