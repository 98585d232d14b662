"""The operators that are more than an entry of the aten table."""
