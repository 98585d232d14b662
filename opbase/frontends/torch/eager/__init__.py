"""The way from PyTorch's dispatcher to launches, one operator at a time."""
