import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.frontends.msprof.profile import read_profile
from opbase.frontends.msprof.rows import Protocol, Slot

HEADER = "OP Type,Input Shapes,Input Data Types,Task Duration(us)"
CLEAN = f'{HEADER}\nMatMul,"""8,64;64,32""",DT_BF16;DT_BF16,1892.92\nRelu,"""7""",FLOAT,2.5\n'


@pytest.fixture
def read(tmp_path):
    def reading(text, encoding="utf-8"):
        (tmp_path / "p.csv").write_bytes(text.encode(encoding))
        return read_profile(tmp_path / "p.csv")

    return reading


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "训练 第13步,,,\n,,,\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("OP Type", "Type").replace("Task Duration(us)", " duration (µs) "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("1892.92", '"1,892.92"'),
        CLEAN + HEADER,
        CLEAN + "Total,,,1895.42\n",
        CLEAN.replace("8,64;", "8，64；"),
        "sep=;\nType;Input Shapes;Input Data Types;Duration(us)\n"
        'MatMul;"8,64;64,32";"bf16;bf16";1.892,92\nRelu;7;FLOAT;2,5\n',
        "Duration(us)\tInput Data Types\tType\tInput Shapes\n"
        "1892.92\tDT_BF16;DT_BF16\tMatMul\t8, 64; 64, 32\n2.5\tDT_FLOAT\tRelu\t7",
    ],
)
def test_files_as_people_save_them_read_alike(read, text):
    profile = read(text)
    assert [row.op_type for row in profile.rows] == ["MatMul", "Relu"]
    assert profile.rows[0].inputs == (Slot((8, 64), DType.BFLOAT16), Slot((64, 32), DType.BFLOAT16))
    assert profile.rows[1].inputs == (Slot((7,), DType.FLOAT32),)
    assert profile.measured_us == [1892.92, 2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (HEADER, "no rows"),
        (CLEAN[:-14], r"p.csv:3: .*cut short"),
        (CLEAN[:-5], r"p.csv:3: .*cut short"),
        (CLEAN.replace('"""', ""), r"p.csv:2: .*quotes"),
        (f'{HEADER}\nRelu,"-8,64",FLOAT,2\n', r"p.csv:2: '-8,64' is not a shape"),
        (CLEAN.replace("2.5", "fast"), r"p.csv:3: .*'fast'"),
        (CLEAN.replace("2.5", "-2.5"), "'-2.5'"),
        (CLEAN.replace("1892.92", '"1,892"').replace("2.5", "3"), "ambiguous"),
        (CLEAN.replace("Task Duration(us)", "Type"), "two columns"),
        ("Name,Type,Duration(us)\nConv2D1,N/A,5\n", "no 'Input Shapes'.*level 1"),
        (f"{HEADER},Timer\nRelu,7,FLOAT,2,evnt\n", "did you mean 'event'"),
        (f"{HEADER},Rotation\nRelu,7,FLOAT,2,1.5\n", "'1.5' is not a count"),
        (f"{HEADER},Attributes\nRelu,7,FLOAT,2,[1]\n", "not a JSON object"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(read, text, message):
    with pytest.raises(OpbaseError, match=message):
        read(text).measured_us  # noqa: B018


@pytest.mark.parametrize(
    ("old", "new", "row", "flaw"),
    [
        ("8,64", "-8,64", 0, "'-8,64' is not a shape"),
        ("8,64", "99999999,99999999", 0, "past the limit"),
        ("FLOAT", "65535", 1, "'65535'"),
        ("DT_BF16;", "", 0, "outnumber"),
    ],
)
def test_an_odd_row_keeps_its_flaw_to_itself(read, old, new, row, flaw):
    rows = read(CLEAN.replace(old, new)).rows
    assert flaw in rows[row].flaw and not rows[1 - row].flaw


def test_protocols_survive_a_spreadsheet(read):
    profile = read(f"{HEADER},Rotation,Timer\nRelu,7,FLOAT,2,6.0,Event\nRelu,7,FLOAT,N/A,,\n")
    assert profile.protocols == [Protocol(6, True), Protocol(0, False)]
    assert profile.measured_us == [2, None]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text('",;\n\t-.e019 x\0²', max_size=5))
def test_any_edit_gives_rows_or_a_clear_error(tmp_path_factory, at, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "edited.csv"
    path.write_text(CLEAN[:at] + inserted + CLEAN[at + removed :], encoding="utf-8")
    try:
        profile = read_profile(path)
        assert len(profile.measured_us) == len(profile.rows) > 0
    except OpbaseError as error:
        assert str(error).startswith(str(path))
