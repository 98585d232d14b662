"""The reference engine: every core on SimPy. Read kernel.py, core.py, memory.py, l2.py."""
