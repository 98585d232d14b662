"""Where the tensors of PyTorch lie: on the device, on their way there, or on the host."""
