"""Keras 3 models, on any backend. Keras is recognised without being imported."""
