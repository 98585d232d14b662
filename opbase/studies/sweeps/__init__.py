"""Runs over a grid of settings, which resume after an interruption."""
