"""From Triton's IR to tile instructions, as the Ascend compiler maps one to the other."""

from opbase.frontends.triton.translate import (  # noqa: F401
    control,
    dot,
    elementwise,
    extensions,
    memory,
    pointers,
    reductions,
    shapes,
)
