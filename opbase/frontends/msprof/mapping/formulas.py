"""Elementwise formulas that only the vendor's compilers have, with operands in their order.

Those compilers repeat a scalar operand over the whole tile, so work on scalars costs in full.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape
from opbase.frontends.msprof.mapping.elementwise import elementwise_operator
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot, family
from opbase.ops.elementwise import Elementwise
from opbase.ops.nn.activations import sigmoid
from opbase.ops.templates.boxes import boxes, spread
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.operators.registry import make_operator

Tile = Any
_MOST_OPERANDS = 16
# The tensors that these update in place, of which a row may show only the first as an output.
_UPDATED = {"applyftrl": 3, "applymomentum": 2, "applyrmsprop": 3}


def _moments(grad: Tile, v: Tile, m: Tile, *rates: Tile) -> tuple[Tile, Tile]:
    beta1, rest1, beta2, rest2 = rates
    return v * beta2 + grad * grad * rest2, m * beta1 + grad * rest1


def _adam(grad: Tile, v: Tile, m: Tile, param: Tile, lr: Tile, *others: Tile) -> Sequence[Tile]:
    """The rates of the moments are followed by any weight decay, and epsilon."""
    (v, m), (*decay, eps) = _moments(grad, v, m, *others[:4]), others[4:]
    update = m / (tk.sqrt(v) + eps)
    return v, m, param - (update + param * decay[0] if decay else update) * lr


def _lamb_moments(grad: Tile, v: Tile, m: Tile, param: Tile, *others: Tile) -> Sequence[Tile]:
    beta1, _, beta2, _, eps, steps, decays, decay = others
    v, m = _moments(grad, v, m, *others[:4])
    first, second = (1.0 - tk.exp(tk.log(beta) * steps) for beta in (beta1, beta2))
    return m / first / (tk.sqrt(v / second) + eps) + param * decay * decays, v, m


def _lamb_step(norm: Tile, update_norm: Tile, lr: Tile, update: Tile, param: Tile) -> Tile:
    ratio = tk.where(norm > 0.0, tk.where(update_norm > 0.0, norm / update_norm, 1.0), 1.0)
    return param - ratio * (update * lr)


def _momentum(param: Tile, velocity: Tile, lr: Tile, grad: Tile, rate: Tile, *scale: Tile) -> Any:
    velocity = velocity * rate + (grad * scale[0] if scale else grad)
    return param - velocity * lr, velocity


def _rms_prop(param: Tile, square: Tile, velocity: Tile, *others: Tile) -> Sequence[Tile]:
    lr, rho, rate, eps, grad = others
    square = square + (grad * grad - square) * (1.0 - rho)
    velocity = velocity * rate + lr * grad / tk.sqrt(square + eps)
    return param - velocity, square, velocity


def _ftrl(param: Tile, square: Tile, linear: Tile, grad: Tile, *others: Tile) -> Sequence[Tile]:
    lr, l1, l2, power = others
    new_square = square + grad * grad
    before, after = (tk.exp(tk.log(each) * -power) for each in (square, new_square))
    linear = linear + grad - (after - before) / lr * param
    shrunk = tk.minimum(tk.maximum(linear, -l1), l1) - linear
    return shrunk / (after / lr + l2 * 2.0), new_square, linear


def _extreme_grad(grad: Tile, a: Tile, b: Tile) -> Sequence[Tile]:
    own = tk.where(a >= b, grad, 0.0)
    return own, grad - own


def _masked(x: Tile, mask: Tile) -> Tile:
    return tk.where(mask > 0.0, x * 2.0, 0.0)


def _clipped_norm(x: Tile, least: Tile, other: Tile, most: Tile) -> Tile:
    return tk.maximum(tk.where(x > least, tk.sqrt(tk.where(x > least, x, other)), x), most)


def _binary_loss(x: Tile, target: Tile) -> Tile:
    return tk.relu(x) - x * target + tk.log(tk.exp(-tk.absolute(x)) + 1.0)


_Entry = tuple[Callable[..., Any], int]  # a formula, and the number of its operands
_FORMULAS: dict[str, _Entry] = {
    "AdamApplyOne AdamApplyOneAssign": (_adam, 10),
    "AdamApplyOneWithDecay AdamApplyOneWithDecayAssign": (_adam, 11),
    "ApplyFtrl": (_ftrl, 8),
    "ApplyGradientDescent": (lambda param, lr, grad: param - grad * lr, 3),
    "ApplyMomentum": (_momentum, 5),
    "ApplyRMSProp": (_rms_prop, 8),
    "ClipByNormNoDivSum": (_clipped_norm, 4),
    "FusedMulAdd": (lambda x, y, addend: x * y + addend, 3),
    "FusedMulAddN": (lambda x, addend, scale: x * scale + addend, 3),
    "FusedMulApplyMomentum": (_momentum, 6),
    "LambApplyOptimizerAssign": (_lamb_moments, 12),
    "LambApplyWeightAssign": (_lamb_step, 5),
    "MaximumGrad MinimumGrad": (_extreme_grad, 3),
    "RsqrtGrad": (lambda y, grad: y * y * y * grad * -0.5, 2),
    "SigmoidCrossEntropyWithLogits": (_binary_loss, 2),
    "SigmoidCrossEntropyWithLogitsGrad": (lambda x, target, grad: (sigmoid(x) - target) * grad, 3),
    "SqrtGrad": (lambda y, grad: grad / y * 0.5, 2),
}
_STAND_INS: dict[str, _Entry] = {
    "AscendDequant AscendAntiQuant DequantBias": (lambda x, scale, offset: x * scale + offset, 3),
    "AutomaticBufferFusionOp muls_add": (lambda x, y, z: x * y + z, 3),
    "CrossEntropyLossGrad": (lambda grad, log_p: (tk.exp(log_p) - 1.0) * grad, 2),
    # The vendor selects by the mask's bits as they are. `dropout_do_mask` has to unpack them.
    "DropOutDoMask Dropout DropoutGrad": (_masked, 2),
    "LambNextMV LambNextMVWithDecay": (_adam, 11),
}
_BY_FAMILY = {
    family(op_type): step
    for op_types, step in (_FORMULAS | _STAND_INS).items()
    for op_type in op_types.split()
}


def is_step(op_type: str) -> bool:
    return family(op_type) in _BY_FAMILY or elementwise_operator(op_type) is not None


def _step(op_type: str) -> _Entry:
    if (name := elementwise_operator(op_type)) is None or family(op_type) in _BY_FAMILY:
        return _BY_FAMILY[family(op_type)]
    operator = make_operator(*name)
    assert isinstance(operator, Elementwise)
    return lambda *tiles: operator.apply(*map(operator.widen, tiles)), operator.arity


def applied(steps: Sequence[str], tile: tk.View, others: Sequence[tk.View]) -> Sequence[tk.View]:
    """Each step takes the result of the one before, and as many of `others` as it needs."""
    operands, results = cycle(others or [tile]), [tile]
    for formula, count in map(_step, steps):
        first = results[0]
        found = formula(first, *[tk.cast(next(operands), first.dtype) for _ in range(count - 1)])
        results = [found] if isinstance(found, tk.View) else [*found]
    return results


class _Formula(VectorOperator):
    name, temporaries = "elementwise steps", 2

    def init(self, *, steps: Sequence[str], outputs: Sequence[str]) -> None:
        self.steps, self.outputs = steps, outputs

    def infer(self, *inputs: Layout) -> Sequence[Layout]:
        shape = np.broadcast_shapes(*[x.shape for x in inputs])
        return [Layout.dense(shape, DType[name]) for name in self.outputs]

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [x for x in (*inputs, *outputs) if x.size == outputs[0].size]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        inputs = len(operands) - len(self.outputs)
        for box, views in boxes(operands, **tiling):
            tiles = [box.load(view) for view in views[:inputs]]
            first, *others = (
                spread(x if x.dtype in (tk.f16, tk.f32) else tk.cast(x, tk.f32), box.of(views[-1]))
                for x in tiles
            )
            results = applied(self.steps, first, others)
            for result, out in zip(cycle(results), views[inputs:], strict=False):
                box.store(result, out)


def _broadcast_against(slot: Slot, shape: Shape) -> Shape:
    """An operand's shape, or none if it does not broadcast, as a mask of bits does not."""
    pairs = zip(reversed(slot.shape), reversed(shape), strict=False)
    fits = len(slot.shape) <= len(shape) and all(own in (1, size) for own, size in pairs)
    return slot.shape if fits else ()


def formula_call(steps: Sequence[str], row: Row) -> Call:
    """Without outputs, it works in place."""
    whole = max((*row.inputs, *row.outputs), key=lambda slot: slot.size)
    inputs = [
        x.shaped(*whole.shape if x.size == whole.size else _broadcast_against(x, whole.shape))
        for x in row.inputs[:_MOST_OPERANDS]
    ]
    written = [x for x in row.outputs[:_MOST_OPERANDS] if x.size == whole.size] or [whole]
    written += [whole] * (_UPDATED.get(family(steps[0]), 0) - len(written))
    return call(_Formula, *inputs, steps=steps, outputs=[slot.dtype.name for slot in written])


@rule(" ".join(_FORMULAS), like=" ".join(_STAND_INS))
def _listed(row: Row) -> Call:
    return formula_call([row.op_type], row)


@rule("AddN AccumulateNV2")
def _sum_of_list(row: Row) -> Call:
    return formula_call(["Add"] * (len(row.inputs) - 1), row)
