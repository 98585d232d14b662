"""What a layer is made of. A part has its sizes, its weights, its caches and its forward pass."""
