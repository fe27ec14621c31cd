"""Checkpoints store frozen weights once. `train(Tuned(), folder, 2)` wrote fixtures/v3/frozen."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata._train.checkpoints import folders


class Tuned(nnx.Module):
    """Each step adds 1 to the adapter."""

    def __init__(self, value=7, size=16_000):
        self.base = nnx.Param(jnp.full(size, value, jnp.float16))
        self.small = nnx.Param(jnp.full(3, value, jnp.float16))
        self.adapter = nnx.LoRAParam(jnp.zeros(()))


def train(model, folder, steps, optimizer=None, **options):
    return jd.fit(
        model,
        optimizer or nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.LoRAParam),
        jd.from_arrays({"x": np.ones(4, "float32")}).stream(2),
        loss=lambda m, batch, key: -m.adapter[...] * batch["x"],
        steps=steps,
        checkpoint_dir=folder,
        **{"checkpoint_every": 1, "log_every": 1, "progress": False, **options},
    )


def values(folder, step=None, size=16_000, **options):
    """What is restored for base, small and adapter."""
    folder = folder / f"jaxdata-step-{step:08d}" if step else folder
    jd.restore(model := Tuned(0, size), folder, **options)
    return [np.unique(x[...]).item() for x in (model.base, model.small, model.adapter)]


def stores(folder):
    return sorted(int(path.name[-8:]) for path in folder.glob("jaxdata-frozen-*"))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("by_optax", [False, True])
def test_checkpoints_are_under_a_hundredth_of_the_model_across_restarts_and_moves(
    tmp_path, by_optax
):
    def run(value, folder, steps):
        optimizer = optax.sgd(1.0) if by_optax else None  # the base has no gradient
        train(Tuned(value, 1 << 19), folder, steps, optimizer, keep_checkpoints=2)

    run(7, tmp_path / "a", 3)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    run(0, moved, 5)
    assert stores(moved) == [1] and size_of(moved) < 1.03 * (1 << 20)
    assert size_of(moved / "jaxdata-step-00000005") < 0.01 * (1 << 20)
    assert values(moved, size=1 << 19) == [7, 7, 5]
    assert values(moved, 4, 1 << 19, rename=lambda *pair: pair) == [7, 7, 4]


@pytest.mark.slow
def test_each_kept_checkpoint_has_the_frozen_weights_of_its_own_step(tmp_path):
    model = Tuned()

    def change(step, entry):
        if step == 2:
            model.small[...] += 1
        if step in (4, 6, 8):
            model.base[...] += 1

    best = ("loss", "max")  # the first step's
    train(model, tmp_path, 10, callback=change, keep_checkpoints=1, keep_best=best, keep_every=4)
    assert values(tmp_path, best=True) == [7, 7, 1]
    assert [values(tmp_path, step) for step in (4, 8, 10)] == [[8, 8, 4], [10, 8, 8], [10, 8, 10]]
    assert stores(tmp_path) == [1, 7, 9]
    assert size_of(tmp_path / "jaxdata-step-00000010") < 16_000


def test_a_save_that_died_after_its_frozen_weights_leaves_nothing_behind(tmp_path, monkeypatch):
    def die(*arguments):
        raise OSError("no power")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no power"):
        patch.setattr(folders, "commit", die)
        train(Tuned(1), tmp_path, 1)
    assert stores(tmp_path) == [1]
    train(Tuned(2), tmp_path, 2, checkpoint_every=2)
    assert stores(tmp_path) == [2] and values(tmp_path) == [2, 2, 2]


def test_frozen_weights_that_are_removed_during_the_run_are_written_again(tmp_path):
    def clean(step, entry):
        if step == 3:
            shutil.rmtree(tmp_path / "jaxdata-frozen-00000001")

    train(Tuned(), tmp_path, 4, callback=clean)
    assert values(tmp_path) == [7, 7, 4]


def test_a_step_without_its_own_frozen_weights_is_refused(tmp_path):
    for value in (1, 2):
        train(Tuned(value), tmp_path / str(value), 2)
    shutil.copytree(tmp_path / "1/jaxdata-step-00000002", tmp_path / "copy/jaxdata-step-00000002")
    for _ in range(2):
        with pytest.raises(jd.DataError, match="frozen-00000001 holds the frozen weights"):
            values(tmp_path / "copy")
        name = "jaxdata-frozen-00000001"
        shutil.copytree(tmp_path / "2" / name, tmp_path / "copy" / name, dirs_exist_ok=True)


def test_version_3_frozen_weights_still_open_and_resume(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v3/frozen", tmp_path / "old")
    assert values(folder) == [7, 7, 2]
    train(Tuned(0), folder, 3)
    assert values(folder) == [7, 7, 3] and stores(folder) == [1]
