"""Kept caches, generators and states know their functions and inputs by content."""

import collections
import dataclasses
import enum
import functools
import json
import logging
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxdata as jd
from jaxdata._core import arrays, fingerprint
from jaxdata._core.identity.walker import digests
from tests.released import kinds

ROWS = 1000
RARE = 7  # a row that no sample holds


def numbers():
    return jd.from_arrays({"x": np.arange(ROWS)})


def entries(folder):
    return len(list(folder.glob("*/jaxdata.json")))


def of(function):
    return digests([("function", function)])


class Holder:
    def __init__(self, value):
        self.value, self.unread = value, sqlite3.connect(":memory:")

    def get(self):
        return self.value

    @property
    def same(self):
        return self._helper()

    def _helper(self):
        return self.value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Settings:
    value: int


def in_module(value):
    module = types.ModuleType("my_own_helpers")
    exec(f"VALUE = {value}\ndef get():\n    return VALUE", vars(module))
    return lambda: module.get()


def reading(held, read):
    return lambda: read(held)


#: Ways to make a function that gives a number.
HOLDERS = {
    "closure": lambda v: lambda: v,
    "default": lambda v: lambda v=v: v,
    "keyword": lambda v: lambda *, v=v: v,
    "constant without source": lambda v: eval(f"lambda: {v}", {}),
    "module": in_module,
    "partial": lambda v: functools.partial(int, v),
    "method": lambda v: Holder(v).get,
    "built-in method": lambda v: v.__abs__,
    "property": lambda v: reading(Holder(v), lambda held: held.same),
    "getattr": lambda v: reading(Settings(v), lambda held: getattr(held, "VALUE".lower())),
    "asdict": lambda v: reading(Settings(v), lambda held: dataclasses.asdict(held)["value"]),
    "class": lambda v: reading(type("Config", (), {"value": v}), lambda held: held.value),
    "slot": lambda v: reading(Slotted(v), lambda held: held.value),
    "enum": lambda v: reading(enum.Enum("Size", {"ONE": v}).ONE, lambda held: held.value),
    "large dict": lambda v: reading(dict.fromkeys(range(50_000), 0) | {777: v}, lambda d: d[777]),
    "defaultdict": lambda v: reading(
        collections.defaultdict(lambda: v), lambda d: d.default_factory()
    ),
    "set": lambda v: reading({0, v}, max),
    "array": lambda v: reading(np.arange(10**6).clip(0, v)[::-3], np.max),
    "frame": lambda v: reading(pd.DataFrame({"a": [v], "b": ["t"]}), lambda df: df.a[0]),
    "pattern": lambda v: reading(re.compile(str(v)), lambda held: int(held.pattern)),
    "lru_cache": lambda v: functools.lru_cache(lambda: v),
    "dataset": lambda v: reading(jd.from_arrays({"v": [v]}).map(dict), lambda ds: ds[0]["v"]),
}


@pytest.mark.parametrize("way", HOLDERS)
def test_a_cache_follows_a_number_that_reaches_one_row(tmp_path, way):
    for value in (2, 3, 2):
        get = HOLDERS[way](value)
        mapped = numbers().map(lambda e, get=get: {"x": get() if e["x"] == RARE else 0})
        assert mapped.cache(tmp_path).column("x").sum() == value
    assert entries(tmp_path) == 2


SCRIPT = """
import sys, numpy as np, jaxdata as jd
STOP = {"a", "the", "of", "and", "to"}

def convert(row):
    from helpers import rare
    return {"x": rare(row["x"]) + (str(row["x"]) in STOP | {"x", "y", "z"})}

print(jd.from_arrays({"x": np.arange(1000)}).map(convert).cache(sys.argv[1]).column("x").sum())
"""


@pytest.mark.slow
def test_only_an_edit_to_the_code_rebuilds_whatever_the_file_and_the_hash_seed(tmp_path):
    def run(folder, script, factor, seed):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "helpers.py").write_text(f"rare = lambda x: {factor} * (x == 7)")
        (path := tmp_path / folder / f"{folder}.py").write_text(script)
        env = os.environ | {"PYTHONHASHSEED": seed}
        total = subprocess.check_output([sys.executable, path, tmp_path / "kept"], env=env)
        return int(total), entries(tmp_path / "kept")

    edited = SCRIPT.replace("(row):", '(row):  # a remark\n    """And a docstring."""\n')
    assert run("first", SCRIPT, 2, "1") == (2, 1)
    assert run("moved", "\n\n" + edited, 2, "2") == (2, 1)
    assert run("changed", SCRIPT, 3, "1") == (3, 2)


def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_code(tmp_path):
    def load(path):
        scope = {}
        exec(compile(path.read_text(), str(path), "exec"), scope)
        return scope["f"]

    path = tmp_path / "mine.py"
    path.write_text("def f(x):\n    return x + 41\n")
    running = load(path)
    path.write_text("def f(x):\n    return x - 41\n")
    assert of(running) != of(load(path))


def test_two_lambdas_on_one_line_differ():
    first, second = (lambda x: x + 1), (lambda x: x - 1)
    assert of(first) != of(second)


@pytest.mark.slow
def test_running_a_notebooks_cell_again_rebuilds_nothing(tmp_path):
    cell = """
import numpy as np, jaxdata as jd
calls = globals().get("calls", 0)
def f(row):
    global calls
    calls += 1
    return {"x": np.minimum(row["x"], 998)}
print(jd.from_arrays({"x": np.arange(1000)}).map(f).cache("kept").column("x")[-2], calls // 1000)
"""
    cells = [cell, "# again" + cell, cell.replace("998", "997")]
    script = (
        f"import IPython\nfor c in {cells!r}: IPython.InteractiveShell.instance().run_cell(c, True)"
    )
    env = os.environ | {"IPYTHONDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert output.split() == b"998 1 998 1 997 2".split()


def test_counters_and_logs_that_a_function_keeps_rebuild_nothing(tmp_path):
    calls, seen, counts, lock = 0, [], collections.Counter(), threading.Lock()
    stats, logger = Holder(0), logging.getLogger("mine")

    def convert(row):
        nonlocal calls
        with lock:
            calls += 1
            stats.value += 1
        seen.append(row["x"])
        counts[row["x"] % 2] += 1
        logger.debug("row")
        return row

    for _ in range(2):
        numbers().map(convert).cache(tmp_path)
    assert entries(tmp_path) == 1 and ROWS < calls < 1.1 * ROWS


def test_a_table_that_a_function_both_fills_and_reads_counts(tmp_path):
    for value in (2, 3):
        table = {RARE: value}

        def convert(row, table=table):
            table[-1] = 0
            return {"x": table.get(row["x"], 0)}

        assert numbers().map(convert).cache(tmp_path).column("x").sum() == value


def test_what_has_no_digest_needs_a_version(tmp_path):
    database = sqlite3.connect(":memory:")
    mapped = numbers().map(lambda e: database and e)
    with pytest.raises(ValueError, match="'database'.*Connection.*version="):
        mapped.cache(tmp_path)
    with pytest.raises(ValueError, match="source of your own.*version="):
        jd.Dataset([{"x": 1}]).cache(tmp_path)
    with pytest.raises(ValueError, match="generator.*version="):
        jd.from_generator(({"x": i} for i in range(3)), path=tmp_path)
    mapped.cache().cache(tmp_path / "second")
    mapped.cache(tmp_path, version=1)
    numbers().map(dict).cache(tmp_path, version=1)
    assert entries(tmp_path) == 1


def test_rebuilding_says_what_changed(tmp_path, caplog):
    def limited(limit):
        return numbers().map(lambda e: {"x": min(e["x"], limit)}).cache(tmp_path)

    limited(5000)
    with caplog.at_level("INFO", "jaxdata"):
        limited(6000)
    assert re.search("these changed: '?limit'?\\.", caplog.text)


@pytest.mark.parametrize("kind", ["arrays", "added", "table"])
def test_arrays_count_in_full_even_with_a_version(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(fingerprint, "WHOLE_BYTES", 0)
    monkeypatch.setattr(arrays, "WHOLE_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_SAMPLE_BYTES", 0)
    for value in (2, 3):
        columns = {"y": value * (np.arange(ROWS) == RARE)}
        if kind == "added":
            dataset = numbers().with_columns(**columns)
        else:
            dataset = jd.from_arrays(pa.table(columns) if kind == "table" else columns)
        assert dataset.cache(tmp_path, version=1).column("y").sum() == value


def test_a_file_is_known_by_its_bytes_and_not_by_its_place_or_time(tmp_path):
    def cached(name):
        return jd.from_tokens(tmp_path / name, dtype="uint16").cache(tmp_path / "kept")

    tokens = np.zeros(500_000, np.uint16)
    tokens.tofile(tmp_path / "a.bin")
    cached("a.bin")
    shutil.copy(tmp_path / "a.bin", tmp_path / "b.bin")
    os.utime(tmp_path / "a.bin", (5, 5))
    cached("a.bin"), cached("b.bin")
    assert entries(tmp_path / "kept") == 1
    tokens[12345] = 9
    tokens.tofile(tmp_path / "a.bin")
    os.utime(tmp_path / "a.bin", (5, 5))
    assert cached("a.bin")[0]["tokens"].sum() == 9


def test_a_generator_runs_again_only_when_it_changes(tmp_path):
    runs = []

    def counting(stop):
        runs.append(stop)
        yield from ({"x": i} for i in range(stop))

    def rows(stop, **options):
        return len(jd.from_generator(functools.partial(counting, stop), path=tmp_path, **options))

    assert [rows(3), rows(4), rows(3), rows(5, version=1), rows(6, version=1)] == [3, 4, 3, 5, 5]
    assert runs == [3, 4, 5]


def test_an_old_entry_serves_only_the_function_that_first_opens_it(tmp_path, cache_dir):
    kept = shutil.copytree(kinds.V1 / "kept", tmp_path / "kept")
    old = len(jd.from_generator((row for row in ()), path=kept))  # it needs no version
    assert len(jd.from_generator(kinds.sentences, path=kept)) == old > 1
    assert len(jd.from_generator(lambda: [{"x": 1}], path=kept)) == 1
    assert len(jd.from_generator(kinds.sentences, path=kept)) == old
    shutil.rmtree(cache_dir)
    assert len(jd.from_generator(lambda: [{"x": 1}], path=kept)) == 1


@pytest.mark.slow
def test_a_tokenizer_is_known_by_its_content(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")

    def encoder(words):
        model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a")
        tokenizer = tokenizers.Tokenizer(model)
        return lambda text: tokenizer.encode(text).ids

    used = encoder("abc")
    used("b")
    assert of(used) == of(encoder("abc")) != of(encoder("acb"))


def test_our_operations_are_known_by_their_arguments():
    crop = jd.images.center_crop
    assert of(crop(8, resize=10)) == of(crop(8, resize=10)) != of(crop(8, resize=11))


def resumes(saved, stream):
    try:
        stream.set_state(json.loads(json.dumps(saved.get_state())))
    except ValueError as error:
        assert "another stream" in str(error)
        return False
    return True


def test_a_state_knows_a_map_by_its_values_and_floats_within_rounding():
    def scaled(factor):
        return numbers().map(lambda e: {"x": np.float32([e["x"] * factor, np.nan]), "t": "text"})

    saved = scaled(1).stream(4)
    assert resumes(saved, scaled(1 + 1e-6).stream(4))
    assert resumes(saved, scaled(1).cache().stream(4))
    assert resumes(scaled(1).cache().stream(4), saved)
    assert not resumes(saved, scaled(1.1).stream(4))
    assert not resumes(jd.mix([scaled(1), scaled(1)], 4), jd.mix([scaled(1), scaled(2)], 4))


def test_a_state_knows_a_cache_by_every_row():
    def stream(value):
        return numbers().map(lambda e: {"x": value * (e["x"] == RARE)}).cache().stream(4)

    assert resumes(stream(2), stream(2)) and not resumes(stream(2), stream(3))


@pytest.mark.parametrize("how", ["transform", "batch_transform"])
def test_a_state_knows_a_transform_by_its_fields_and_shapes(how):
    def stream(name="x", width=2, factor=1):
        def widen(given, rng):
            return {name: np.stack([given["x"] * factor] * width, -1)}

        return numbers().stream(4, **{how: widen})

    assert resumes(stream(), stream(factor=5))
    assert not resumes(stream(), stream(width=3)) and not resumes(stream(), stream(name="y"))


def test_a_function_that_reads_globals_by_name_needs_a_version(tmp_path):
    rows = jd.from_arrays({"x": [1]}).map(lambda row: {"x": len(globals()["__name__"])})
    with pytest.raises(ValueError, match=r"globals\(\).*version="):
        rows.cache(tmp_path)
