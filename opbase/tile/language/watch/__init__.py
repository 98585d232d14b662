"""Watches a kernel's own Python for what one trace cannot stand for."""
