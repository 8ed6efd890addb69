"""Finds the images that would spoil a calibration."""
