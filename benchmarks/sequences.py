"""Packed and padded text and windows of episodes, ours and the peers'.

`python -m benchmarks.sequences FOLDER` times planning at scale, on a sparse token file there.
"""

import functools
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd

ROWS, LENGTH = 32, 1024
END_OF_TEXT = 50256
MANUAL = Path("/usr/share/doc/python3.11/html/_sources")
EPISODES, STEPS, WINDOW = 100, 100, 4


def _sections() -> list[str]:
    if not MANUAL.is_dir():
        sys.exit(f"There is no {MANUAL}. Install python3.11-doc.")
    pages = [path.read_text() for path in sorted(MANUAL.rglob("*.txt"))]
    heading = r"\n(?=[^\n]+\n[-=~^*]{4,}\n)"
    return [section for page in pages for section in re.split(heading, page) if section.strip()]


def _tokenizer() -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


def make_text(folder: Path, _: Path) -> None:
    """The Python manual's sections as a GPT-2 token file, and as records of 16 to 255 tokens."""
    tokens = np.concatenate([[*ids, END_OF_TEXT] for ids in _encode(_tokenizer(), _sections())])
    tokens.astype(np.uint16).tofile(folder / "tokens.bin")
    rng = np.random.default_rng(0)
    spans = zip(
        rng.integers(len(tokens) - 256, size=100_000), rng.integers(16, 256, 100_000), strict=True
    )
    pieces = jd.from_arrays({"tokens": [tokens[start : start + n] for start, n in spans]})
    jd.write_tfrecords(pieces, folder / "short", shards=4)


def make_episodes(folder: Path, photos: Path) -> None:
    """Episodes whose frames are 128x128 JPEGs of a camera moving over a photograph."""
    import cv2

    paths = sorted(photos.rglob("*.jpg"))

    def episode(number: int) -> dict[str, Any]:
        picture = cv2.resize(cv2.imread(str(paths[number % len(paths)])), (640, 400))
        views = [picture[2 * t : 2 * t + 128, number + 4 * t :][:, :128] for t in range(STEPS)]
        frames = [cv2.imencode(".jpg", view)[1].tobytes() for view in views]
        return {"steps": {"image": frames, "action": np.full((STEPS, 7), number, np.float32)}}

    jd.write_tfrecords(jd.from_generator(map(episode, range(EPISODES))), folder / "train", shards=2)


def _documents(data: Path) -> jd.Dataset:
    return jd.from_tokens(data / "tokens.bin", dtype="uint16", eos=END_OF_TEXT)


def pack(data: Path, method: str) -> Iterable[Any]:
    """Packed rows with their segment ids and positions."""
    packed = _documents(data).pack({"tokens": LENGTH}, method, "split")
    print(packed, file=sys.stderr)
    return packed.stream(ROWS)


def grain_pack(data: Path, packer: str, **options: Any) -> Iterable[Any]:
    """The same from documents in memory, without read threads, which only slow it."""
    import grain

    documents = [example["tokens"].astype(np.int32) for example in _documents(data)]
    if packer != "ConcatThenSplit":
        documents = [d[at : at + LENGTH] for d in documents for at in range(0, len(d), LENGTH)]
    source = grain.MapDataset.source([{"tokens": d} for d in documents]).shuffle(0).repeat()
    examples = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    make = getattr(grain.experimental, f"{packer}IterDataset")
    return make(examples, length_struct={"tokens": LENGTH}, **options).batch(ROWS)


def pad(data: Path, cache: bool) -> Iterable[Any]:
    """Token records, shuffled and padded to 256."""
    return jd.from_tfrecords(data / "short-*", cache=cache).pad({"tokens": 256}).stream(256)


def tf_pad(data: Path) -> Iterable[Any]:
    """The same, parsed a batch at a time from a shuffle buffer."""
    import tensorflow as tf

    from benchmarks.tf_data import AUTO, _files, _finish

    def parse(records: Any) -> dict[str, Any]:
        tokens = tf.io.parse_example(records, {"tokens": tf.io.RaggedFeature(tf.int64)})["tokens"]
        return {"tokens": tokens.to_tensor(shape=(256, 256)), "length": tokens.row_lengths()}

    records = _files(data / "short-*").repeat().shuffle(10_000).batch(256, drop_remainder=True)
    return _finish(records.map(parse, AUTO))


def tokenize(_: Path, cache: bool) -> dict[str, float]:
    """Ten copies of the manual, each a little different, to token ids or on into a cache."""
    gpt2 = _tokenizer()
    texts = [f"{copy}. {section}" for copy in range(10) for section in _sections()]
    dataset = jd.from_arrays({"text": texts})
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        if cache:
            dataset.map(jd.text.tokenize(gpt2)).cache(folder)
        else:
            for start in range(0, len(texts), 1000):
                _encode(gpt2, texts[start : start + 1000])
        seconds = time.perf_counter() - began
    return {"rate": len(texts) / seconds, "seconds": seconds}


def _episodes(data: Path) -> jd.Dataset:
    spec = {"steps/image": jd.Field((STEPS, 128, 128, 3), np.uint8, kind="image")}
    return jd.from_tfrecords(data / "train-*", spec=spec, cache=False)


def windows(data: Path) -> Iterable[Any]:
    """Windows of images and actions, decoding only their own frames."""
    return _episodes(data).explode("steps").windows({"steps": range(WINDOW)}).stream(ROWS)


def whole_episodes(data: Path) -> Iterable[Any]:
    """The same windows, cut from whole episodes."""

    def cut(episode: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        start = rng.integers(STEPS - WINDOW + 1)
        return {name: steps[start : start + WINDOW] for name, steps in episode.items()}

    return _episodes(data).stream(ROWS, transform=cut)


def _timed(what: str, call: Callable[[], Any]) -> Any:
    began = time.perf_counter()
    result = call()
    print(f"{what}: {time.perf_counter() - began:.2f} s")
    return result


def _sparse_corpus(folder: Path, count: int) -> None:
    """A Megatron pair of documents with log-normal lengths, whose tokens take no disk."""
    lengths = np.random.default_rng(0).lognormal(6.41, 1, count).astype(np.int32) + 1
    with open(folder / "corpus.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0" + np.uint64(1).tobytes() + b"\x08")
        offsets = 2 * (lengths.cumsum(dtype=np.int64) - lengths)
        for part in (np.array([count, count + 1]), lengths, offsets, np.arange(count + 1)):
            part.tofile(index)
    with open(folder / "corpus.bin", "wb") as tokens:
        tokens.truncate(2 * int(lengths.sum(dtype=np.int64)))
    print(f"{count:,} documents, {lengths.sum(dtype=np.int64):,} tokens")


def _open_and_seek(folder: Path, method: str) -> jd.Dataset:
    packed = jd.from_tokens(folder / "corpus.bin").pack({"tokens": LENGTH}, method, "split")
    packed.stream(ROWS).at(10**9)
    return packed


def plan_at_scale(parent: str) -> None:
    """Plan 10 million documents, then open the plan again and read a far batch."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        os.environ["JAXDATA_CACHE_DIR"] = name
        _sparse_corpus(Path(name), 10_000_000)
        for method in ("concatenate", "best_fit"):
            for what in ("planning", "opening and at(10**9)"):
                packed = _timed(
                    f"{method}, {what}", functools.partial(_open_and_seek, Path(name), method)
                )
                print(packed)
                del packed
            print(f"peak so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    plan_at_scale(sys.argv[1])
