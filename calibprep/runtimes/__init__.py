"""What gives a model's outputs for a batch."""
