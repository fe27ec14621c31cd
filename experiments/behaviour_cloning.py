"""Behaviour cloning on RLDS episodes: from the last two frames to the next four actions.

    python experiments/behaviour_cloning.py --tfds-dir bridge_dataset/1.0.0 \\
        --image steps/observation/image_0

Without --tfds-dir it simulates episodes in RLDS's layout, of a dot that is steered to the centre.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp

SIDE, HISTORY, CHUNK = 16, 2, 4


def simulate(episodes: int) -> Iterator[dict]:
    """The expert damps the dot's speed, which one frame alone doesn't show."""
    rng, grid = np.random.default_rng(0), np.indices((SIDE, SIDE)).T / (SIDE - 1) * 2 - 1
    for _ in range(episodes):
        place, speed, frames, actions = rng.uniform(-0.8, 0.8, 2), np.zeros(2), [], []
        for _ in range(rng.integers(12, 24)):
            frames.append(255 * np.exp(-20 * np.square(grid - place).sum(-1, keepdims=True)))
            actions.append(-0.15 * place - 0.2 * speed)
            speed = speed + actions[-1]
            place = place + speed
        yield {"steps": {"observation": {"image": np.uint8(frames)}, "action": np.float32(actions)}}


def chunk_error(model: Any, batch: dict, key: Any = None) -> tuple:
    """The squared error over the actions that lie inside the episode, each weighing the same."""
    predicted = model(batch["X"]).reshape(batch["y"].shape)
    errors, real = jnp.square(predicted - batch["y"]).mean(-1), batch["y_mask"]
    return errors.mean(1, where=real), {"_count": real.sum(1)}


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the test error on standardized actions, and that of always taking the mean action."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--tfds-dir", help="a prepared RLDS dataset")
    parser.add_argument("--image", default="steps/observation/image", help="its camera")
    parser.add_argument("--action", default="steps/action", help="its vector of actions")
    parser.add_argument("--steps", type=int, default=2000, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="300 steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=300)
    args = parser.parse_args(argv)

    if args.tfds_dir:
        episodes = jd.from_tfds_dir(
            args.tfds_dir, fields=[args.image, args.action], image_size=SIDE
        )
    else:
        episodes = jd.from_generator(simulate(300))
    # Split by episode first: windows of one episode overlap.
    steps = [part.explode("steps") for part in episodes.split([0.8, 0.2], seed=args.seed)]
    offsets = {"X": (args.image, range(1 - HISTORY, 1)), "y": (args.action, range(CHUNK))}
    train, test = (s.windows(offsets, edge="repeat").select("X", "y", "y_mask") for s in steps)

    actions = steps[0].column(args.action)
    scale = np.where(actions.std(0) > 0, actions.std(0), 1)
    prepare = pp.chain(pp.rescale(), pp.standardize(actions.mean(0), scale, "y"))
    sizes = (int(np.prod(train.spec[name].shape)) for name in ("X", "y"))
    model = models.MLP(*sizes, hidden=(128, 128), rngs=nnx.Rngs(args.seed))
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, args.steps))
    task = {"preprocess": prepare, "loss": chunk_error}
    jd.fit(model, optimizer, train.stream(64, seed=args.seed), steps=args.steps, **task)
    error = jd.evaluate(model, test, **task)["loss"]
    targets = (test.column("y") - actions.mean(0)) / scale
    baseline = float(np.square(targets[test.column("y_mask")]).mean())
    print(f"test error {error:.4f}; the mean action gives {baseline:.4f}")
    return {"error": error, "baseline": baseline}


if __name__ == "__main__":
    main()
