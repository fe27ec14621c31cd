"""`export`, against `predict`."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata import preprocess as pp
from tests.train import job

pytestmark = pytest.mark.slow

SERVE = """
import json, sys
sys.modules.update(jaxdata=None, flax=None, optax=None, orbax=None)
import jax, numpy as np
exported = jax.export.deserialize(bytearray(open("out/model.jax", "rb").read()))
images = np.load("images.npy")
outputs = [exported.call({"image": part}).tolist() for part in (images[:1], images[1:])]
print(json.dumps([sum(outputs, []), exported.platforms, json.load(open("out/model.jax.json"))]))
"""


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_a_process_with_only_jax_gets_predicts_values_for_any_number_of_rows(tmp_path):
    rows = job.data().map(dict, spec={"label": jd.Field((), "int64", names=("a", "b", "ç"))})
    job.train(model := job.Net(), 4, stream=rows.stream(job.BATCH))  # it has dropout and norms
    images, prepare = rows.column("image"), pp.preprocess_batch
    jd.export(model, tmp_path / "out/model.jax", {"image": images[:2]}, preprocess=prepare)
    np.save(tmp_path / "images.npy", images)
    printed = subprocess.check_output([sys.executable, "-c", SERVE], cwd=tmp_path)
    outputs, platforms, names = json.loads(printed)
    np.testing.assert_allclose(outputs, jd.predict(model, rows, preprocess=prepare), atol=1e-5)
    assert {"cpu", "cuda", "tpu"} <= set(platforms) and names == {"label": ["a", "b", "ç"]}
    assert not model.drop.deterministic


def test_a_convolutional_network_in_bfloat16_takes_an_array_and_gives_float32(tmp_path):
    model = jd.models.CNN((5, 5, 1), 3, channels=[4], dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(7, 5, 5, 1))
    jd.export(model, tmp_path / "cnn", x[:1])
    found = load(tmp_path / "cnn").call(x)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, jd.predict(model, jd.from_arrays({"X": x})), atol=0.02)


def test_a_sharded_model_runs_on_one_device(tmp_path):
    init = nnx.with_partitioning(nnx.initializers.normal(), ("fsdp", None))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("fsdp",))):
        model = nnx.Embed(8, 3, embedding_init=init, rngs=nnx.Rngs(0))
        jd.export(model, tmp_path / "embed", np.array([[0, 1]]))
    exported, ids = load(tmp_path / "embed"), np.array([[7, 1], [2, 2]])
    assert exported.nr_devices == 1
    np.testing.assert_array_equal(exported.call(ids), np.asarray(model.embedding[...])[ids])
