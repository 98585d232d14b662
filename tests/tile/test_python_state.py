"""A kernel means what its Python says, or it is refused at the line that cannot be traced."""

# ruff: noqa: SIM113, UP031
import logging
import math
import operator
import random
import sys
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, islice
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

X = np.arange(1, 5, dtype=np.float32).repeat(8).reshape(4, 8)
calls = 0


def move(source, target):
    tk.copy(tk.copy(source, tk.UB()), target)


def counter(x, out):
    row = 0
    for i in tk.loop(4):
        move(x[row], out[i])
        row += 1  # here


def counter_in_a_grid(x, out):
    row = 0
    for i in tk.grid(4):
        move(x[row], out[i])
        row += 1  # here


def counter_that_matters_late(x, out):
    done = 0
    for i in tk.loop(4):
        move(x[0 if done == 3 else i], out[i])
        done += 1  # here


def counter_of_a_long_loop(x, out):
    done = 0
    for _ in tk.loop(100):
        done += 1  # here
    move(x[done % 4], out[0])


def advanced_view(x, out):
    for i in tk.loop(4):
        move(x[0], out[i])
        x = x[1:]  # here


def rotated_tiles(x, out):
    before = tk.full(tk.UB(), (8,), 0.0, tk.f32)
    for i in tk.loop(4):
        now = tk.copy(x[i], tk.UB(2))
        tk.copy(now + before, out[i])
        before = now  # here


def swapped_buffers(x, out):
    a, b = (tk.full(tk.UB(), (8,), value, tk.f32) for value in (0.0, 1.0))
    for i in tk.loop(4):
        tk.copy(a, out[i])
        a, b = b, a  # here


def first_iteration_flag(x, out):
    first = True
    for i in tk.loop(4):
        move(x[0 if first else 1], out[i])
        first = False  # here


def carried_symbol(x, out):
    total = 0
    for i in tk.loop(3):
        total = total + i  # here
        move(x[total], out[i])


def attribute(x, out):
    state = SimpleNamespace(row=0)
    for i in tk.loop(4):  # here
        move(x[state.row], out[i])
        state.row += 1


def popped_list(x, out):
    rows = [3, 2, 1, 0]
    for i in tk.loop(4):  # here
        move(x[rows.pop()], out[i])


def closure(x, out):
    row = -1

    def following():
        nonlocal row
        row += 1
        return row

    for i in tk.loop(4):  # here
        move(x[following()], out[i])


def next_call():
    global calls
    calls += 1
    return calls % 4


def global_in_a_helper(x, out):
    for i in tk.loop(4):  # here
        move(x[next_call()], out[i])


def enumerated(x, out):
    for row, i in enumerate(tk.loop(4)):  # here
        move(x[row], out[i])


def zipped(x, out):
    for i, row in zip(tk.loop(4), [3, 2, 1, 0], strict=False):  # here
        move(x[row], out[i])


def iterator(x, out):
    rows = count()
    for i in tk.loop(4):  # here
        move(x[next(rows)], out[i])


def behind_a_generator(x, out):
    def targets():
        for i in tk.loop(4):
            yield out[i]

    row = 0
    for target in targets():
        move(x[row], target)
        row += 1  # here


def assigned_under_when(x, out):
    for i in tk.grid(4):
        row = i
        with tk.when(i == 0):
            row = 3  # here
        move(x[row], out[i])


def assigned_on_both_branches(x, out):
    for i in tk.grid(4):
        with tk.when(i < 2):
            row = 0
        with tk.when(i >= 2):
            row = 1  # here
        move(x[row], out[i])


def tile_replaced_under_when(x, out):
    for i in tk.grid(4):
        tile = tk.copy(x[i], tk.UB())
        with tk.when(i == 0):
            tile = tile * 2.0  # here
        tk.copy(tile, out[i])


def assigned_under_a_false_when(x, out):
    row = 0
    with tk.when(x.shape[0] > 9):
        row = 1  # here
    move(x[row], out[0])


def assigned_in_a_loop_that_may_not_run(x, out):
    for i in tk.grid(4):
        row = 0
        for _ in tk.loop(i):
            row = 1  # here
        move(x[row], out[i])


def continued(x, out):
    for i in tk.loop(4):
        with tk.when(i == 1):  # here
            continue
        move(x[i], out[i])


def broken_python_loop(x, out):
    for i in tk.grid(4):
        for row in range(4):
            with tk.when(i == row):  # here
                break
            move(x[row], out[i])


def returned_from_a_helper(x, out):
    def body(i):
        with tk.when(i == 1):  # here
            return
        move(x[i], out[i])

    for i in tk.grid(4):
        body(i)


def symbol_in_a_set(x, out):
    for i in tk.grid(4):
        move(x[int(i in {0, 1})], out[i])  # here


def symbol_as_a_key(x, out):
    for i in tk.grid(4):
        move(x[{0: 3}.get(i, 0)], out[i])  # here


def truth_of_an_element(x, out):
    if x[0, 0]:  # here
        move(x, out)


def inverted_plain_condition(x, out):
    for i in tk.loop(1):
        with tk.when(operator.invert(int(i == 0))):  # here
            move(x, out)


def index_as_text(x, out):
    for i in tk.grid(4):
        move(x[3 if str(i) == "0" else i], out[i])  # here


def index_in_a_name(x, out):
    rows = {"row0": 3}
    for i in tk.grid(4):
        move(x[rows.get(f"row{i}", i)], out[i])  # here


def edge_shape_as_text(x, out):
    for i in tk.grid(2):
        move(x[int("%s" % (x.tiles(3, 8)[i, 0].shape,) == "(1, 8)")], out[i])  # here


def loaded_scalar_as_text(x, out):
    move(x[len(repr(tk.load(x[0, 0]))) % 4], out[0])  # here


def loaded_scalar_as_a_key(x, out):
    move(x[{1.0: 3}.get(tk.load(x[0, 0]), 0)], out[0])  # here


def identical_to_a_variable(x, out):
    last = 3
    for i in tk.loop(4):
        move(x[0 if i % 4 is last else i], out[i])  # here


def condition_that_is_true(x, out):
    for i in tk.loop(4):
        is_first = i == 0
        move(x[3 if is_first is True else i], out[i])  # here


def rounds_summed(x, out):
    move(x[sum(1 for _ in tk.loop(3))], out[0])  # here


def rounds_listed(x, out):
    move(x[len(list(tk.grid(3)))], out[0])  # here


def rounds_in_a_comprehension(x, out):
    move(x[len([i for i in tk.loop(3) if x.ndim])], out[0])  # here


def rounds_behind_a_generator(x, out):
    def rows():
        for i in tk.loop(3):
            yield x[i]

    move(x[len([*rows()])], out[0])  # here


def rounds_in_a_list_from_outside(x, out):
    for _ in tk.loop(40):  # here
        OUTSIDE.append(None)
    move(x[len(OUTSIDE) % 4], out[0])


def rounds_cut_short(x, out):
    for _ in islice(tk.loop(40), 20):  # here
        tk.copy(tk.copy(x, tk.UB()), out, atomic=True)


def rounds_cut_short_beforehand(x, out):
    rounds = islice(tk.loop(40), 20)  # here
    for _ in rounds:
        tk.copy(tk.copy(x, tk.UB()), out, atomic=True)


def iterator_that_starts_evenly(x, out):
    rows = iter([0, 0, 0, 1])
    for i in tk.loop(4):  # here
        move(x[next(rows)], out[i])


def generator_that_starts_evenly(x, out):
    rows = (n // 30 for n in range(40))
    for _ in tk.loop(40):  # here
        move(x[next(rows)], out[0])


def rare_random_choice(x, out):
    rng = np.random.default_rng(0)
    for _ in tk.loop(1000):  # here
        move(x[int(rng.random() > 0.99)], out[0])


def iterator_under_when(x, out):
    rows = map(int, "01")
    with tk.when(tk.load(x[0, 0]) > 5):  # here
        move(x[next(rows)], out[1])
    move(x[next(rows)], out[0])


@pytest.mark.parametrize(
    ("kernel", "remedy"),
    [
        (counter, "`row`.*tk.var"),
        (counter_in_a_grid, "`row`"),
        (counter_that_matters_late, "`done`"),
        (counter_of_a_long_loop, "`done`"),
        (advanced_view, "index the view"),
        (rotated_tiles, "out=before"),
        (swapped_buffers, "earlier"),
        (first_iteration_flag, "`first`"),
        (carried_symbol, "tk.var"),
        (attribute, "`state`"),
        (popped_list, "`rows`"),
        (closure, "next iteration"),
        (global_in_a_helper, "`next_call`"),
        (enumerated, "tk.lookup"),
        (zipped, "tk.lookup"),
        (iterator, "tk.lookup"),
        (behind_a_generator, "`row`"),
        (assigned_under_when, "tk.select"),
        (assigned_on_both_branches, "tk.select"),
        (tile_replaced_under_when, "out=tile"),
        (assigned_under_a_false_when, "`row`"),
        (assigned_in_a_loop_that_may_not_run, "may not run"),
        (continued, "tk.continue_"),
        (broken_python_loop, "tk.break_"),
        (returned_from_a_helper, "opposite tk.when"),
        (symbol_in_a_set, "tk.lookup"),
        (symbol_as_a_key, "tk.lookup"),
        (truth_of_an_element, "tk.load"),
        (inverted_plain_condition, "== 0"),
        (index_as_text, "no digits"),
        (index_in_a_name, "no digits"),
        (edge_shape_as_text, "no digits"),
        (loaded_scalar_as_text, "no digits"),
        (loaded_scalar_as_a_key, "tk.lookup"),
        (identical_to_a_variable, "with == and !="),
        (condition_that_is_true, "with == and !="),
        (rounds_summed, "`for` statement"),
        (rounds_listed, "`for` statement"),
        (rounds_in_a_comprehension, "`for` statement"),
        (rounds_behind_a_generator, "`for` statement"),
        (rounds_in_a_list_from_outside, "`OUTSIDE`"),
        (rounds_cut_short, "iterator"),
        (rounds_cut_short_beforehand, "iterator"),
        (iterator_that_starts_evenly, "iterator"),
        (generator_that_starts_evenly, "iterator"),
        (rare_random_choice, "random generator"),
        (iterator_under_when, "before the tk.when"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_state_that_tracing_would_lose_is_refused_at_its_line(refused_here, kernel, remedy):
    refused_here(kernel, X, remedy)


def reused_temporaries(x, out):
    tile = row = None
    for i in tk.loop(4):
        row = 3 - i
        tile = tk.copy(x[3 - row], tk.UB())
        with tk.when(i > 9):
            row = 0
            move(x[row], out[row])
        tk.copy(tile, out[i])


def slots_in_a_list(x, out):
    halves = [None, None]
    for i in tk.loop(2):
        for half in range(2):
            halves[half] = tk.copy(x[2 * i + half], tk.UB())
        for half, tile in enumerate(halves):
            tk.copy(tile, out[2 * i + half])


def settling_view(x, out):
    for i in tk.grid(4):
        x = x.reshape(4, 8)
        move(x[i], out[i])


def counted_for_later(x, out):
    rows = 0
    for _ in tk.loop(4):
        rows += 1
    move(x[:rows], out[:rows])


def needless_continue(x, out):
    for i in tk.loop(4):
        with tk.when(i >= 0):
            move(x[i], out[i])
            continue


def when_at_the_end_of_a_helper(x, out):
    def body(i, parity):
        with tk.when(i % 2 == parity):
            for _ in range(2):
                move(x[i], out[i])
                break

    for i in tk.grid(4):
        for parity in (0, 1):
            with tk.when(i < 9), tk.when(i != 7):
                body(i, parity)


def inverted_settled_condition(x, out):
    for i in tk.grid(4):
        move(x[i], out[i])
        with tk.when(~((i < 9) & (i >= 0))):
            move(x[0], out[i])


def shown_as_text(x, out):
    for i in tk.grid(*map(int, ["4"])):
        print(i, f"row {i} of {x[i:].shape}", [str(size) for size in x[i:].shape], file=sys.stderr)
        logging.getLogger("a kernel").warning(
            "row " + str(i) + " %s",
            i,
        )
        tk.require(i < 4, f"row {i} is missing")
        move(x[i], out[i])


def identities_of_other_things(x, out, bias=None, is_on=True):
    for i in tk.loop(4):
        shift = i if bias is None else None
        if shift is not None and is_on is True and x.dtype is tk.f32:
            move(x[shift], out[i])


def rounds_through_generators(x, out):
    def rows():
        yield from tk.loop(4)

    unused = iter([1, 2])
    for source, target in ((x[i], out[i]) for i in rows()):
        move(source, target)
        [next(each) for each in [iter("a")]]
    next(unused)


def comprehension_as_a_statement(x, out):
    [move(x[i], out[i]) for i in tk.grid(4)]


def rounds_counted_exactly(x, out):
    OUTSIDE.clear()
    for _ in tk.loop(4):
        OUTSIDE.append(None)
    move(x[: len(OUTSIDE)], out)


def size_of_an_edge_tile(x, out):
    for i in tk.grid(2):
        tile = tk.copy(x.tiles(3, 8)[i, 0], tk.UB())
        tk.copy(tile * (tile.size / (tile.shape[0] * 8)), out.tiles(3, 8)[i, 0])


@pytest.mark.parametrize(
    "kernel",
    [
        shown_as_text,
        identities_of_other_things,
        rounds_through_generators,
        comprehension_as_a_statement,
        rounds_counted_exactly,
        size_of_an_edge_tile,
        reused_temporaries,
        slots_in_a_list,
        settling_view,
        counted_for_later,
        needless_continue,
        when_at_the_end_of_a_helper,
        inverted_settled_condition,
    ],
)
def test_harmless_python_keeps_working(values_of, kernel):
    np.testing.assert_array_equal(values_of(kernel, [X], 0 * X), X)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("test", ["i is 0", "i + 1 is not 1", "is_first(i)"])
def test_a_symbol_is_never_a_literal_number(values_of, test):
    names = {"tk": tk, "move": move, "__name__": "script"}
    text = f"""def kernel(x, out):
    for i in tk.loop(4):
        move(x[3 if {test} else i], out[i])
def is_first(i): return i is 0"""
    exec(text, names)
    with pytest.raises(tk.KernelError, match="with == and !=") as caught:
        values_of(names["kernel"], [X], X)
    assert caught.value.source.line == (4 if test == "is_first(i)" else 3)


@dataclass(slots=True)
class Slotted:
    row: int = 0


def with_row(holder):
    holder.row = 0
    return holder


def next_attribute(holder):
    holder.row += 1
    return holder.row - 1


def next_item(holder):
    holder[0] += 1
    return holder[0] - 1


def next_length(holder):
    holder.append(None)
    return len(holder) - 1


OUTSIDE = []
HIDDEN_STATE = {
    "slots": (Slotted, next_attribute),
    "class": (lambda: type("Counter", (), {"row": 0}), next_attribute),
    "instance's class": (type("Counter", (), {"row": 0}), lambda x: next_attribute(type(x))),
    "module": (lambda: with_row(ModuleType("settings")), next_attribute),
    "function": (lambda: with_row(lambda: None), next_attribute),
    "bytearray": (lambda: bytearray(1), next_item),
    "large array": (lambda: np.zeros(5000, int), next_item),
    "long list": (lambda: [0] * 5000, next_item),
    "fraction": (lambda: [Fraction()], next_item),
    "list from outside": (lambda: OUTSIDE.clear() or OUTSIDE, next_length),
    "random": (lambda: random.seed(0), lambda _: random.random() * 2),
    "numpy's random": (lambda: np.random.seed(3), lambda _: np.random.rand() * 3),
}


@pytest.mark.parametrize(("make", "advance"), HIDDEN_STATE.values(), ids=HIDDEN_STATE)
def test_state_is_found_wherever_python_keeps_it(values_of, make, advance):
    def kernel(x, out):
        holder = make()
        for i in tk.loop(4):
            tk.copy(tk.full(tk.UB(), (8,), float(advance(holder)), tk.f32), out[i])

    with pytest.raises(tk.KernelError, match="traced once"):
        values_of(kernel, [X], 0 * X)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda x: (x[0].tiles(8), x[1].tiles(8)), lambda x, a: tk.copy(a[0], tk.UB())),
        (lambda x: (tk.var(0), tk.var(1)), lambda x, a: tk.copy(x[a.value], tk.UB())),
        (lambda x: (tk.exp, tk.relu), lambda x, a: a(tk.copy(x[0], tk.UB()))),
        (lambda x: (operator.neg, abs), lambda x, a: a(tk.copy(x[0], tk.UB()))),
    ],
    ids=["tiles", "variables", "instructions", "functions"],
)
def test_swapping_is_refused_whatever_is_swapped(values_of, make, use):
    def kernel(x, out):
        a, b = make(x)
        for i in tk.loop(4):
            tk.copy(use(x, a), out[i])
            a, b = b, a

    with pytest.raises(tk.KernelError, match="does not reach the next iteration"):
        values_of(kernel, [X], 0 * X)


def test_logging_under_a_branch_is_no_state(values_of):
    logger = logging.getLogger("a kernel")

    def kernel(x, out):
        for i in tk.grid(4):
            with tk.when(i % 7 < 5):
                logger.debug("moving %s", np.polynomial.Polynomial([1]))
                move(x[i], out[i])

    np.testing.assert_array_equal(values_of(kernel, [X], 0 * X), X)


def test_a_log_shows_the_body_once(values_of):
    log = []

    def logged(x, out):
        for i in tk.grid(4):
            log.append(x[i].dims)
            move(x[i], out[i])

    values_of(logged, [X], X)
    assert log == [(8,)]


A, B = np.arange(-12, 20, dtype=np.int32), np.arange(32, dtype=np.int32) % 5 + 1
ON_TILES = [
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]


@pytest.mark.parametrize("name", ON_TILES)
@pytest.mark.parametrize("form", ["tiles", "number second", "number first", "in place"])
def test_operators_on_tiles_agree_with_numpy(values_of, name, form):
    function = getattr(operator, name)

    def formula(a, b):
        if form == "in place":
            alias = a
            getattr(operator, f"i{name.rstrip('_')}", lambda *_: None)(alias, b)
            return a
        return function(*{"tiles": (a, b), "number second": (a, 3)}.get(form, (np.int32(7), b)))

    def kernel(a, b, out):
        tk.copy(tk.cast(formula(tk.copy(a, tk.UB()), tk.copy(b, tk.UB())), tk.i32), out)

    np.testing.assert_array_equal(values_of(kernel, [A, B], A), formula(A.copy(), B))


def test_a_part_of_a_tile_is_updated_in_place(values_of):
    def kernel(x, out):
        tile = tk.copy(x, tk.UB())
        tile[1:3] += 10.0
        tk.copy(2.0**tile, out)

    np.testing.assert_allclose(values_of(kernel, [X], X)[:, 0], [2, 2**12, 2**13, 2**4], 1e-6)


@pytest.mark.parametrize(
    "misuse",
    [
        bool,
        len,
        float,
        int,
        round,
        math.floor,
        np.asarray,
        np.sum,
        sum,
        lambda t: t @ t,
        lambda t: 1 in t,
    ],
)
def test_what_python_cannot_do_with_a_tile_names_the_line(values_of, misuse):
    with pytest.raises(ob.OpbaseError, match=r"\.py:\d+"):
        values_of(lambda x, out: misuse(tk.copy(x, tk.UB())), [X], X)


@pytest.mark.parametrize(
    "formula",
    [
        lambda i: ~i,
        lambda i: abs(i - 2),
        lambda i: +i - -i,
        lambda i: i**3 + 2**i,
        lambda i: (i << 2) ^ (13 >> i),
        lambda i: sum(divmod(i - 9, 4)) + sum(divmod(7, i + 1)),
        lambda i: 17 // (i - 5) + 17 % (i - 5),
        lambda i: (i - 2) & 5 | (i - 9),
        lambda i: (i == 2.0) + (i < 1.5) + 2 * (i != 2.5),
        lambda i: tk.to_int(i * 0.75 - 1.5) + tk.to_int(i / 2),
    ],
)
def test_operators_on_symbols_agree_with_python(values_of, formula):
    def kernel(out):
        for i in tk.loop(4):
            tk.store(out[i], formula(i))

    assert values_of(kernel, [], np.zeros(4, np.int32)).tolist() == [formula(i) for i in range(4)]
