"""Moved. This file goes once nothing imports it."""

from nbsize.libraries.transformers.pretrained import checkpointing_switch_name as switch_name
from nbsize.libraries.transformers.pretrained import has_checkpointing_on as is_on

__all__ = ["is_on", "switch_name"]
