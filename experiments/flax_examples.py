"""The input pipelines of six of Flax's examples, in jaxdata.

    python experiments/flax_examples.py mnist   # prints the fields of a training batch

The originals are at https://github.com/google/flax/tree/main/examples. Every stream here shuffles
all its rows and resumes exactly. Batch sizes are global, so there is no split by host and no
leading axis for devices. Give `stream` and `prepare` to `jd.fit`, or call `prepare(batch, key)` in
a step of your own and feed it with `jd.to_device`.

The pipelines were tested on small TFDS datasets with the real ones' names and features.
"""

import argparse
import collections
from types import SimpleNamespace

import numpy as np

import jaxdata as jd
from jaxdata import images
from jaxdata import preprocess as pp

UNKNOWN, START, END = 1, 2, 3  # the special words of sst2; 0 pads
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # of ImageNet


def mnist() -> SimpleNamespace:
    """Pixels from 0 to 1."""
    train, test = jd.load("mnist", split=["train", "test"])
    prepare = pp.rescale(1 / 255, field="image")
    return SimpleNamespace(stream=train.stream(128, seed=0), test=test, prepare=prepare)


def vae() -> SimpleNamespace:
    """Binary pixels as float32[128, 784]."""
    train, test = jd.load("binarized_mnist", split=["train", "test"])
    prepare = pp.chain(pp.rescale(1, field="image"), pp.reshape(-1, field="image"))
    return SimpleNamespace(stream=train.stream(128, seed=0), test=test, prepare=prepare)


def sst2() -> SimpleNamespace:
    """Words become ids between a start and an end token. Batches are padded to a multiple of 8."""
    splits = jd.load("glue/sst2", split=["train", "validation"])
    sentences = splits[0].column("sentence")
    counts = collections.Counter(word for text in sentences for word in text.split())
    ids = {word: i for i, word in enumerate((word for word, n in counts.items() if n >= 3), 4)}

    def encode(example: dict) -> dict:
        words = [ids.get(word, UNKNOWN) for word in example["sentence"].split()]
        return {"token_ids": [START, *words, END], "label": example["label"]}

    spec = {"token_ids": jd.Field((None,), "int32")}
    train, test = (ds.map(encode, spec=spec).cache() for ds in splits)
    buckets = {"token_ids": range(8, 65, 8)}
    return SimpleNamespace(
        stream=train.stream(64, seed=0, buckets=buckets),  # adds token_ids_length
        test_batches=test.batches(64, buckets=buckets),
        ids=ids,
    )


def lm1b() -> SimpleNamespace:
    """Sentences that are too long are dropped, and the others packed.

    Flax trains a SentencePiece model, where this takes bytes; any tokenizer will do. `next_token`
    predicts every token of a segment but the first, hence the start token.
    """

    def tokenize(batch: dict) -> dict:  # 0 pads, 1 starts and 2 ends
        return {"tokens": [[1, *(byte + 3 for byte in text), 2] for text in batch["text"]]}

    def packed(split: str, length: int) -> jd.Dataset:
        spec = {"tokens": jd.Field((None,), "uint16")}
        ds = jd.load("lm1b", split=split).map(tokenize, spec=spec, batched=True)
        return ds.cache(f"lm1b-{split}").pack({"tokens": length}, overflow="drop")

    train, test = packed("train", 128), packed("test", 512)
    prepare = pp.next_token()  # X, y, segment_ids and positions, for losses.token_cross_entropy
    return SimpleNamespace(train=train, stream=train.stream(256), test=test, prepare=prepare)


def wmt() -> SimpleNamespace:
    """A sentence and its translation go into the same row, with the same segment id.

    Flax's `inputs_segmentation` and `inputs_position` are `inputs_segment_ids` and
    `inputs_positions` here, and likewise for `targets`.
    """
    sides = {"inputs": "de", "targets": "en"}

    def tokenize(batch: dict) -> dict:  # 0 pads and 2 ends
        return {
            side: [[*(byte + 3 for byte in text), 2] for text in batch[language]]
            for side, language in sides.items()
        }

    def pairs(name: str, split: str) -> jd.Dataset:
        spec = dict.fromkeys(sides, jd.Field((None,), "uint16"))
        ds = jd.load(name, split=split).map(tokenize, spec=spec, batched=True).cache(f"wmt-{split}")
        return ds.filter(lambda pair: max(len(pair["inputs"]), len(pair["targets"])) <= 256)

    train = pairs("wmt17_translate/de-en", "train").pack({"inputs": 256, "targets": 256})
    test = pairs("wmt14_translate/de-en", "test").pad({"inputs": 256, "targets": 256})
    return SimpleNamespace(train=train, stream=train.stream(256), test=test)


def imagenet() -> SimpleNamespace:
    """Random crops and flips for training, and the middle of each picture for the test.

    Images cross to the device as uint8, so the resized pixels are rounded, where Flax's stay
    floats. Boxes are drawn as in torchvision, not by `tf.image.sample_distorted_bounding_box`.
    """
    train, test = jd.load("imagenet2012", split=["train", "validation"], fields=["image", "label"])
    crop = images.random_resized_crop(224, flip=True, method="bicubic")
    return SimpleNamespace(
        stream=train.stream(128, seed=0, transform=crop),
        test=test.map(images.center_crop(224, resize=256, method="bicubic")),
        prepare=pp.standardize(255 * MEAN, 255 * STD, field="image"),
    )


PIPELINES = {build.__name__: build for build in (mnist, vae, sst2, lm1b, wmt, imagenet)}


def main(argv: list[str] | None = None) -> None:
    """Build one pipeline and describe its first batch."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("example", choices=PIPELINES)
    pipeline = PIPELINES[parser.parse_args(argv).example]()
    for name, values in next(pipeline.stream).items():
        print(name, values.dtype, values.shape)


if __name__ == "__main__":
    main()
