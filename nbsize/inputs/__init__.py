"""Choosing the inputs to trace a model with: those given, or candidates to try in turn."""
