"""The values of phantoms, which are computed only when the traced code asks for them."""
