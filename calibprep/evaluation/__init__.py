"""Says what an INT8 model has lost against its float model."""
