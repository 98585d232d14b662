"""im2col: the windows of an image become the rows of a matrix, on the way from L1 to L0."""

from typing import NamedTuple

from hwmodel.program.instructions import route_pipe
from hwmodel.spec.chip import RouteName
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import Compute
from opbase.tile.language.buffers import L0A, L0B, Space, new_buffer
from opbase.tile.language.builder import current
from opbase.tile.language.view import View

Pair = tuple[Int, Int]

# A read of L1 is a run of that many pixels of a row, of which a stride wastes some.
_PIXELS_IN_A_READ = 8


class Sweep(NamedTuple):
    """How windows move along one axis of a patch. Whatever lies outside the patch is zero."""

    size: Int  # elements in the patch
    windows: Int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: Int = 0  # zeros in front of the patch
    spacing: int = 1  # between the patch's elements, with zeros in the gaps

    @property
    def reach(self) -> Int:
        """From the start of the first window to the end of the last."""
        return (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def im2col(
    patch: View,
    target: Space,
    down: Sweep,
    across: Sweep,
    windows: Pair,
    terms: Pair,
    *,
    flip: bool = False,
) -> View:
    """A matrix with a row for each window and a column for each channel and tap, in that order.

    `patch` is in L1, as rows × columns × channels or as pixels × channels. `windows` and `terms`
    are the first and the count of the rows and columns to make. `flip` reverses the taps.
    """
    if patch.space != "L1" or patch.ndim not in (2, 3) or not isinstance(target, L0A | L0B):
        raise KernelError(f"im2col goes from a patch in L1 to L0A or L0B, not {patch} to {target}")
    route: RouteName = "l1_to_l0a" if isinstance(target, L0A) else "l1_to_l0b"
    taps = down.kernel * across.kernel
    channel, first_term = terms[0] // taps, terms[0] % taps
    channels = expr.ceil_div(first_term + terms[1], taps)
    source = patch.window(*[(0, size, 1) for size in patch.shape[:-1]], (channel, channels, 1))
    numbers = (*down, *across, *windows, first_term, terms[1])
    shape = (windows[1], terms[1])
    out = new_buffer(target, shape, patch.dtype, "im2col")
    current().add(
        Compute(
            here(), "im2col", route_pipe(current().chip, route), (source,), (out,), shape,
            operands=(source, *numbers), attrs=(flip,), passes=(),
            itemsize=patch.dtype.itemsize, route=route, gap=min(across.stride, _PIXELS_IN_A_READ),
        )
    )  # fmt: skip
    return out
