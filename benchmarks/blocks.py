"""How well `Blocks` mixes the worst case: records sorted by class.

    python benchmarks/blocks.py [--seeds 3] [--dataset fashion_mnist]

For each shuffle it reports the classes in a batch, and the test accuracy of a linear classifier
trained by SGD in that order: on made-up features with ImageNet's rows and classes, and on a real
dataset if one is named.

Results, from `--dataset fashion_mnist`, with batches of 256: 500 steps on the made-up features
(1,281,167 rows, 1,000 classes), and one epoch on Fashion-MNIST. They are means over three seeds,
with standard deviations up to 0.008. The block size matters far more than the window.

                                       1,000 classes             Fashion-MNIST
    shuffle           rows a window    classes a batch  accuracy  accuracy
    True                               226              0.925     0.797
    Blocks(8, 2048)   16,384           216              0.899     0.796
    Blocks(16, 1024)  16,384           204              0.849     0.795
    Blocks(16, 256)    4,096           154              0.845     0.794  (the default)
    Blocks(32, 512)   16,384           184              0.728     0.795
    Blocks(64, 1024)  65,536           204              0.650     0.796
    Blocks(64, 256)   16,384           152              0.578     0.794
    Blocks(64, 64)     4,096            65              0.573     0.790
    Blocks(256, 64)   16,384            68              0.269     0.778
    Blocks(1024, 16)  16,384            26              0.151     0.749
    False                                1              0.087     0.438
"""

import argparse
import itertools

import numpy as np

import jaxdata as jd

BATCH = 256
SHUFFLES = [
    True,
    *(jd.Blocks(size, 16384 // size) for size in (8, 16, 32, 64, 256, 1024)),
    jd.Blocks(16, 256),
    jd.Blocks(64, 64),
    jd.Blocks(64, 1024),
    False,
]


class Clusters:
    """1,281,167 rows in 1,000 classes, each a Gaussian cloud."""

    steps, rate = 500, 2.0

    def __init__(self) -> None:
        self.labels = np.arange(1_281_167) * 1000 // 1_281_167
        rng = np.random.default_rng(0)
        self._centres = rng.standard_normal((1000, 32), np.float32)
        self._noise = rng.standard_normal((100_003, 32), np.float32)
        labels = np.arange(10_000) % 1000
        self.test = self._centres[labels] + rng.standard_normal((10_000, 32), np.float32), labels

    def features(self, rows: np.ndarray) -> np.ndarray:
        """The features of these rows."""
        return self._centres[self.labels[rows]] + self._noise[rows % len(self._noise)]


class Images:
    """A prepared image dataset, sorted by label, for one epoch."""

    rate = 0.1

    def __init__(self, name: str) -> None:
        parts = jd.load(name, split=["train", "test"], download=False, fields=["image", "label"])
        train, test = (part.to_arrays() for part in parts)
        order = np.argsort(train["label"], kind="stable")
        self._images, self.labels = train["image"][order], train["label"][order]
        self._mean = self._images.mean(0, np.float32)
        self.test = self._flat(test["image"]), test["label"]
        self.steps = len(order) // BATCH

    def _flat(self, images: np.ndarray) -> np.ndarray:
        return (images - self._mean).reshape(len(images), -1) / 255

    def features(self, rows: np.ndarray) -> np.ndarray:
        """The features of these rows."""
        return self._flat(self._images[rows])


def trial(data: Clusters | Images, shuffle: bool | jd.Blocks, seed: int) -> tuple[float, float]:
    """Mean classes a batch, and test accuracy, after training in this order."""
    weights = np.zeros((data.test[0].shape[1], data.labels.max() + 1), np.float32)
    bias, classes = np.zeros(weights.shape[1], np.float32), []
    rows = jd.from_arrays({"row": np.arange(len(data.labels))})
    for batch in itertools.islice(rows.stream(BATCH, seed=seed, shuffle=shuffle), data.steps):
        x, y = data.features(batch["row"]), data.labels[batch["row"]]
        logits = x @ weights + bias
        error = np.exp(logits - logits.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(BATCH), y] -= 1
        weights -= data.rate / BATCH * (x.T @ error)
        bias -= data.rate * error.mean(0)
        classes.append(len(np.unique(y)))
    x, y = data.test
    return np.mean(classes), np.mean((x @ weights + bias).argmax(1) == y)


def main() -> None:
    """Print one table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dataset", help="a prepared TFDS dataset with image and label")
    args = parser.parse_args()
    sets = {"1,000 clusters": Clusters()}
    if args.dataset:
        sets[args.dataset] = Images(args.dataset)
    columns = [f"{name}: {what}" for name in sets for what in ("classes a batch", "accuracy")]
    print(f"| shuffle | rows a window | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
    for shuffle in SHUFFLES:
        cells = [f"`{shuffle}`", ""]
        if isinstance(shuffle, jd.Blocks):
            size, window = shuffle.size, shuffle.window
            cells = [f"`Blocks({size}, {window})`", f"{size * window:,}"]
        for data in sets.values():
            classes, accuracy = np.transpose([trial(data, shuffle, s) for s in range(args.seeds)])
            cells += [f"{classes.mean():.1f}", f"{accuracy.mean():.3f} ± {accuracy.std():.3f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
