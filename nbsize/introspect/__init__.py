"""Looking inside tensors, modules and torch itself, without changing them."""
