"""What one training or inference step does, whether on phantoms or on real memory."""
