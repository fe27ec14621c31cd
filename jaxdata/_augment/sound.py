"""Spectrograms of a batch of sounds, and SpecAugment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdata._checks import (
    Batch,
    Key,
    Operation,
    at_least_float32,
    check_key,
    field_name,
    is_float,
    numbers,
    probability,
)
from jaxdata._core.errors import whole_number

# Slaney's mel scale: 15 even steps up to 1 kHz, then 27 steps for each factor of 6.4.
_LOG_STEP = np.log(6.4) / 27


def _mel_filters(rate: int, n_fft: int, mels: int) -> np.ndarray:
    """`[frequencies, mels]`: triangles of equal area, from 0 Hz to half the rate."""
    top = 15 + np.log(rate / 2000) / _LOG_STEP if rate > 2000 else rate * 0.0075
    steps = np.linspace(0, top, mels + 2)
    edges = np.where(steps < 15, steps / 0.015, 1000 * np.exp(_LOG_STEP * (steps - 15)))
    hertz = np.fft.rfftfreq(n_fft, 1 / rate)
    triangles = [
        np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0])
        for i in range(mels)
    ]
    return np.transpose(triangles)


def log_mel(
    sample_rate: int, *, n_fft: int = 400, hop: int = 160, mels: int = 80, field: str = "X"
) -> Operation:
    """Turn sounds, `[batch, samples]`, into `[batch, 1 + samples // hop, mels]`.

    The values are `log(power + 1e-6)`, where `power` is `librosa.feature.melspectrogram`'s: Hann
    windows centred on every `hop`-th sample, zeros beyond the ends, and Slaney's filters.
    A padded field's `<field>_length` then counts frames.

    Args:
        sample_rate: Samples a second.
        n_fft: Samples in a window; an even number.
        hop: Samples from one window to the next.
        mels: Bands.
        field: One channel of floats from -1 to 1.

    Example:
        >>> second = {"X": np.zeros((2, 16000), np.float32)}
        >>> jd.preprocess.log_mel(16000)(second)["X"].shape
        (2, 101, 80)
    """
    hop, length = whole_number("hop", hop), f"{field_name(field)}_length"
    filters = _mel_filters(
        whole_number("sample_rate", sample_rate),
        whole_number("n_fft", n_fft),
        whole_number("mels", mels),
    )
    if n_fft % 2 or not filters.any(0).all():
        raise ValueError(
            f"n_fft={n_fft} must be even, and large enough to give each of mels={mels} bands a "
            f"frequency at {sample_rate} Hz. Raise n_fft= or lower mels=."
        )
    hann = np.hanning(n_fft + 1)[None, None, :-1]

    def operation(batch: Batch, key: Key = None) -> Batch:
        check_key(key)
        x = numbers(batch, field)
        if x.ndim != 2 or not is_float(x):
            raise ValueError(
                f"log_mel needs floats of shape [batch, samples], but {field!r} is {x.dtype}"
                f"{list(x.shape)}. Read one channel with channels=1, and put rescale(1 / 32768) "
                "before it for 16-bit integers."
            )
        windows = np.add.outer(np.arange(0, x.shape[1] + 1, hop), np.arange(n_fft))
        frames = jnp.pad(at_least_float32(x), [(0, 0), (n_fft // 2, n_fft // 2)])[:, windows]
        power = jnp.matmul(abs(jnp.fft.rfft(frames * hann)) ** 2, filters, precision="highest")
        result = {**batch, field: jnp.log(power + 1e-6)}
        if length in batch:
            result[length] = batch[length] // hop + 1
        return result

    return operation


def spec_augment(
    freq_width: int = 15, time_width: int = 70, *, count: int = 2, p: float = 0.2, field: str = "X"
) -> Operation:
    """Paint random bands and stretches of time with each spectrogram's mean; never without a key.

    The defaults are the "Switchboard mild" policy of SpecAugment (Park et al., 2019), without
    time warping. Frames past `<field>_length` are left alone.

    Args:
        freq_width: The most bands that one mask covers.
        time_width: The most frames that one mask covers.
        count: Masks of each kind.
        p: The largest share of a row's frames that one mask covers.
        field: `[batch, frames, bands]`, as `log_mel` gives.

    Example:
        >>> import jax
        >>> spectrograms = {"X": np.arange(800.0).reshape(1, 100, 8)}
        >>> masked = jd.preprocess.spec_augment(4)(spectrograms, jax.random.key(0))["X"]
        >>> np.unique(masked[masked != spectrograms["X"]]).tolist()
        [399.5]
    """
    whole_number("freq_width", freq_width, 0)
    whole_number("time_width", time_width, 0)
    count, p, field = whole_number("count", count, 0), probability(p), field_name(field)

    def stripes(key: Array, size: int, used: Array | int, widest: Array | int) -> Array:
        draws = jax.random.uniform(key, (2, count, 1))
        widths = jnp.floor(draws[0] * (jnp.minimum(widest, used) + 1))
        places = jnp.arange(size)[None] - jnp.floor(draws[1] * (used - widths + 1))
        return ((places >= 0) & (places < widths)).any(0)

    def mask(x: Array, used: Array, key: Array) -> Array:
        (frames, bands), (first, second) = x.shape, jax.random.split(key)
        times = stripes(first, frames, used, jnp.minimum(time_width, jnp.floor(p * used)))
        painted = times[:, None] | stripes(second, bands, bands, freq_width)[None]
        real = jnp.arange(frames)[:, None] < used
        return jnp.where(painted & real, x.mean(where=real), x)

    def operation(batch: Batch, key: Key = None) -> Batch:
        check_key(key)
        x = numbers(batch, field)
        if x.ndim != 3:
            raise ValueError(
                f"spec_augment needs [batch, frames, bands], but {field!r} has shape {x.shape}. "
                "Put log_mel before it."
            )
        if key is None:
            return dict(batch)
        used: Any = batch.get(f"{field}_length", np.full(len(x), x.shape[1]))
        return {**batch, field: jax.vmap(mask)(x, used, jax.random.split(key, len(x)))}

    return operation
