"""Collectives, and matrix products that overlap with them."""
