"""The arguments of one call of a model: their record, their length, and inferring them."""
