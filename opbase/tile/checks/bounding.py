"""Bounds what a copy touches in all the iterations of its loops, without listing them."""

from dataclasses import replace

from opbase.tile.ir import expr
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.footprints import Site
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Loop, is_selective
from opbase.tile.ir.terms import levels_in, substitute


def bounding_site(site: Site) -> Site:
    """One that runs less often and touches no less: a loop with an even step becomes an axis."""
    if is_selective(site.instruction):
        return site
    counted = levels_in([loop.count for loop in site.loops])
    view, folded = site.view, 0
    for loop in reversed(site.loops):
        may_fold = not (loop.is_grid or counted >> loop.level & 1)
        if may_fold and (step := _slope(view.offset, loop)) is not None:
            view, folded = _swept(view, loop, step), folded | 1 << loop.level
    conditions = tuple(each for each in site.conditions if not levels_in([each]) & folded)
    sizes = tuple(each for each in site.instruction.sizes if not levels_in([each]) & folded)
    instruction = replace(site.instruction, sizes=sizes)
    return site._replace(instruction=instruction, view=view, conditions=conditions)


def _swept(view: Ref, loop: Loop, step: int) -> Ref:
    if not isinstance(index := loop.index, Expr):
        return view
    offset = substitute(view.offset, index, loop.count - 1 if step < 0 else 0)
    shape = [expr.high(size) if _depends(size, loop) else size for size in view.shape]
    for axis, stride in enumerate(view.strides):
        # Tiles that follow each other along an axis make one long tile, which clips as they do.
        if step > 0 and step == (tile := expr.high(shape[axis])) * stride:
            length, end = loop.count * tile, _end(view.shape[axis], loop, tile)
            shape[axis] = length if end is None else expr.minimum(length, end)
            return Ref(view.storage, tuple(shape), view.strides, offset)
    return Ref(view.storage, (loop.count, *shape), (abs(step), *view.strides), offset)


def _end(size: Int, loop: Loop, tile: int) -> Int | None:
    """The n of a size such as `min(n - index * tile, tile)`: no tile reaches beyond it."""
    if not isinstance(size, Expr) or not isinstance(loop.index, Expr):
        return None
    if _slope(size, loop) == -tile:
        return substitute(size, loop.index, 0)
    is_or_zero = size.op in ("max", "select") and expr.is_constant(size.args[-1], 0)
    limits = size.args if size.op == "min" else size.args[-2:-1] if is_or_zero else ()
    return next((end for each in limits if (end := _end(each, loop, tile)) is not None), None)


def _slope(value: Int, loop: Loop) -> int | None:
    """What each iteration adds to the value, if that is always the same."""
    if not isinstance(value, Expr) or not _depends(value, loop):
        return 0
    match value.op, [_slope(arg, loop) for arg in value.args], value.args:
        case "index", _, _:
            return 1
        case "bounded", [slope], _:
            return slope
        case "+", [int(first), int(second)], _:
            return first + second
        case "-", [int(first), int(second)], _:
            return first - second
        case "*", [int(slope), _], (_, int(factor)):
            return slope * factor
    return None


def _depends(value: Int, loop: Loop) -> bool:
    return bool(levels_in([value]) >> loop.level & 1)
