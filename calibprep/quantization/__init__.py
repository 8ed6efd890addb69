"""From a float ONNX model and its samples to a model with Q/DQ nodes."""
