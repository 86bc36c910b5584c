"""The private parts of torch that ``tracer/stacks/`` needs."""
