"""A model file: its inputs, outputs, metadata and graph."""
