"""The costly augmentations of `jaxdata.preprocess`, compiled alone."""

from pathlib import Path

import jax
import numpy as np

from benchmarks import training
from jaxdata import preprocess as pp


def compiled(_: Path, name: str) -> dict[str, float]:
    """Images a second in batches of 32, with other draws each time; and XLA's count of the work.

    That count takes a loop's body once and a switch's dearest branch, so it is made for one image.
    """
    op = jax.jit(pp.rand_augment() if name == "rand_augment" else pp.color_jitter(*[0.4] * 3, 0.1))
    images = jax.device_put(np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), np.uint8))
    traced = op.trace({"X": images[:1]}, jax.random.key(0))
    flops = traced.lower(lowering_platforms=("tpu",)).cost_analysis()["flops"]

    def run(steps: int) -> None:
        for step in range(steps):
            jax.block_until_ready(op({"X": images}, jax.random.key(step)))

    return training.rate(run, len(images)) | {"flops": flops / 224**2}
