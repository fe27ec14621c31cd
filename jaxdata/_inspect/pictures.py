"""Which fields are pictures, and their values as pixels that a screen can show."""

import base64
import io
import math
from collections.abc import Iterable

import numpy as np

from jaxdata._core.fields import PICTURES, Field, Spec

_USUAL_NAMES = ("image", "X")
_THUMBNAIL = 64
# Bytes that all stay below this, as in binarized images, would look black on a scale to 255.
_DIM = 32


def is_picture(name: str, field: Field) -> bool:
    """Whether a field is declared as pictures, or is shaped like them."""
    if field.kind != "tensor":
        return field.kind in PICTURES
    shape = field.shape
    if len(shape) not in (2, 3) or {0, 1, 2, 3}.intersection(shape[:2]):
        return name == "video" and len(shape) == 4
    if len(shape) == 3:
        return shape[2] in (1, 3, 4)
    return field.dtype == np.uint8 or "image" in str(name)


def picture_fields(spec: Spec) -> list[str]:
    """The picture fields, likeliest first."""
    found = [name for name, field in spec.items() if is_picture(name, field)]
    return sorted(found, key=lambda name: (name not in _USUAL_NAMES, spec[name].kind != "image"))


def sound_fields(spec: Spec) -> list[str]:
    """The fields that are declared as sounds or, as in a batch, named so."""
    return [name for name, field in spec.items() if "audio" in (name, field.kind)]


def to_pixels(values: Iterable[np.ndarray], kind: str) -> list[np.ndarray]:
    """uint8 RGB or RGBA pictures on one shared scale. Of a video, the first frame."""
    frames = [_frame(value) for value in values]
    if kind == "mask" and all(frame.shape[2] == 1 for frame in frames):
        return [palette(frame[..., 0]) for frame in frames]
    low, high = _scale(frames)
    pictures = []
    for frame in frames:
        scaled = (frame.astype(float) - low) * (255 / (high - low))
        pixels = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
        pictures.append(pixels if frame.shape[2] in (3, 4) else pixels[..., [0, 0, 0]])
    return pictures


def _frame(value: np.ndarray) -> np.ndarray:
    while len(value) and (len(value.shape) > 3 or value.dtype == object):
        value = value[:1][0]  # an undecoded video takes only slices
    if not value.size:
        return np.zeros((1, 1, 1), np.uint8)
    return value[..., None] if value.ndim == 2 else value


def _scale(frames: list[np.ndarray]) -> tuple[float, float]:
    """The values to draw as black and as white."""
    finite = [frame[np.isfinite(frame)] for frame in frames]
    values = np.concatenate([[0.0], *finite])
    low, high = values.min(), values.max()
    if low == 0 and high <= 1:
        return 0, 1
    return (0, 255) if low == 0 and _DIM <= high <= 255 else (low, high)


def palette(ids: np.ndarray) -> np.ndarray:
    """A colour for each class id, and black for 0."""
    from matplotlib import colormaps

    colours = colormaps["tab20"](ids.astype(int) % 20, bytes=True)[..., :3]
    return np.where(ids[..., None] == 0, 0, colours)


def thumbnail(pixels: np.ndarray) -> str:
    """A small PNG as a data URL."""
    from PIL import Image

    picture, stream = Image.fromarray(pixels), io.BytesIO()
    factor = _THUMBNAIL / max(picture.size)
    size = [math.ceil(side * factor) for side in picture.size]
    picture.resize(size, Image.Resampling.BOX).save(stream, "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
