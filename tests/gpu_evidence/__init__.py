"""Measurements from real GPUs, rebuilt for nbsize to predict. See docs/reference/gpu-evidence.md.

This file imports nothing, because the recorder must run where nbsize is not installed.
"""
