"""Collectives, and matmuls that overlap with them."""
