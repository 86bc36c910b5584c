"""The arguments of one call of a model, and how to infer them from the model's first layers."""
