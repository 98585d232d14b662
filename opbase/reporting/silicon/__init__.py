"""Predictions beside measurements: replay, calibration and accuracy."""
