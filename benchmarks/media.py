"""Crops of sounds and clips of videos, without a cache. Every case has one thread for each core.

The files are few, so jaxdata soon has their headers in memory; a first visit costs more.
The peers are pedalboard and decord (`pip install pedalboard decord2`).
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd
from benchmarks.cases import CORES

RATE, SECONDS, SOUNDS = 16000, 30, 32
FRAMES, CLIP, CLIPS = 250, 16, 8


def make_sounds(folder: Path, _: Path) -> None:
    """30 s of gliding tones and noise, as FLAC."""
    import soundfile

    rng, t = np.random.default_rng(0), np.arange(RATE * SECONDS) / RATE
    for i in range(64):
        tone = np.sin(rng.uniform(500, 3000) * t + 200 * np.sin(t)) * np.sin(3 * t) / 4
        soundfile.write(folder / f"{i}.flac", tone + rng.normal(0, 0.003, len(t)), RATE)


def make_videos(folder: Path, _: Path) -> None:
    """10 s pans over a photograph at 320x240, as H.264 with a keyframe every 2 s."""
    import av
    from sklearn.datasets import load_sample_image

    photo = load_sample_image("china.jpg")
    for i in range(8):
        with av.open(folder / f"{i}.mp4", "w") as file:
            stream = file.add_stream("libx264", 25, {"g": "50"}, width=320, height=240)
            for n in range(FRAMES):
                top = int(90 + 90 * np.sin(i + n / 40))
                pixels = np.ascontiguousarray(photo[top : top + 240, n : n + 320])
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            file.mux(stream.encode())


def _on_threads(read: Callable, paths: Iterator[Path], size: int, room: int) -> Iterator[Any]:
    """Batches of `read(path, start)` at random files and starts, a few batches ahead."""
    names, rng = sorted(map(str, paths)), np.random.default_rng(0)

    def batch(files: np.ndarray, starts: np.ndarray) -> dict[str, np.ndarray]:
        return {"x": np.stack([*map(read, files.tolist(), starts.tolist())])}

    with ThreadPoolExecutor(CORES) as pool:
        ahead: deque = deque()
        while True:
            ahead.append(pool.submit(batch, rng.choice(names, size), rng.integers(room, size=size)))
            if len(ahead) > CORES:
                yield ahead.popleft().result()


def crops(data: Path) -> Iterator[Any]:
    """`audio.random_crop`."""
    sounds = jd.from_audio(data, cache=False, fields=["audio"])
    return sounds.stream(SOUNDS, transform=jd.audio.random_crop(RATE), threads=CORES)


def peer_crops(data: Path, how: str) -> Iterator[Any]:
    """By decoding the whole file with soundfile, by seeking with it, or with pedalboard."""
    import soundfile

    def whole(path: str, start: int) -> np.ndarray:
        return soundfile.read(path, dtype="float32")[0][start : start + RATE].copy()

    def seek(path: str, start: int) -> np.ndarray:
        return soundfile.read(path, RATE, start, dtype="float32")[0]

    def pedalboard(path: str, start: int) -> np.ndarray:
        from pedalboard.io import AudioFile

        with AudioFile(path) as file:
            file.seek(start)
            return file.read(RATE)[0]

    read = {"whole": whole, "seek": seek, "pedalboard": pedalboard}[how]
    return _on_threads(read, data.glob("*.flac"), SOUNDS, RATE * (SECONDS - 1))


def clips(data: Path) -> Iterator[Any]:
    """`video.random_clip`."""
    videos = jd.from_videos(data, cache=False, fields=["video"])
    return videos.stream(CLIPS, transform=jd.video.random_clip(CLIP), threads=CORES)


def pyav_clips(data: Path) -> Iterator[Any]:
    """A seek loop that trusts the frame rate, and converts only the frames that it keeps."""
    import av
    from av.video.reformatter import VideoReformatter

    def read(path: str, start: int) -> np.ndarray:
        with av.open(path) as file:
            stream, reformat = file.streams.video[0], VideoReformatter().reformat
            stream.thread_count = 1
            first = int(start / stream.average_rate / stream.time_base)
            file.seek(first, stream=stream)
            kept = itertools.islice((f for f in file.decode(stream) if f.pts >= first), CLIP)
            return np.stack([reformat(f, format="rgb24", threads=1).to_ndarray() for f in kept])

    return _on_threads(read, data.glob("*.mp4"), CLIPS, FRAMES - CLIP + 1)


def decord_clips(data: Path) -> Iterator[Any]:
    """decord's `get_batch`."""
    import decord

    def read(path: str, start: int) -> np.ndarray:
        reader = decord.VideoReader(path, num_threads=1)
        return reader.get_batch(range(start, start + CLIP)).asnumpy()

    return _on_threads(read, data.glob("*.mp4"), CLIPS, FRAMES - CLIP + 1)
