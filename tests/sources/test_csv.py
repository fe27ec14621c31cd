import bz2
import csv
import gzip
import lzma
import pickle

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
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "comment": f"# pets\n{CLEAN}".encode(),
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
    with pytest.raises(jd.DataError, match="No file matches"):
        jd.from_csv(tmp_path / "*.tsv")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "line 3: expected 2 values, found 3"),
        ('a,b\n1,2\n3,"x\n4,y\n', {}, "line 3.*quote"),
        ("a;b\n1,234;2\n", {}, "line 2: '1,234'.* could be a fraction or thousands"),
        ("x\n1,5\n2,5\n", {}, "line 1: can't tell"),
        ("land,2020,2021\nfr,5,6\n", {}, "line 1: can't tell.*header="),
        ("a,b\n1,1\n2,1\n3,1\n4o,1\n", {}, "line 5: '4o' in column 'a' is not a number"),
        (
            "a,b\n1,1\n2,1\n3,1\n4,l\n",
            {"label": "b"},
            "line 5: the label 'l' is not a number.*classes=",
        ),
        ("a,b\nx,1\ny,2\nTotal,3\n", {}, "line 4.*totals"),
        (
            "a,b\n1,cat\n2,emu\n",
            {"label": "b", "classes": ["cat"]},
            "line 3: There is no class 'emu'",
        ),
        ("a,b\n1,300\n", {"spec": {"b": jd.Field((), np.uint8)}}, "line 2: '300'"),
        (b"PK\x03\x04\x14\0", {}, "Save it as CSV"),
        ("a,b\n1,0.5\n2,1\n", {"label": "b"}, "line 2.*no class.*label=None"),
        ("a,b\n1,2024-02-30\n", {"spec": {"b": "datetime64[D]"}}, "line 2.*2024-02-30"),
        ("a,b\n1,2.5\n", {"spec": {"b": "int32"}}, "line 2.*'float64'"),
        ("a,b\n1,\n", {"spec": {"b": "int32"}}, "line 2.*default"),
        (gzip.compress(b"a,b\n1,2\n" * 9, mtime=0)[:-9], {}, "truncated"),
        ("\n", {}, "is empty"),
    ],
)
def test_faults_and_ambiguities_name_the_file_and_line(read, data, options, message):
    with pytest.raises(jd.DataError, match=f"t.csv.*{message}"):
        read(data, **options)


def rows(ds):
    return [[None if v != v else v for v in row] for row in zip(*lists(ds).values(), strict=True)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "options", "names", "expected"),
    [
        ("  1.5   20\n 12.5  -3 \n", {}, "0 1", [[1.5, 20], [12.5, -3]]),
        ("1\t 2  3\n4\t\t5 6\n", {}, "0 1 2", [[1, 2, 3], [4, 5, 6]]),
        ("a,b\n1,2\n,\n3,4\n", {}, "a b", [[1, 2], [3, 4]]),
        ("a,b\n1.5,2\n,\n\n", {"skip_blank_rows": False}, "a b", [[1.5, 2], [None, None]]),
        ("a,b\n", {}, "a b", []),
        ("elm\noak\nelm\n", {}, "0", [["elm"], ["oak"], ["elm"]]),
        ("old oak,1.5\nelm,2\n", {}, "0 1", [["old oak", 1.5], ["elm", 2]]),
        ('"w" "s"\n"x" "a b"\n', {"header": True}, "w s", [["x", "a b"]]),
        ('"a\n",b\n1,2\n', {}, "a b", [[1, 2]]),
        ('a,b\n5" nail,2\n', {"spec": {"a": str}}, "a b", [['5" nail', 2]]),
        ("en,fr\nGo.,Va !\nHi.,Salut.\n", {}, "en fr", [["Go.", "Va !"], ["Hi.", "Salut."]]),
        ("a1.jpg,x\na2.jpg,y\n", {}, "0 1", [["a1.jpg", "x"], ["a2.jpg", "y"]]),
        ("seat,rank\n12B,1st\n14C,2nd\n", {}, "seat rank", [["12B", "1st"], ["14C", "2nd"]]),
        ("no\n16\nPC 17\n18\n", {}, "no", [["16"], ["PC 17"], ["18"]]),
        ("v,n\n1.10,1\n", {"spec": {"v": str}}, "v n", [["1.10", 1]]),
        ("v,n\n,1\n", {"spec": {"v": jd.Field((), bytes, default="-")}}, "v n", [[b"-", 1]]),
        ('a,b\n"1,200",0.5\n', {}, "a b", [[1200, 0.5]]),
        ("# t v\n1e0 2.5\n2e0 3.5\n", {}, "t v", [[1, 2.5], [2, 3.5]]),
        ('"w" "s"\n"1" 4 "a b"\n"2" NA "c"\n', {}, "0 w s", [[1, 4, "a b"], [2, None, "c"]]),
        ('"","w"\n"1",4.5\n"2",6\n', {}, "0 w", [[1, 4.5], [2, 6]]),
        (",0\n0,7.5\n1,8.5\n", {}, "Unnamed: 0 0", [[0, 7.5], [1, 8.5]]),
        ("address\n12 Elm\n14 Oak\n", {}, "address", [["12 Elm"], ["14 Oak"]]),
        ('v\n2\n""\n4\n', {}, "v", [[2], [None], [4]]),
        ("v\n2\n\n4\n", {"skip_blank_rows": False}, "v", [[2], [None], [4]]),
        ("a,b\n1,2\nNA,NA\n\n", {}, "a b", [[1, 2], [None, None]]),
        ("0,1\n0,1\n2,3\n", {"header": True}, "0 1", [[0, 1], [2, 3]]),
        ("k,,\n4,5,6\n", {"header": True}, "k 1 2", [[4, 5, 6]]),
        ("a,b\n1,2\na,b\n3,4\n", {}, "a b", [[1, 2], [3, 4]]),
        ('s,n\n"x,1\ny",2\n', {"quoting": False}, "s n", [['"x', 1], ['y"', 2]]),
        ("s,n\n'x,y',2\n", {"quoting": "'"}, "s n", [["x,y", 2]]),
        ('t,s\n"1,2",7.125\n"3,4,5",8.375\n', {}, "t s", [["1,2", 7.125], ["3,4,5", 8.375]]),
        ("a;b\n1,5;2,125\n", {}, "a b", [[1.5, 2.125]]),
        ("a,b\nx,1\ny,2\nSum,3\n", {"skip_footer": 1}, "a b", [["x", 1], ["y", 2]]),
        ("p,q\na,b\n1,2\n", {"skip_rows": 1}, "a b", [[1, 2]]),
        (f"n\n{2**64 - 1}\n1.0\n", {"spec": {"n": "uint64"}}, "n", [[2**64 - 1], [1]]),
        ("name\nЮля\n".encode("cp1251"), {"encoding": "cp1251"}, "name", [["Юля"]]),
    ],
)
def test_every_row_and_value_is_kept_without_a_word(read, data, options, names, expected):
    ds = read(data, **options)
    assert (" ".join(ds.spec), rows(ds)) == (names, expected)


@pytest.mark.parametrize("late", ["007", "0x1F", str(2**63), "12E999"])
@pytest.mark.parametrize("start", ["1", ""])
def test_a_code_far_below_the_sample_is_not_changed(read, late, start):
    data = f"a,b\n{start},1\n" + "5,1\n" * 6000 + f"{late},1\n"
    assert read(data)[-1]["a"] == late


def test_fractions_far_above_a_gap_or_a_word(read):
    data = "a,b\n" + "0.5,1\n" * 6000
    assert np.isnan(read(data + "NA,1\n")[-1]["a"])
    with pytest.raises(jd.DataError, match="line 6002: 'lost'.*spec={'a': 'str'}"):
        read(data + "lost,1\n")


@pytest.mark.parametrize(
    ("data", "line", "argument", "expected"),
    [
        ("name\nJosé\n".encode("cp1252"), 2, {"encoding": "cp1252"}, [["José"]]),
        ("name\nTom\n".encode("utf-16-be"), 1, {"encoding": "utf-16-be"}, [["Tom"]]),
        ("name,n\nx\0y,1\n", 2, {"encoding": "utf-8"}, [["x\0y", 1]]),
        ("v\n2\n\n4\n", 3, {"skip_blank_rows": False}, [[2], [None], [4]]),
        ("0\n2.5\n3.5\n", 1, {"header": True}, [[2.5], [3.5]]),
        ("pear,plum\nfig,lime\n", 1, {"header": False}, [["pear", "plum"], ["fig", "lime"]]),
        ("a|b,c\n1|2,x\n", 1, {"delimiter": "|"}, [[1, "2,x"]]),
        (
            't,s\n"1,2",7.125\n"3,4",8.5\n',
            2,
            {"spec": {"t": "str"}},
            [["1,2", 7.125], ["3,4", 8.5]],
        ),
        ("a;b\n1.234;2\n", 2, {"decimal": ","}, [[1234, 2]]),
        ('a,b\n"1,234",2\n', 2, {"decimal": "."}, [[1234, 2]]),
        ('s\tn\n"A" is first\t1\n', 2, {"quoting": False}, [['"A" is first', 1]]),
        ("'s','n'\n'x','2'\n", 1, {"quoting": "'"}, [["x", 2]]),
        ("Survey\n1,2\n3,4\n", 1, {"skip_rows": 1}, [[1, 2], [3, 4]]),
        ("a,b\n1,2\n3,4\n\nSource: us\n", 5, {"skip_footer": 1}, [[1, 2], [3, 4]]),
        ("a,a\n1,2\n", 1, {"names": ["a", "a.1"]}, [[1, 2]]),
        ("t,v\ns,m/s\n1,2.5\n2,3\n", 2, {"skip_after_header": 1}, [[1, 2.5], [2, 3]]),
    ],
)
def test_two_readings_raise_with_an_argument_that_works(read, data, line, argument, expected):
    with pytest.raises(jd.DataError, match=f"t.csv, line {line}:") as raised:
        read(data)
    ((name, value),) = argument.items()
    assert f"{name}={value!r}".replace('"', "'") in str(raised.value).replace('"', "'")
    assert rows(read(data, **argument)) == expected


@pytest.mark.parametrize(
    "form", ["{} kg", "{}kg", "{}%", "${}", "{} €", "EUR {}", "{} km/h", "{}°C", "{} GB", "<{}"]
)
@pytest.mark.parametrize("number", ["12", "4.5", "1,200"])
def test_numbers_with_units_do_not_become_text_unasked(read, form, number):
    data = "n,size\n" + f'1,"{form.format(number)}"\n2,NA\n' * 3
    with pytest.raises(jd.DataError, match="line 2.*units.*spec={'size': 'str'}"):
        read(data)
    assert read(data, spec={"size": "str"})[0]["size"] == form.format(number)


def test_a_stray_byte_far_down_is_named_at_its_line(read):
    with pytest.raises(jd.DataError, match="line 902.*'Zoë'"):
        read(("name,n\n" + "Zoé,1\n" * 900).encode() + "Zoë,2\n".encode("cp1252"))


def test_a_huge_cell_needs_no_change_to_the_csv_module(read):
    limit = csv.field_size_limit()
    assert len(read(f'n,text\n1, "{"x" * 3_000_000}"\n')[0]["text"]) == 3_000_000
    assert csv.field_size_limit() == limit


def test_the_key_of_partition_folders_can_be_the_label(tmp_path):
    for n, kind in enumerate(["dog", "cat"]):
        (tmp_path / f"kind={kind}").mkdir()
        (tmp_path / f"kind={kind}" / "part.csv").write_text(f"n,m\n{n},5\n")
    ds = jd.from_csv(tmp_path, label="kind", fields=["n", "kind"], cache=True)
    assert (lists(ds), ds.spec["kind"].names) == ({"n": [1, 0], "kind": [0, 1]}, ("cat", "dog"))


def test_stray_quotes_do_not_merge_the_rows_of_a_tsv(read):
    data = 'n\ts\n1\t"open\n2\tplain\n3\tshut"\n4\tlast\n'
    with pytest.raises(jd.DataError, match="line 2.*quoting=False"):
        read(data)
    assert (len(read(data, quoting=False)), len(read(data, quoting=True))) == (4, 2)


def test_dates_are_read_as_declared_and_never_cut(read):
    data = "at,n\n2024-02-29 12:30,1\n,2\n"
    got = read(data, spec={"at": "datetime64[s]"}).column("at")
    np.testing.assert_array_equal(got, np.array(["2024-02-29T12:30", "NaT"], "datetime64[s]"))
    with pytest.raises(jd.DataError, match=r"line 2.*'datetime64\[m\]'"):
        read(data, spec={"at": "datetime64[D]"})
    with pytest.raises(jd.DataError, match="line 2.*dates go like"):
        read("at,n\n20240229,1\n", spec={"at": "datetime64[D]"})


@pytest.mark.parametrize(
    ("labels", "readings"),
    [
        ("2 -1 0", {"0 1 2": [2, -1, 0], "-1 0 2": [2, 0, 1]}),
        ("EU NA", {"EU": [0, -1], "EU NA": [0, 1]}),
        ("sea-lion Sea_lion", {"Sea_lion sea-lion": [1, 0]}),
        ("big-cat cat-big", {"big-cat cat-big": [0, 1]}),
        ("a|b a b", {"a a|b b": [1, 0, 2]}),
    ],
)
def test_labels_with_two_readings_raise_until_classes_settles_them(read, labels, readings):
    data = "x,y\n" + "".join(f"1,{label}\n" for label in labels.split())
    with pytest.raises(jd.DataError) as raised:
        read(data, label="y")
    for classes, ids in readings.items():
        assert f"classes={classes.split()}" in str(raised.value)
        assert read(data, label="y", classes=classes.split()).column("y").tolist() == ids


def test_labels_keep_their_ids_and_digits(read):
    assert read("x,y\n1,1\n1,-1\n1,0\n", label="y").column("y").tolist() == [2, 0, 1]
    assert read("x;y\n1;2,0\n1;NA\n", label="y").column("y").tolist() == [2, -1]
    assert read("x,y\n1,a\n1,A\n", label="y").spec["y"].names == ("A", "a")
    assert read("x,y\n1,07\n1,7\n", label="y").spec["y"].names == ("07", "7")
    long = (str(10**17), str(10**17 + 1))
    assert read("x,y\n1,{}\n1,{}\n".format(*long), label="y").spec["y"].names == long
    with pytest.raises(jd.DataError, match="no label in any row"):
        read("x,y\n1,\n2,\n", label="y")
    assert read("x,y\n1,\n2,NA\n", label="y", classes=["a"]).column("y").tolist() == [-1, -1]


def test_rows_and_errors_know_their_line_and_the_dataset_pickles(read, tmp_path):
    ds = pickle.loads(pickle.dumps(read(CLEAN + "\nIvo,3,0.5,dog\n")))
    assert ds.column("name").tolist() == [*EXPECTED["name"], "Ivo"]
    place = ds._view.locate(3)
    assert (place.path, place.record) == (str(tmp_path / "t.csv"), 7)
    with pytest.raises(jd.DataError) as raised:
        read(CLEAN + "short,1\n")
    assert (raised.value.path, raised.value.record) == (place.path, 6)


def test_files_of_several_blocks_join_and_keep_their_text(tmp_path):
    notes = [f"note {i}, \n{'é' * 200}" for i in range(6000)]
    frame = pd.DataFrame({"note": notes, "ok": True, "code": "012", "n": np.arange(6000)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.assign(n=0.5).to_csv(tmp_path / "b.csv", index=False, sep=";", decimal=",")
    ds = jd.from_csv(tmp_path, label="code")
    assert ds.column("note").tolist() == notes * 2 and ds.column("ok").all()
    assert ds[5999] == {"note": notes[-1], "ok": True, "code": 0, "n": 5999}
    assert (ds[-1]["n"], ds._view.locate(5999).record) == (0.5, 12_000)


@pytest.mark.parametrize("shift", range(-2, 3))
def test_a_line_break_at_the_edge_of_a_block_loses_no_row(read, shift):
    above = "1,abcde\n" * (2**17 - 2)
    value = "x" * (12 + shift) + "\n2,y"
    ds = read(f'n,s\n{above}3,"{value}"\n{above}')
    assert (len(ds), ds[2**17 - 2]["s"]) == (2**18 - 3, value)


def test_a_line_break_far_below_the_sample_stays_in_its_value(read):
    broken = '2.5,"' + "3.5,b\n" * 400_000 + 'end"\n'
    ds = read("x,s\n" + "1.5,a\n" * 6000 + broken + "4.5,c\n")
    assert (len(ds), ds[-1], len(ds[-2]["s"])) == (6002, {"x": 4.5, "s": "c"}, 2_400_003)
