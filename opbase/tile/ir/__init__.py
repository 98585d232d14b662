"""A kernel as plain data, and the one walker that interprets it."""
