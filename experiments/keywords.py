"""Keyword spotting from a folder of sounds: random crops, log-mel spectrograms and a small CNN.

python experiments/keywords.py                     # ten words, synthesized; tested on new voices
python experiments/keywords.py --folder commands   # a subfolder of recordings for each word
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import optax
import soundfile
from flax import nnx

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp

RATE = 8000
# Each speech sound's first three formants in Hz. Capitals are hissed, and the rest are voiced.
FORMANTS = {
    "i": (280, 2250, 2900), "e": (530, 1840, 2480), "a": (730, 1090, 2440),
    "o": (500, 850, 2400), "u": (310, 870, 2250), "n": (250, 1400, 2600),
    "l": (360, 1300, 2900), "r": (420, 1300, 1600), "d": (200, 1700, 2600),
    "g": (200, 1990, 2300), "S": (3300, 3600, 3900), "F": (1200, 2200, 3400),
    "T": (2800, 3200, 3700), "P": (500, 1000, 1500),
}  # fmt: skip
WORDS = {
    "yes": "ieS", "no": "nou", "up": "aP", "down": "daun", "left": "leFT",
    "right": "raiT", "on": "on", "off": "oF", "stop": "SToP", "go": "gou",
}  # fmt: skip


def speak(sounds: str, pitch: float, size: float, rng: np.random.Generator) -> np.ndarray:
    """A word amid noise, at 16 kHz: harmonics and hiss, shaped by formants that glide."""
    t = np.linspace(0, 1, int(16000 * len(sounds) * rng.uniform(0.1, 0.17)))
    knots = (np.arange(len(sounds)) + 0.5) / len(sounds)
    targets = np.array([FORMANTS[s] for s in sounds]) * size * rng.normal(1, 0.08, (len(sounds), 3))
    formants = np.stack([np.interp(t, knots, each) for each in targets.T])
    hissed = np.interp(t, knots, [s.isupper() for s in sounds])
    tones = np.arange(1, 4000 // pitch)[:, None] * pitch * (1 + rng.uniform(-0.2, 0.2) * t)
    gains = (1 / (1 + ((tones[:, None] - formants) / 90) ** 2)).sum(1)
    steps = 2 * np.pi * tones / 16000 + 0.3 * hissed * rng.normal(size=tones.shape)
    word = (gains * np.sin(steps.cumsum(1))).sum(0) * np.sin(np.pi * t) ** 0.5
    before = (18000 - len(t)) // 2 + rng.integers(-1500, 1500)
    word = np.pad(0.1 * word / word.std(), (before, 18000 - len(t) - before))
    return rng.uniform(0.2, 1) * (word + rng.normal(0, rng.uniform(0.01, 0.2), len(word)))


def record(folder: Path, speakers: int) -> None:
    """Write each speaker's words, and a metadata.csv that says who spoke."""
    rng, lines = np.random.default_rng(0), ["file_name,speaker"]
    for speaker in range(speakers):
        voice = rng.uniform(90, 250), rng.uniform(0.88, 1.15)
        for word, sounds in WORDS.items():
            (folder / word).mkdir(exist_ok=True)
            soundfile.write(folder / word / f"{speaker}.flac", speak(sounds, *voice, rng), 16000)
            lines.append(f"{word}/{speaker}.flac,{speaker}")
    (folder / "metadata.csv").write_text("\n".join(lines))


def train_and_test(folder: Path, steps: int, seed: int) -> dict[str, float]:
    """The loss and accuracy on a fifth of the speakers, or of the files if none are named."""
    words = jd.from_audio(folder, sample_rate=RATE)
    group = "speaker" if "speaker" in words.spec else None
    train, test = (part.select("audio", "label") for part in words.split([0.8, 0.2], group=group))
    prepare = pp.chain(
        pp.rename({"audio": "X", "label": "y"}),
        pp.log_mel(RATE, n_fft=256, hop=160, mels=32),
        pp.spec_augment(freq_width=4, time_width=6, count=1),
        pp.reshape((51, 32, 1)),
        pp.standardize_per_image(),
    )
    classes = words.spec["label"].num_classes
    model = models.CNN((51, 32, 1), classes, channels=(8, 16, 32), rngs=nnx.Rngs(seed))
    stream = train.stream(32, seed=seed, transform=jd.audio.random_crop(RATE))
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 10, steps)
    jd.fit(model, optax.adamw(schedule), stream, steps=steps, preprocess=prepare, seed=seed)
    return jd.evaluate(model, test.map(jd.audio.center_crop(RATE)), preprocess=prepare)


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, and return the held-out loss and accuracy."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--folder", type=Path, help="your own recordings, of about a second")
    parser.add_argument("--speakers", type=int, default=150, help="to synthesize")
    parser.add_argument("--steps", type=int, default=600, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="fewer speakers and steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(speakers=20, steps=120)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        if not args.folder:
            record(Path(scratch), args.speakers)
        scores = train_and_test(args.folder or Path(scratch), args.steps, args.seed)
    print(f"keywords: test accuracy {scores['accuracy']:.4f}")
    return scores


if __name__ == "__main__":
    main()
