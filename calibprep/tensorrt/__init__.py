"""TensorRT's calibration caches, their checks, and the calibrator."""
