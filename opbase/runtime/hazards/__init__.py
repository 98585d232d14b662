"""Happens-before order, the accesses that depend on each other, and races."""
