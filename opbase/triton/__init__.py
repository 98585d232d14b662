"""`import opbase.triton` makes `kernel[grid](...)` launch on the current `ob.Device`."""

from opbase.frontends.triton import install

install()
