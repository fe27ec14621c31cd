"""Train into gs://, with memory for the bucket and no way out: `python -m tests.train.bucket`.

TensorStore has a client of its own, so a pickle stands in for Orbax's arrays.
"""

import pickle
import sys

import fsspec
import jax
from fsspec.implementations.memory import MemoryFileSystem

import jaxdata as jd
from jaxdata._device.arrays import key_data, wrap_key
from jaxdata._train.checkpoints import snapshot
from tests.train import checkpoint_v1


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))


def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("This run must not use the network.")
    if event == "import" and arguments[0].startswith(("tensorflow", "google.cloud", "gcsfs")):
        raise SystemExit(f"{arguments[0]} was imported.")


def write(path, trees):
    path.mkdir()
    (path / "all").write_bytes(pickle.dumps(jax.tree.map(key_data, trees)))
    return lambda: None


def read(path, trees):
    saved = pickle.loads((path / "all").read_bytes())
    return {
        part: {name: wrap_key(leaf, saved[part][name]) for name, leaf in arrays.items()}
        for part, arrays in trees.items()
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)  # it imports google.cloud
    sys.addaudithook(refuse)
    fsspec.register_implementation("gcs", Bucket, clobber=True)
    snapshot.write, snapshot.read = write, read
    for steps in (2, 4):
        checkpoint_v1.train(checkpoint_v1.Total(), "gs://bucket/run", steps)
    jd.restore(model := checkpoint_v1.Total(), "gs://bucket/run")
    print(float(model.total[...]), len(Bucket.store))
