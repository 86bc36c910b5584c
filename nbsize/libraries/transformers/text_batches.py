"""Moved. This file goes once nothing imports it."""

from nbsize.libraries.transformers.config_inputs import as_collated

__all__ = ["as_collated"]
