"""A chip as data: units, buffers, routes, types and speeds."""
