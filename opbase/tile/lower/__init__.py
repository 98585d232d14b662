"""Turns a kernel into a hardware program, for its time."""
