"""scikit-learn's handwritten digits as a TFDS builder: a real dataset that needs no network."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

_DESCRIPTION = """\
1,797 handwritten digits of 8x8 pixels: the test part of the UCI dataset "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (CC BY 4.0), as scikit-learn ships it.

The original values, 0 to 16, are multiplied by 15. Every fifth image of each class is in the
test split, so the same writers appear in both splits.
"""
_CITATION = """\
@misc{alpaydin1998optdigits,
  author = {Alpaydin, E. and Kaynak, C.},
  title = {Optical Recognition of Handwritten Digits},
  howpublished = {UCI Machine Learning Repository},
  year = {1998}
}
"""
_HOMEPAGE = "https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits"


# Not registered, so that the name stays free for users' own builders.
class Digits(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """The dataset behind `load("digits")`."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {
            "image": tfds.features.Image(shape=(8, 8, 1)),
            "label": tfds.features.ClassLabel(names=[str(digit) for digit in range(10)]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=_DESCRIPTION,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage=_HOMEPAGE,
            citation=_CITATION,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples(False), "test": self._generate_examples(True)}

    def _generate_examples(self, held_out: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        from sklearn.datasets import load_digits

        digits, seen = load_digits(), [0] * 10
        images = (digits.images[..., None] * 15).astype(np.uint8)
        for i, label in enumerate(digits.target.tolist()):
            seen[label] += 1
            if (seen[label] % 5 == 0) == held_out:
                yield i, {"image": images[i], "label": label}
