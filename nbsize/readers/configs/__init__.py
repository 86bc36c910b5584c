"""Models that are only described: by a config, a model's folder or a name on the hub."""
