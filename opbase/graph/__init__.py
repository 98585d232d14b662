"""Scheduling, fusion and memory planning over graphs of launches."""
