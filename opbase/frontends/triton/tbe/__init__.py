"""Stands in for the package of CANN that kernels' wrappers ask for the sizes of buffers."""
