"""A small GPT whose plan changes twice: around a bad document, and to anneal on a third corpus.

    apt-get install python3.11-doc dict-gcide
    python experiments/annealing.py

It trains on Python's manual and Webster's dictionary. A page of noise is planted in the manual.
The loss's worst spike leads to that page, and the run resumes from the checkpoint before it,
without that batch. For the last fifth of the steps, Python's source joins and the batch doubles.
"""

import argparse
import gzip
import math
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optax
import pandas as pd
from flax import nnx
from gpt import GPT

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp

LIBRARY = Path(sysconfig.get_path("stdlib"))


def read(folder: Path, pattern: str) -> bytes:
    """Some files end to end."""
    return b"\n\n".join(path.read_bytes() for path in sorted(folder.glob(pattern)))


def corpora(quick: bool) -> dict[str, bytes]:
    """The three texts. The quick ones come with Python and scikit-learn."""
    if quick:
        from pydoc_data.topics import topics

        import sklearn.datasets

        manual = "\n\n".join(topics.values()).encode()
        other = read(Path(sklearn.datasets.__file__).parent, "descr/*.rst")
        return {"manual": manual, "dictionary": other, "code": read(LIBRARY, "json/*.py")}
    return {
        "manual": read(Path("/usr/share/doc/python3.11/html/_sources"), "**/*.txt"),
        "dictionary": gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes()),
        "code": read(LIBRARY, "*.py"),
    }


def paragraphs(text: bytes, length: int) -> list[np.ndarray]:
    """Up to 20,000 paragraphs from all over a text, as bytes, each cut to a row's length."""
    found = [part for part in text.split(b"\n\n") if len(part) > 20]
    chosen = found[:: len(found) // 20_000 + 1]
    return [np.frombuffer(b" ".join(part.split())[:length] or b" ", np.uint8) for part in chosen]


def packed(documents: list[np.ndarray], length: int) -> jd.Dataset:
    """Documents in rows of one length."""
    return jd.from_arrays({"tokens": documents}).pack({"tokens": length})


def worst_row(model: GPT, stream: jd.Stream, step: int) -> Any:
    """The line of `stream.rows(step)` whose slot has the highest loss."""
    loss, _ = losses.token_cross_entropy(model, pp.next_token()(stream.at(step)))
    rows = stream.rows(step)
    return rows[rows["slot"] == int(loss.argmax())].iloc[0]


def main(argv: list[str] | None = None) -> dict[str, Any]:
    """Return the planted and the found document, the rows read twice, and test perplexities."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--length", type=int, default=128, help="tokens in a packed row")
    parser.add_argument("--width", type=int, default=96, help="of the model")
    parser.add_argument("--steps", type=int, default=900, help="to train for")
    parser.add_argument("--quick", action="store_true", help="a tiny model, on a little text")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=300, length=32, width=32)
    args = parser.parse_args(argv)
    length, late = args.length, args.steps * 4 // 5

    texts = {name: paragraphs(text, length) for name, text in corpora(args.quick).items()}
    test = {name: packed(found[::20], length) for name, found in texts.items()}
    texts = {name: [x for i, x in enumerate(found) if i % 20] for name, found in texts.items()}

    def mixture(batch_size: int, **weights: float) -> jd.Stream:
        datasets = {name: packed(texts[name], length) for name in weights}
        return jd.mix(datasets, batch_size, weights=weights)

    # Noise takes the place of a whole row that is due halfway, which leaves the packing as it is.
    due = mixture(8, manual=2, dictionary=1).rows(args.steps // 2).query("dataset == 'manual'")
    planted = max(due["row"], key=lambda row: len(texts["manual"][row]))
    texts["manual"][planted] = np.random.default_rng(0).integers(128, 256, length, np.uint8)
    broad = mixture(8, manual=2, dictionary=1)
    anneal = mixture(16, manual=1, dictionary=1, code=2)

    def train(stream: jd.Stream, folder: str, **options: Any) -> tuple[GPT, jd.Result]:
        model = GPT(256, length, args.width, 2, 4, nnx.Rngs(0))
        optimizer = optax.adamw(optax.linear_schedule(3e-3, 0, args.steps - late, late))
        options |= {"preprocess": pp.next_token(), "loss": losses.token_cross_entropy}
        options |= {"checkpoint_dir": folder, "checkpoint_every": args.steps // 5}
        return model, jd.fit(model, optimizer, stream, keep_checkpoints=5, **options)

    with tempfile.TemporaryDirectory() as folder:
        model, result = train(broad, folder, steps=late, log_every=1)
        loss = pd.Series([entry["loss"] for entry in result.history])
        usual = loss.rolling(21, center=True).median()
        spike = int((loss - usual).idxmax())
        found = worst_row(model, broad, spike)
        print(f"At step {spike} the loss is {loss[spike]:.2f}, around it {usual[spike]:.2f}.")
        print(f"Its worst is row {found['row']} of {found['dataset']!r}; {planted} was planted.")

        for checkpoint in Path(folder).glob("jaxdata-step-*"):
            if int(checkpoint.name.rpartition("-")[2]) > spike:  # it has learnt from the noise
                shutil.rmtree(checkpoint)
        stream = broad.then(spike, broad, skip=1).then(late, anneal)
        print(stream)
        model, result = train(stream, folder, steps=args.steps, validation=test, eval_every=late)

    print("Epochs read:", {name: round(n, 2) for name, n in stream.epochs(args.steps).items()})
    perplexities = {
        name: [math.exp(e[f"{name}_loss"]) for e in result.history if f"{name}_loss" in e]
        for name in test
    }
    for name, (before, after) in perplexities.items():
        print(f"{name}: test perplexity {before:.2f} at step {late}, {after:.2f} at the end")
    lines = [
        (line.dataset, line.row, line.epoch)
        for step in range(args.steps)
        for line in stream.rows(step).itertuples()
    ]
    repeats = len(lines) - len(set(lines))
    print(f"{repeats} of {len(lines):,} documents were read twice in an epoch.")
    return {
        "planted": ("manual", planted),
        "found": (found["dataset"], found["row"]),
        "steps": stream.steps(planted, dataset="manual", stop=args.steps),
        "spike": spike,
        "repeats": repeats,
        **perplexities,
    }


if __name__ == "__main__":
    main()
