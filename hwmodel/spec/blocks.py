"""The granules of on-chip memory, which all of these chips share."""

BLOCK_BYTES = 32  # what buffers are addressed in, and the width of a fractal
FRACTAL_ROWS = 16
