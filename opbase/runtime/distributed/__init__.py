"""Several devices on one clock, and the collectives among them."""
