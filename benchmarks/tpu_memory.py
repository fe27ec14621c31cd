"""Compile `fit`'s programs for TPUs, without one, and report their temporary memory.

It needs the `libtpu` that `jax[tpu]` asks for. That library looks for a cloud metadata server, so
run this without a network:

    unshare -rn python -m benchmarks.tpu_memory
"""

import functools
import math
import os
import socket
import sys
from typing import Any

os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_LOG_DIR="disabled",
)

import jax
import numpy as np
import optax
from flax import nnx
from jax.experimental import topologies
from jax.sharding import Mesh

import jaxdata as jd
from jaxdata._device import columns
from jaxdata._device.placement import Placement
from jaxdata._train.loop.dispatch import Dispatch
from jaxdata._train.step import flat
from jaxdata._train.step.step import Step

CHIPS = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v6e": "v6e:2x2"}
ROWS = {"CIFAR": 50_000, "ImageNet": 1_281_167}
IMAGE, BATCH, STEPS = (32, 32, 3), 128, 32


def _temporaries(placement: Placement, rows: int, stored_flat: bool) -> tuple[int, int]:
    """Bytes for 32 steps of a CNN on resident images, and for sending a chunk of them."""
    shaped = functools.partial(jax.ShapeDtypeStruct, sharding=placement.replicated)
    model = jd.models.CNN(IMAGE, 10, rngs=nnx.Rngs(0))
    structure, leaves = flat.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))
    shape = (rows, math.prod(IMAGE)) if stored_flat else (rows, *IMAGE)
    images = shaped(shape, np.uint8)
    resident = {"image": columns.Column(images, IMAGE)}
    resident["label"] = columns.Column(shaped((rows,), np.int32), ())
    step = Step(None, jd.preprocess.preprocess_batch)
    dispatch = Dispatch(step, placement, structure, [placement.replicated] * len(leaves))
    number, indices = shaped((), np.uint32), [shaped((STEPS, BATCH), np.int32)]
    weights: Any = [shaped(leaf.shape, leaf.dtype) for leaf in leaves]
    chunk = shaped((columns._CHUNK_BYTES // math.prod(IMAGE), *shape[1:]), np.uint8)
    program = jax.jit(dispatch, donate_argnums=0)
    with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
        training = program.lower(weights, shaped((3,), np.uint32), number, indices, resident)
        sending = columns.write_rows.lower(images, chunk, shaped((), np.int32))
    return tuple(
        each.compile().memory_analysis().temp_size_in_bytes for each in (training, sending)
    )


def main() -> None:
    """Print a Markdown table."""
    if any(name != "lo" for _, name in socket.if_nameindex()):
        sys.exit("Run this without a network: unshare -rn python -m benchmarks.tpu_memory")
    print("| TPU | rows | data MiB | training | sending | training, if not stored flat |")
    print("|---|---|---|---|---|---|")
    for chip, topology in CHIPS.items():
        devices = topologies.get_topology_desc(topology, "tpu").devices
        placement = Placement(Mesh(np.array(devices), ("data",)))
        for name, rows in ROWS.items():
            size, cells = rows * math.prod(IMAGE), []
            for stored_flat in (True, False):
                try:
                    found = _temporaries(placement, rows, stored_flat)[: 1 + stored_flat]
                    cells += [f"{n / 2**20:,.1f} MiB ({n / size:.1%})" for n in found]
                except jax.errors.JaxRuntimeError as error:
                    if stored_flat or "RESOURCE_EXHAUSTED" not in str(error):
                        raise
                    cells.append("does not fit")
            print(f"| {chip} | {name}'s | {size / 2**20:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
