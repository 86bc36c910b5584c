"""What one training or inference step does. The same code runs on fake and on real tensors."""
