"""Over random chains of methods, edits and kills, a kept cache equals the uncached rows."""

import json
import os
import random
import signal
import sys
import types

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core import view

pytestmark = pytest.mark.slow

ROWS = 400
# The functions report to an attribute of `sys`, which no digest follows.
HOOK = "_jaxdata_test_hook"


class Experiment:
    """Data in a file and in an array, a chain of methods, and functions that each edit one row."""

    def __init__(self, rng, folder):
        self.rng, self.folder = rng, folder
        self.written, self.added = np.arange(ROWS), np.zeros(ROWS, int)
        self.steps = [[self._map, 0, 1]]
        for _ in range(rng.randint(1, 5)):
            method = rng.choice([self._map, self._map, self._reorder, self._join, self._cache])
            self.steps.append([method, rng.randrange(ROWS), rng.randrange(99)])
        rng.shuffle(self.steps)
        self.write()

    def write(self):
        rows = [{"id": i, "x": 1000 + int(x)} for i, x in enumerate(self.written)]
        (self.folder / "new").write_text("".join(json.dumps(row) + "\n" for row in rows))
        os.utime(self.folder / "new", (9, 9))
        (self.folder / "new").replace(self.folder / "rows.jsonl")

    def edit(self):
        rng, kind = self.rng, self.rng.choice(["file", "array", "row", "value", "value", "none"])
        if kind == "file":
            self.written[rng.randrange(ROWS)] += 1
            self.write()
        elif kind == "array":
            self.added[rng.randrange(ROWS)] += 1
        elif kind != "none":
            rng.choice(self.steps)[1 if kind == "row" else 2] = rng.randrange(ROWS)

    def dataset(self, caches):
        dataset = jd.from_jsonl(self.folder / "rows.jsonl", cache=False)
        dataset = dataset.with_columns(y=self.added.copy())
        for method, row, value in self.steps:
            if caches or method != self._cache:
                dataset = method(dataset, row, value)
        return dataset

    def _map(self, dataset, row, value):
        """The numbers lie in the code, in a global of a helper, or in a closure."""
        scope = {"sys": sys, "ROW": row, "held": types.SimpleNamespace(value=value)}
        bump = [f"{value} * (ids == {row})", "held.value * (ids == ROW)"][row % 2]
        exec(f"def bump(ids):\n    sys.{HOOK}(ids)\n    return {bump}", scope)
        bump = scope["bump"]
        return dataset.map(lambda e: {**e, "x": e["x"] + bump(e["id"])}, batched=value % 2 == 0)

    def _reorder(self, dataset, row, value):
        return [
            lambda: dataset[::-1],
            lambda: dataset[value % 7 :],
            lambda: dataset.filter(lambda batch: batch["id"] != row, batched=True),
            lambda: dataset.split([0.9, 0.1], seed=value, group="id")[0],
        ][row % 4]()

    def _join(self, dataset, row, value):
        if row % 2:
            return jd.concat([dataset, dataset[: value + 1]])
        return dataset.with_columns(z=np.arange(len(dataset)) == value)

    def _cache(self, dataset, row, value):
        return dataset.cache(self.folder / "inner" if row % 2 else None)


def kill_a_build(experiment, calls):
    """Build in a child that is killed once the functions have seen so many rows."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == signal.SIGKILL

    def hook(ids):
        nonlocal calls
        calls -= np.size(ids)
        if calls < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        signal.alarm(60)
        dataset = experiment.dataset(caches=True)
        setattr(sys, HOOK, hook)
        dataset.cache(experiment.folder / "kept")
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", range(12))
def test_a_kept_cache_equals_the_uncached_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(view, "CHUNK_ROWS", 20)
    monkeypatch.setattr(view, "ordered_map", lambda call, parts, _: (call(p) for p in parts))
    monkeypatch.setattr(sys, HOOK, lambda ids: None, raising=False)
    rng = random.Random(seed)
    experiment = Experiment(rng, tmp_path)
    for _ in range(8):
        experiment.edit()
        if rng.random() < 0.5:
            kill_a_build(experiment, rng.randrange(100, 2 * ROWS))
            experiment.edit()
        kept = experiment.dataset(caches=True).cache(tmp_path / "kept")
        np.testing.assert_equal(kept.to_arrays(), experiment.dataset(caches=False).to_arrays())
        before = sorted(tmp_path.glob("*/columns-*"))
        experiment.dataset(caches=True).cache(tmp_path / "kept")
        assert sorted(tmp_path.glob("*/columns-*")) == before
