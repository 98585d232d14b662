"""Random numbers that depend on the seed and the position alone."""
