"""What the layers of each quantization library hold, and what they would pack to."""
