"""Happens-before order, and the races and stale reads that it reveals."""
