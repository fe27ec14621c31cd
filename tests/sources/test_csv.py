import gzip

import numpy as np
import pandas as pd
import pytest

import jaxdata as jd

CLEAN = 'name,age,height,kind\nJosé,31,1.75,cat\nNA,45,-0.5,dog\n"a, b\nc",28,1200.25,cat\n'
SEMICOLONS = 'name;age;height;kind\nJosé;31;1,75;cat\nNA;45;-0,5;dog\n"a, b\nc";28;1.200,25;cat\n'
EXPECTED = {
    "name": ["José", "NA", "a, b\nc"],
    "age": [31, 45, 28],
    "height": [1.75, -0.5, 1200.25],
    "kind": [0, 1, 0],
}
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "semicolons": SEMICOLONS.encode(),
    "sep line": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs": SEMICOLONS.replace(";", "\t").encode(),
    "spaces": CLEAN.replace(",", " , ").replace("a ,  b", "a, b").encode(),
    "title": f"Pets, 2024\n\n{CLEAN}".encode(),
    "padded title": f"Pets,,,\n,,,\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("cat\n", "cat\n\n,,,\n").encode(),
    "trailing delimiter": CLEAN.replace("t\n", "t,\n")
    .replace("g\n", "g,\n")
    .replace("d\n", "d,\n")
    .encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return jd.from_csv(tmp_path / "t.csv", **options)

    return read


def lists(ds):
    return {name: column.tolist() for name, column in ds.to_arrays().items()}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(read, form):
    ds = read(SAVED[form], label="kind")
    assert lists(ds) == EXPECTED
    assert (ds.spec["age"].dtype, ds.spec["kind"].names) == (np.int64, ("cat", "dog"))


def test_numbers_equal_those_that_pandas_wrote(read):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"f": rng.normal(size=300) * 1e-7, "i": rng.integers(-(2**62), 2**62, 300)}
    )
    frame.loc[7, "f"], frame["b"] = np.nan, frame["i"] > 0
    for options in ({}, {"sep": ";", "decimal": ","}):
        got = read(frame.to_csv(index=False, **options)).to_arrays()
        pd.testing.assert_frame_equal(pd.DataFrame(got), frame, check_exact=True)


def test_a_file_without_a_header_keeps_its_first_row(read):
    assert lists(read("5.1,7,a\n4.9,3,b\n", label=-1)) == {
        "0": [5.1, 4.9],
        "1": [7, 3],
        "2": [0, 1],
    }
    assert lists(read("1,5;2\n2,5;3\n", names=["x", "y"])) == {"x": [1.5, 2.5], "y": [2, 3]}


def test_codes_stay_text_and_spec_overrides_a_column(read):
    data = "zip,n,null\n00501,1,null\n10001,,x\n"
    ds = read(data, spec={"n": jd.Field((), np.int8, default=-1)})
    assert lists(ds) == {"zip": ["00501", "10001"], "n": [1, -1], "null": ["null", "x"]}


def test_numeric_labels_are_ids_unless_some_are_negative(read):
    assert read("x,y\n1,2\n1,\n1,0\n", label="y").column("y").tolist() == [2, -1, 0]
    assert read("x,y\n1,1\n1,-1\n", label="y").spec["y"].names == ("-1", "1")


def test_classes_confirm_a_word_among_numeric_labels(read):
    ds = read("x,y\n1,2\n1,10\n1,2\n1,K\n", label="y", classes=["2", "10", "K"])
    assert ds.column("y").tolist() == [0, 1, 0, 2]


def test_a_missing_column_is_named_with_its_file(read):
    with pytest.raises(ValueError, match=r"t\.csv.*'z'"):
        read("x,y\n1,2\n", fields=["z"])


def test_many_files_join_by_column_name_and_share_classes(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,dog\n")
    (tmp_path / "b.csv").write_text("y;x\ncat;2,5\n")
    assert lists(jd.from_csv(tmp_path / "*.csv", label="y")) == {"x": [1, 2.5], "y": [1, 0]}
    (tmp_path / "c.csv").write_text("x,z\n1,2\n")
    with pytest.raises(jd.DataError, match="c.csv, line 1: the columns are 'x', 'z'"):
        jd.from_csv(tmp_path)
    with pytest.raises(jd.DataError, match="No local CSV file matches"):
        jd.from_csv(tmp_path / "*.tsv")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "line 3: expected 2 values, found 3"),
        ('a,b\n1,2\n3,"x\n4,y\n', {}, "line 3.*quote"),
        ("a;b\n1,234;2\n", {}, "line 2: '1,234' could be a fraction or thousands"),
        ("x\n1,5\n2,5\n", {}, "line 1: can't tell"),
        ("land,2020,2021\nfr,5,6\n", {}, "line 1: can't tell.*header="),
        ("a,b\n1,1\n2,1\n3,1\n4o,1\n", {}, "line 5: '4o' is not a number"),
        ("a,b\n1,1\n2,1\n3,1\n4,l\n", {"label": "b"}, "line 5: 'l' is not a number.*classes="),
        ("a,b\nx,1\ny,2\nTotal,3\n", {}, "line 4.*totals"),
        ("a,b\n1,cat\n2,emu\n", {"label": "b", "classes": ["cat"]}, "line 3: 'emu'"),
        ("a,b\n1,300\n", {"spec": {"b": jd.Field((), np.uint8)}}, "line 2: '300'"),
        (b"PK\x03\x04", {}, "Save it as CSV"),
        ("\n", {}, "is empty"),
    ],
)
def test_faults_and_ambiguities_name_the_file_and_line(read, data, options, message):
    with pytest.raises(jd.DataError, match=f"t.csv.*{message}"):
        read(data, **options)
