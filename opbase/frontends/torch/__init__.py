"""PyTorch's `npu` device. Nothing here is imported unless the program uses PyTorch."""
