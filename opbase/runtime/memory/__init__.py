"""Buffers, tensors, and the allocator behind them."""
