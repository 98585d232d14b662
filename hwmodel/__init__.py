"""A model of an Ascend chip in bytes, cycles and instructions. It knows no tensors or operators."""
