"""Traces four blocks of a deep stack, and gives the trace that all of them would have given.

``docs/reference/deep-stacks.md`` explains the method and what it checks.
"""
