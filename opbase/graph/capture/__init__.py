"""Graph mode, step by step: record the launches, optimise them, and play them."""
