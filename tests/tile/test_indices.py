"""Symbolic integers against Python's own."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from opbase.tile.ir import expr
from opbase.tile.ir.scope import Scope
from opbase.tile.ir.terms import difference

ROWS, COLS = 7, 5
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (difference, operator.sub),
    (operator.mul, operator.mul),
    (expr.minimum, min),
    (expr.maximum, max),
    *[
        (op, op)
        for op in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    ],
]


def select(condition, a, b):
    return expr.select(condition * 3, a, b)


formulas = st.recursive(
    st.sampled_from(["i", "j"]) | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(BINARY), inner, inner)
        | st.tuples(
            st.sampled_from([(op, op) for op in (operator.floordiv, operator.mod)]),
            inner,
            st.integers(1, 6),
        )
        | st.tuples(st.just((select, lambda c, a, b: a if c else b)), inner, inner, inner)
    ),
    max_leaves=8,
)


def build(formula, names, which):
    if not isinstance(formula, tuple):
        return names.get(formula, formula)
    result = formula[0][which](*[build(part, names, which) for part in formula[1:]])
    return int(result) if isinstance(result, bool) else result


@settings(max_examples=300, derandomize=True, deadline=None)
@given(formulas)
def test_values_ranges_and_steps_agree_with_plain_integers(formula):
    i, j = expr.loop_index(1, ROWS), expr.loop_index(2, COLS)
    symbolic, scope = build(formula, {"i": i, "j": j}, 0), Scope({})
    scope.enter(1, i, np.arange(ROWS))
    for col in range(COLS):
        scope.enter(2, j, col)
        expected = [build(formula, {"i": row, "j": col}, 1) for row in range(ROWS)]
        assert np.broadcast_to(scope(symbolic), ROWS).tolist() == expected
        assert expr.low(symbolic) <= min(expected) and max(expected) <= expr.high(symbolic)
        step = expr.step(symbolic)
        assert all(value % step == 0 if step else value == 0 for value in expected)


def test_the_length_of_a_sliding_slice_is_a_plain_number():
    i = expr.loop_index(1, 100)
    assert difference((i + 1) * 64, i * 64) == 64
