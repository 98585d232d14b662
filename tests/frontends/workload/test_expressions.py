import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwmodel.spec import units
from opbase import OpbaseError
from opbase.frontends.workload.expressions import evaluate, resolve

NAMES = {"n": 12, "dims": [3, 5], "mode": "fast", "长度": 7}
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 * n + 1", 25),
        ("ceil(n / 5) - n // 5", 1),
        ("2**20 >> 10", 1024),
        ("dims[1] * 长度", 35),
        ("1 if mode == 'fast' and not 0 < n < 12 else 2", 1),
        ("512KB + 1 KiB", 513 * 1024),
        ("n * 250 µs / 1ms", 3),
        ("(1e6 / 2 GB/s) / 1 us", 500),
        ("max(dims)", 5),
        ("１２８", 128),
    ],
)
def test_values_worked_by_hand(text, value):
    assert evaluate(text, NAMES) == value


def test_constants_are_numbers_where_words_may_stand_too():
    assert resolve(["-inf", "pi/2", "n-1"], NAMES) == [
        -float("inf"),
        pytest.approx(1.5708, 1e-4),
        11,
    ]


@pytest.mark.parametrize("word", ["float16", "none", "data/b.npy", "b.npy", "my-run", "two words"])
def test_words_stay_words(word):
    assert resolve(word, NAMES) == word


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nn + 1", "did you mean 'n'"),
        ("n / 0", "division by zero"),
        ("2 ^ n", r"write \*\*"),
        ("9**9**9", "over the limit"),
        ("1 << 10**9", "over the limit"),
        ("'a' * 10**9", "not a number"),
        ("dims * 10**9", "not a number"),
        ("1 ms + 1", "units do not fit"),
        ("+".join("1" * 300), "over the limit of 400 characters"),
        ("open('file', 'w')", "unknown function 'open'"),
        ("n.__class__", "not arithmetic"),
        ("[x for x in dims]", "not arithmetic"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(OpbaseError, match=cause):
        evaluate(text, NAMES)


arithmetic = st.recursive(
    st.integers(0, 99).map(str) | st.just("n"),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from([*"+-*/%", "//"]), inner),
    max_leaves=8,
)
TOKENS = [*"()[],:+-*/%<.'\"\0", "**", "<<", "n", "dims", "mode", "0", "9", "1e308", "0.5", "inf"]
TOKENS += ["1 ms", "2 GB/s", "KiB", " if ", " else ", " not ", "min", "sqrt", "round", "None", " "]


@quick
@given(arithmetic)
def test_arithmetic_agrees_with_python(text):
    try:
        expected = eval(text, {"n": 12})
    except ZeroDivisionError:
        with pytest.raises(OpbaseError):
            evaluate(text, NAMES)
    else:
        assert evaluate(text, NAMES) == expected


@quick
@given(st.lists(st.sampled_from(TOKENS), max_size=9).map("".join) | st.text(max_size=20))
def test_any_text_gives_a_value_or_a_message(text):
    for read in (evaluate, resolve):
        try:
            read(text, NAMES)
        except OpbaseError as error:
            assert str(error)


@pytest.mark.parametrize("text", ["600us", "600 µs", "600 μs", "0.6 MS", "6e5ns", "6_00 us"])
def test_times_as_people_type_them(text):
    assert units.TIME.parse(text) == pytest.approx(600)


@pytest.mark.parametrize(
    ("dimension", "text", "cause"),
    [
        (units.TIME, 600, "needs a unit"),
        (units.TIME, "600 MB", "not a time"),
        (units.BANDWIDTH, "100 Gbps", "counts bits"),
        (units.SIZE, "1e999 B", "too large"),
        (units.BANDWIDTH, "1e-300 B/s", "too small"),
        (units.SIZE, "1,5 GB", "comma"),
    ],
)
def test_wrong_units(dimension, text, cause):
    with pytest.raises(ValueError, match=cause):
        dimension.parse(text)


@quick
@given(st.text("0123456789_.,eE+- KMGiB/sµ٣", max_size=12))
def test_any_quantity_gives_a_number_or_quotes_the_text(text):
    for dimension in (units.SIZE, units.TIME, units.BANDWIDTH):
        try:
            assert abs(dimension.parse(text)) < float("inf")
        except ValueError as error:
            assert repr(text) in str(error)
