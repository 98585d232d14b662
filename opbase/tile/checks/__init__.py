"""The sanitiser of kernels: capacity, bounds, flags and races."""
