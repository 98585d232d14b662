"""Fits a chip's physical parameters to measurements."""
