"""Instructions with addresses, flags and source lines, and their prices."""
