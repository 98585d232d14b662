"""How composite operators are made from ours, for every front end.

The functions take and give tensors, launch on the current device, and know no framework.
"""
