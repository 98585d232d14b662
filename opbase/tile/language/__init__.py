"""The calls that a kernel is written in. Tracing them builds the IR."""
