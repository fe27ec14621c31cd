"""Safetensors, parts of models, and other names, through `save` and `restore`."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

import jaxdata as jd
from tests.train import job, toys

either_format = pytest.mark.parametrize("name", ["folder", "model.safetensors"])
KERNEL, BIAS = np.arange(12, dtype="float32").reshape(4, 3), np.array([1, 2, 3], "float32")


def linear(outputs=3, **options):
    return nnx.Linear(4, outputs, rngs=nnx.Rngs(0), **options)


class Net(nnx.Module):
    def __init__(self, seed, classes=3):
        rngs = nnx.Rngs(seed)
        self.body = nnx.LoRALinear(4, 8, lora_rank=2, rngs=rngs)
        self.head = nnx.Linear(8, classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x))


def trained():
    spec = {"y": jd.Field((), "int32", names=("ant", "bee", "cat"))}
    rows = jd.from_arrays(toys.arrays()).map(dict, spec=spec)
    jd.fit(model := Net(0), optax.sgd(0.1), rows.stream(8), steps=1, progress=False)
    return model


@pytest.fixture(scope="module")
def named():
    return trained()


def test_safetensors_hold_the_weights_by_name_without_random_state(tmp_path):
    jd.save(model := job.Net(), path := tmp_path / "new" / "net.safetensors")
    expected = {k: v for k, v in job.weights(model).items() if "drop" not in k}
    stored = load_file(path)
    assert len(stored) == len(expected) and stored["steps"].shape == ()
    np.testing.assert_array_equal(stored["last.kernel"], model.last.kernel[...])
    (tmp_path / "new" / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "new" / "plain").stat().st_mode
    jd.restore(other := job.Net(seed=1, dropout=0), path)
    job.assert_same(job.weights(other), expected)


@either_format
def test_class_names_come_with_the_head_and_only_with_it(tmp_path, named, name):
    jd.save(named, path := tmp_path / name)
    jd.restore(same := Net(1), path)
    assert jd.class_names(same) == {"y": ("ant", "bee", "cat")}
    wider = Net(1, 5)
    assert jd.restore(wider, path, strict=False) == ["head.bias", "head.kernel"]
    toys.assert_same(wider.body, named.body)
    toys.assert_same(wider.head, Net(1, 5).head)

    def without_head(name, array):
        return None if "head" in name else (name, array)

    jd.restore(fresh := Net(1), path, strict=False, rename=without_head)
    assert jd.class_names(wider) == jd.class_names(fresh) == {}


@either_format
def test_only_writes_the_adapters_which_load_beside_other_weights(tmp_path, named, name):
    jd.save(named, path := tmp_path / name, only=nnx.Any(nnx.LoRAParam, nnx.PathContains("head")))
    with pytest.raises(ValueError, match="body.bias was absent.*strict=False"):
        jd.restore(other := Net(1), path)
    toys.assert_same(other, Net(1))
    assert jd.restore(other, path, strict=False) == ["body.bias", "body.kernel"]
    toys.assert_same(other.body.lora, named.body.lora)
    assert jd.class_names(other) == jd.class_names(named)
    with pytest.raises(ValueError, match="selects none"):
        jd.save(named, path, only=nnx.BatchStat)
    with pytest.raises(ValueError, match="another model"):
        jd.restore(linear(), path, strict=False)


@either_format
@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_floats_take_the_models_dtype(tmp_path, name, dtypes):
    saved, other = (linear(param_dtype=jnp.dtype(dtype)) for dtype in dtypes)
    saved.kernel[...] = jnp.asarray(KERNEL, dtypes[0])
    jd.save(saved, tmp_path / name)
    jd.restore(other, tmp_path / name)
    assert other.kernel.dtype == dtypes[1] and np.array_equal(other.kernel[...], KERNEL)


def test_rename_turns_names_and_layouts_both_ways(tmp_path):
    def swap(name, array):
        return {"kernel": "weight", "weight": "kernel"}.get(name, name), array.T

    jd.save(model := linear(), path := tmp_path / "torch.safetensors", rename=swap)
    np.testing.assert_array_equal(load_file(path)["weight"], np.asarray(model.kernel[...]).T)
    jd.restore(abstract := nnx.eval_shape(linear), path, rename=swap)
    toys.assert_same(abstract, model)
    with pytest.raises(TypeError, match=r"\(name, array\) or None"):
        jd.restore(model, path, rename=lambda name, array: name)
    with pytest.raises(ValueError, match="same name"):
        jd.save(model, path, rename=lambda name, array: ("one", array))
    with pytest.raises(ValueError, match="rename= only with"):
        jd.save(model, tmp_path / "folder", rename=swap)


def test_shards_load_by_their_index_and_a_fault_in_the_last_changes_nothing(tmp_path):
    shards = {"kernel": "a-1-of-2.safetensors", "bias": "a-2-of-2.safetensors"}
    (index := tmp_path / "model.safetensors.index.json").write_text('{"weight_m')
    with pytest.raises(jd.DataError, match="index.json"):
        jd.restore(linear(), tmp_path)
    index.write_text(json.dumps({"weight_map": shards}))
    save_file({"kernel": -KERNEL}, tmp_path / "consolidated.safetensors")
    save_file({"kernel": KERNEL}, tmp_path / shards["kernel"])
    model, last = linear(), tmp_path / shards["bias"]
    with pytest.raises(FileNotFoundError, match="a-2-of-2"):
        jd.restore(model, tmp_path)
    for tensors, words in [
        ({"bias": BIAS[:2]}, r"bias was float32\[2\], now float32\[3\]"),
        ({"bias": BIAS.astype("int32")}, r"bias was int32\[3\]"),
        ({"bias": BIAS, "more": BIAS}, r"more was float32\[3\], now absent"),
    ]:
        save_file(tensors, last)
        with pytest.raises(ValueError, match=words):
            jd.restore(model, tmp_path)
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(jd.DataError, match="a-2-of-2"):
        jd.restore(model, tmp_path)
    with pytest.raises(ValueError, match="hold no run"):
        jd.restore(model, tmp_path, best=True)
    toys.assert_same(model, linear())
    save_file({"bias": BIAS}, last)
    jd.restore(model, tmp_path)
    assert np.array_equal(model.kernel[...], KERNEL) and np.array_equal(model.bias[...], BIAS)


@pytest.mark.parametrize("names", [["a.kernel"], ["b.kernel"], ["c.kernel", "a.kernel"]])
def test_a_tied_weight_loads_under_any_of_its_names(tmp_path, names):
    class Tied(nnx.Module):
        def __init__(self):
            self.c, self.a = linear(use_bias=False), linear(use_bias=False)
            self.b = self.c
            self.a.kernel = self.c.kernel

    save_file(dict.fromkeys(names, KERNEL), path := tmp_path / "tied.safetensors")
    jd.restore(model := Tied(), path)
    assert model.a.kernel is model.b.kernel and np.array_equal(model.c.kernel[...], KERNEL)
    save_file({"a.kernel": KERNEL, "c.kernel": -KERNEL}, path)
    with pytest.raises(ValueError, match="Two different arrays are stored for a.kernel"):
        jd.restore(model, path)


@either_format
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_model_keeps_its_sharding_even_if_abstract(tmp_path, name, kind):
    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), axis_types=(kind,))

    def sharded(seed, dtype):
        init = nnx.with_partitioning(nnx.initializers.normal(), ("fsdp", None))
        return nnx.Linear(8, 3, kernel_init=init, param_dtype=dtype, rngs=nnx.Rngs(seed))

    with jax.set_mesh(mesh):
        jd.save(saved := sharded(0, jnp.bfloat16), tmp_path / name)
        for model in (sharded(1, jnp.float32), nnx.eval_shape(lambda: sharded(1, jnp.float32))):
            jd.restore(model, tmp_path / name)
            kernel = model.kernel.get_value()
            assert kernel.sharding == NamedSharding(mesh, P("fsdp", None))
            assert kernel.dtype == "float32"
            np.testing.assert_array_equal(kernel, np.asarray(saved.kernel[...], "float32"))


@either_format
def test_an_abstract_model_with_dropout_can_be_trained_once_restored(tmp_path, name):
    def make():
        return nnx.Sequential(linear(), *(nnx.Dropout(0.5, rngs=nnx.Rngs(i)) for i in (1, 2)))

    jd.save(make(), tmp_path / name)
    jd.restore(model := nnx.eval_shape(make), tmp_path / name)
    first, second = (dropout(np.ones(64)) for dropout in model.layers[1:])
    assert set(first.tolist()) == {0, 2}
    assert (first != second).any()
    assert toys.fit(model, optax.sgd(0.1), toys.data().stream(8), steps=1).step == 1


def test_export_says_that_a_batch_lacks_the_models_input(tmp_path):
    with pytest.raises(ValueError, match="no field 'X'.*'tokens'.*preprocess="):
        jd.export(linear(), tmp_path / "model.jax", {"tokens": np.ones((1, 4))})


def test_a_restored_optimizer_carries_on_as_if_never_stopped(tmp_path):
    def fresh(tx=None):
        return (model := linear()), nnx.Optimizer(model, tx or optax.adam(0.1), wrt=nnx.Param)

    stream = toys.data().stream(8)
    toys.fit(*fresh(), stream, steps=2, checkpoint_dir=tmp_path, ema=0.5)
    toys.fit(*(whole := fresh()), stream, steps=4)
    model, optimizer = fresh(optax.adamw(0.1))
    with pytest.raises(ValueError, match="another optimizer"):
        jd.restore(model, tmp_path, optimizer=optimizer)
    toys.assert_same(model, linear())
    model, optimizer = fresh()
    jd.restore(model, tmp_path, optimizer=optimizer)
    toys.fit(model, optimizer, stream, steps=4)
    toys.assert_same(model, whole[0])


MEASURE = """
import re, sys, jax.numpy as jnp, jaxdata as jd, orbax.checkpoint
from flax import nnx
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
restore, before = jd.restore, jnp.ones(1).block_until_ready().size * peak()
model = nnx.eval_shape(lambda: nnx.List([nnx.Param(jnp.ones(1 << 20)) for _ in range(64)]))
restore(model, sys.argv[1])
print((peak() - before) / (256 << 20))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@either_format
def test_restore_never_holds_the_file_twice(tmp_path, name):
    jd.save(nnx.List([nnx.Param(jnp.ones(1 << 20)) for _ in range(64)]), tmp_path / name)
    share = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / name])
    assert 0.9 < float(share) < 1.7
