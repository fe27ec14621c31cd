"""Density models without labels: a VAE on binarized images, and one on dequantized images.

python experiments/density.py fashion_mnist
"""

import argparse
import math

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.scipy.stats import logistic, norm

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp

dequantized = pp.chain(pp.preprocess_batch, pp.reshape(-1))


class VAE(nnx.Module):
    """Gaussian latents, decoded to `outputs` numbers a pixel."""

    def __init__(self, pixels: int, outputs: int, latents: int, rngs: nnx.Rngs) -> None:
        self.encoder = models.MLP(pixels, 2 * latents, hidden=(256,), rngs=rngs)
        self.decoder = models.MLP(latents, outputs * pixels, hidden=(256,), rngs=rngs)

    def __call__(self, x: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The decoder's output for one sample of the latents, and that sample's log q/p."""
        mean, spread = jnp.split(self.encoder(x), 2, axis=-1)
        std = nnx.softplus(spread) + 1e-4
        z = mean + std * jax.random.normal(key, mean.shape)
        return self.decoder(z), (norm.logpdf(z, mean, std) - norm.logpdf(z)).sum(-1)


def nats(model: VAE, batch: dict, key: jax.Array) -> jax.Array:
    """The negative ELBO of each image, thresholded at 1/2."""
    x = (batch["image"].reshape(len(batch["image"]), -1) >= 128).astype(jnp.float32)
    logits, divergence = model(x, key)
    return optax.sigmoid_binary_cross_entropy(logits, x).sum(-1) + divergence


def bits_per_dimension(model: VAE, batch: dict, key: jax.Array) -> jax.Array:
    """An upper bound on the bits that each 8-bit pixel costs.

    The bound holds only with the noise, so the loss dequantizes by itself: `preprocess=` adds no
    noise in evaluation.
    """
    noise_key, latent_key = jax.random.split(key)
    x = dequantized(batch, noise_key)["X"]
    decoded, divergence = model(x, latent_key)
    centre, log_scale = jnp.split(decoded, 2, axis=-1)
    log_density = logistic.logpdf(x, nnx.sigmoid(centre), jnp.exp(log_scale - 2) + 1e-3).sum(-1)
    return (divergence - log_density) / (x.shape[-1] * math.log(2)) + 8  # A bin is 2**-8 wide.


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train both, and return their test bounds."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("dataset", nargs="?", default="fashion_mnist", help="a TFDS name")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the data")
    parser.add_argument("--latents", type=int, default=16, help="size of the code")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="a few seconds on the 8x8 digits")
    if parser.parse_args(argv).quick:
        parser.set_defaults(dataset="digits")
    args = parser.parse_args(argv)

    train, test = jd.load(args.dataset, split=["train", "test"], fields=["image"])
    pixels, results = math.prod(train.spec["image"].shape), {}
    for loss, outputs in ((nats, 1), (bits_per_dimension, 2)):
        model = VAE(pixels, outputs, args.latents, nnx.Rngs(args.seed))
        stream = train.stream(128, seed=args.seed)
        jd.fit(model, optax.adam(1e-3), stream, epochs=args.epochs, loss=loss, seed=args.seed)
        results[loss.__name__] = jd.evaluate(model, test, loss=loss)["loss"]
    print(f"binarized: at most {results['nats']:.1f} nats an image")
    print(f"dequantized: at most {results['bits_per_dimension']:.3f} bits per dimension")
    return results


if __name__ == "__main__":
    main()
