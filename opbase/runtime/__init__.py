"""The runtime: devices, memory, tensors, streams, operators and their launches."""
