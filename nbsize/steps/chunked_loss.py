"""Moved. This file goes once its importers have followed."""
# ruff: noqa: F401

from nbsize.steps.loss import CHUNKS_HAD_NO_EFFECT as NO_EFFECT
from nbsize.steps.loss import is_plain_cross_entropy, language_models_in
