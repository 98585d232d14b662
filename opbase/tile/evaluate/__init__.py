"""Computes a kernel's values with NumPy."""
