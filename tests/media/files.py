"""Sound and video files for the tests, and the libraries' own readings of them."""

import fractions
from pathlib import Path

import av
import numpy as np
import soundfile


def chirp(samples, rate=16000, seed=0):
    """A rising tone with bursts of noise, so that no two stretches are alike."""
    t = np.arange(samples) / rate
    noise = np.random.default_rng(seed).normal(0, 0.1, samples) * (t % 0.3 > 0.2)
    return (0.3 * np.sin(2 * np.pi * 200 * t * (1 + t / 4)) + noise).astype(np.float32)


def write_sound(path, samples=24000, rate=16000, seed=0, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    samples = chirp(samples, rate, seed) if isinstance(samples, int) else samples
    soundfile.write(path, samples, rate, **options)
    return Path(path)


def samples_of(path):
    return soundfile.read(path, soundfile.info(path).frames, dtype="float32")[0]


def write_video(path, count=40, codec="libx264", size=(48, 64), times=None, turn=None, **options):
    """A drifting pattern. `times` are in milliseconds, and `turn` is (degrees, mirrored)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    y, x = np.indices(size)
    layout = options.pop("layout", {"movflags": "faststart"} if str(path)[-4:] == ".mp4" else {})
    with av.open(str(path), "w", options=layout) as file:
        stream = file.add_stream(codec, 25, {"g": "12"} | options, height=size[0], width=size[1])
        stream.thread_count, stream.pix_fmt = 1, options.get("pixel_format", "yuv420p")
        if str(path).startswith("talk"):
            sound = file.add_stream("aac", 16000, layout="mono")
            samples = av.AudioFrame.from_ndarray(chirp(32000)[None], "fltp", "mono")
            samples.rate, samples.pts = 16000, 0
        if times:
            stream.codec_context.time_base = fractions.Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(*turn)
        for i in range(len(times) if times else count):
            pixels = np.dstack([x * 3 + i * 2, y * 4 + i, x + y + 5 * i]).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = times[i] if times else i
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if str(path).startswith("talk"):
            file.mux(sound.encode(samples) + sound.encode())
    return Path(path)


def frames_of(path):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def part_of(dataset, field, part):
    """A slice of the first row, decoded by itself as a crop's is."""
    view = dataset._view
    start, stop = np.array([part.start]), np.array([part.stop])
    return view.source.read_spans(np.array([0]), [field], start, stop)[field]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
