import numpy as np
import pytest

from jaxdata import DataError, Field
from jaxdata._core.columns import Nesting, build_column, cast, default_value
from jaxdata._core.errors import Location

ROWS = Nesting(lambda row: Location(f"row {row}", record=row))


def build(field, values, nesting=ROWS):
    nulls = np.array([value is None for value in values], bool)
    return build_column("x", field, np.array(values, object), nulls, nesting)


@pytest.mark.parametrize("stored", ["bool", "int8", "uint8", "int64", "uint64", "float64"])
@pytest.mark.parametrize("wanted", ["bool", "int8", "uint16", "int64", "uint64", "float32"])
def test_a_cast_changes_what_exact_arithmetic_says_it_does(stored, wanted):
    numbers = [0, 1, 2, -1, 200, -129, 2**24 + 1, 2**53 + 1, -(2**63), 2**64 - 3]
    values = np.array([n % 2**64 for n in numbers], np.uint64).astype(stored)
    result, changed = cast(values, np.dtype(wanted), round_floats=False)
    assert changed.tolist() == [
        a != b for a, b in zip(values.tolist(), result.tolist(), strict=True)
    ]


def test_floats_round_but_do_not_overflow_and_nan_is_no_integer():
    values = np.array([0.1, 1e300, np.nan, np.inf])
    assert cast(values, np.dtype("f4"))[1].tolist() == [False, True, False, False]
    assert cast(values, np.dtype("f4"), False)[1].tolist() == [True, True, False, False]
    assert cast(values, np.dtype("i4"))[1].all()
    times = np.array(["NaT", "2020-01-01T00", "2020-01-01T05"], "M8[h]")
    assert cast(times, np.dtype("M8[D]"))[1].tolist() == [False, False, True]


def test_python_numbers_keep_every_digit():
    assert build(Field((), "uint64"), [2**64 - 1, 3, 4.0]).tolist() == [2**64 - 1, 3, 4]
    assert build(Field((), "int64"), [2**53 + 1, 4.0, True]).tolist() == [2**53 + 1, 4, 1]
    assert build(Field((), "int8"), []).dtype == np.int8
    for dtype, wrong in [("float64", 2**53 + 1), ("int64", 2**70), ("int8", 0.5), ("int8", "1")]:
        with pytest.raises(DataError, match=f"row 1: '?{wrong}"):
            build(Field((), dtype), [1.0, wrong])


def test_nulls_become_the_default_or_the_fields_own_blank():
    assert build(Field((), "int32", default=7), [1, None]).tolist() == [1, 7]
    assert build(Field((), str), ["a", None]).tolist() == ["a", ""]
    assert build(Field((), "int8", names="ab"), ["b", None, 0]).tolist() == [1, -1, 0]
    assert np.isnan(build(Field((), "float32"), [None])).all()
    with pytest.raises(DataError, match=r"row 1: the value is null.*default=0"):
        build(Field((), "int32"), [1, None])
    with pytest.raises(ValueError, match="300"):
        default_value(Field((), "int8", default=300))


def test_lists_nest_and_errors_name_their_row():
    nesting = ROWS.enter(np.array([2, 0, 1])).enter(np.array([2, 2, 2]), 2)
    rows = build(Field((None, 2), "int8"), [1, 2, 3, 4, 5, 6], nesting)
    assert [row.tolist() for row in rows] == [[[1, 2], [3, 4]], [], [[5, 6]]]
    with pytest.raises(DataError, match="row 2: 600 does not fit int8"):
        build(Field((None, 2), "int8"), [1, 2, 3, 4, 5, 600], nesting)
    with pytest.raises(DataError, match="row 1: a list has 0 items"):
        ROWS.enter(np.array([2, 0]), 2)
