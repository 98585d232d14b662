"""Gradients and optimisers. Those of attention, convolution and pooling are beside them."""
