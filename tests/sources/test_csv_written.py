"""What other programs write reads back whole, or the user is told which argument settles it."""

import csv
import random
import re
import warnings

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

import jaxdata as jd

pytestmark = pytest.mark.slow

WORDS = ["elm", "old oak", "a,b", "x;y", "p|q", "t\tu", 'say "hi"', '"q', "two\nlines", "é", "5 m"]
KINDS = {
    "count": lambda r: r.randint(-50, 5000),
    "serial": lambda r: r.randint(2**60, 2**62),
    "level": lambda r: r.uniform(-1, 1) * 10 ** r.randint(-7, 6),
    "milli": lambda r: r.randint(100, 99_999) * 10 / 10_000 + 0.0,
    "gappy": lambda r: r.choice([None, r.random(), r.random()]),
    "code": lambda r: f"{r.randint(0, 999):05}",
    "flag": lambda r: r.random() < 0.5,
    "word": lambda r: r.choice(WORDS[:2]),
    "note": lambda r: r.choice(WORDS),
}


def by_pandas(path, table, r, delimiter, header):
    quoting = r.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    options = {"quoting": quoting, "lineterminator": r.choice(["\n", "\r\n"])}
    options["decimal"] = r.choice(".,") if delimiter == ";" and quoting == 0 else "."
    pd.DataFrame(table).to_csv(path, sep=delimiter, header=header, index=False, **options)
    return options["decimal"]


def by_arrow(path, table, r, delimiter, header):
    options = pyarrow.csv.WriteOptions(include_header=header, delimiter=delimiter)
    pyarrow.csv.write_csv(pa.table(table), path, options)
    return "."


def by_csv(path, table, r, delimiter, header):
    with open(path, "w", newline="", encoding=r.choice(["utf-8", "utf-8-sig", "utf-16"])) as file:
        writer = csv.writer(file, r.choice(csv.list_dialects()), delimiter=delimiter)
        writer.writerows([list(table)] * header + list(zip(*table.values(), strict=True)))
    return "."


def values(path, **options):
    columns = jd.from_csv(path, **options).to_arrays().values()
    return [[None if value != value else value for value in c.tolist()] for c in columns]


@pytest.mark.parametrize("write", [by_pandas, by_arrow, by_csv])
def test_any_dialect_reads_back_or_names_its_argument(write, tmp_path):
    path, unaided = tmp_path / "t.csv", 0
    for seed in range(150):
        r = random.Random(seed)
        rows, delimiter, header = r.choice([3, 8, 40]), r.choice(",,;\t| "), r.random() < 0.8
        kinds = r.sample(sorted(KINDS), r.choice([1, 2, 3, 6]))
        table = {kind: [KINDS[kind](r) for _ in range(rows)] for kind in kinds}
        if "gappy" in table:
            # An empty line at the very end is passed over.
            table["gappy"][0] = table["gappy"][-1] = 0.25
        decimal = write(path, table, r, delimiter, header)
        expected = list(table.values())
        settled = {"header": header, "delimiter": delimiter, "decimal": decimal, "quoting": True}
        settled |= {"skip_rows": 0, "skip_blank_rows": False}
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            assert values(path, **settled) == expected, seed
            assert not heard, seed
            try:
                if values(path) == expected:
                    unaided += 1
                    continue
                said = " ".join(str(warning.message) for warning in heard)
            except jd.DataError as error:
                said = str(error)
        assert re.search(rf"\b({'|'.join(settled)})=\S", said), (seed, path.read_bytes()[:200])
    assert unaided > 115
