"""Sweeps and tuning: running them with progress shown, and writing what they find."""
