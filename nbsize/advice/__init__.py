"""Searches for what fits in memory: the largest batch or length, and the cheapest changes."""
