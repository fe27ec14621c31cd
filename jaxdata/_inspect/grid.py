"""A grid of pictures with their classes, boxes and masks, or of waveforms."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.errors import unknown, whole_number
from jaxdata._core.fields import Batch, Field, Spec, examples
from jaxdata._images.boxes import corners_of
from jaxdata._inspect.pictures import palette, picture_fields, sound_fields, to_pixels
from jaxdata._inspect.sample import CLASS_FIELDS, Viewable, brief, class_name, take

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Keeps Matplotlib from reading users' text as mathematics or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_CAPTION = 20
_BOX_FIELDS = ("bbox", "bboxes", "box", "boxes")


def show_examples(
    x: Viewable,
    rows: int = 3,
    cols: int = 5,
    *,
    image: str | None = None,
    label: str | None = None,
    names: Sequence[str] | None = None,
) -> "Figure":
    """Draw the first pictures, with their class names, boxes and masks, in a Matplotlib figure.

    A sound is drawn as its waveform, and a video as four of its frames.

    Args:
        x: A Dataset, a Stream (its next batch; it does not move), or one batch, raw or
            preprocessed. Values outside 0..1 and 0..255 are stretched to fit.
        rows: Most rows in the grid.
        cols: Most pictures in a row.
        image: The field to draw. By default `image`, `X`, or the first picture or sound.
        label: The field to write above each picture. By default the class field.
        names: Class names by id, which a batch does not carry: `ds.spec["label"].names`.

    Values that are all below 32 are brightened, and stretched ones share one scale over the grid.
    One-hot labels show their class. Boxes, in any TFDS format, take their class from a label field
    beside them; in a batch, a float field named `bbox` or `boxes` is taken as ymin, xmin, ymax,
    xmax from 0 to 1. Masks get a colour for each class or object. Rows that `_mask` marks as
    padding are left out. Reshape flattened images first.

    Example:
        >>> batch = {"image": np.zeros((2, 8, 8, 3), np.uint8), "label": [1, 0]}
        >>> figure = jd.show_examples(batch, names=["cat", "dog"])
        >>> [axes.get_title() for axes in figure.axes]
        ['dog', 'cat']
        >>> figure.savefig("examples.png")
    """
    batch, spec = take(x, whole_number("rows", rows) * whole_number("cols", cols), names)
    for chosen in (image, label):
        if chosen is not None and chosen not in spec:
            raise ValueError(unknown("field", chosen, spec))
    sounds = sound_fields(spec)
    image, label = image or [*picture_fields(spec), *sounds, "X"][0], label or _label_field(spec)
    field = spec.get(image)
    if not field or (len(field.shape) < 2 and image not in sounds) or field.dtype == object:
        raise ValueError(
            f"There is no picture or sound among {spec!r:.500}. Pass image= with a field of shape "
            "(height, width) or (height, width, channels), or look at the rows with as_dataframe."
        )
    values: Any = batch[image]
    if not len(values):
        raise ValueError("There are no rows to show. Check the slice or mask that made them.")
    is_video = len(field.shape) == 4
    values = [*map(_four_frames, values)] if is_video else values
    pictures = [] if image in sounds else to_pixels(values, field.kind)
    figure = new_grid(len(values), cols, 2, 2.2)
    for row, (axes, example) in enumerate(zip(figure.axes, examples(batch), strict=True)):
        if label:
            axes.set_title(_caption(example[label], label, spec[label]), fontsize=10, **PLAIN)
        if not pictures:
            axes.plot(np.arange(len(values[row])) / (field.sample_rate or 1), values[row], lw=0.5)
            continue
        axes.imshow(pictures[row])
        axes.axis("off")
        axes.autoscale(False)  # boxes may reach past the picture
        size = np.floor_divide(pictures[row].shape[:2], 2 if is_video else 1)
        for name, other in spec.items():
            if _is_box(name, other):
                _draw_boxes(axes, example, spec, name, size)
            elif name != image and (other.kind == "mask" or name in ("mask", "masks")):
                _draw_masks(axes, example[name], *size)
    return figure


def _four_frames(clip: Any) -> np.ndarray:
    """Evenly spaced frames of a clip, two by two."""
    if not len(clip):
        return clip
    frames = [clip[i : i + 1][0] for i in np.linspace(0, len(clip) - 1, 4, dtype=int)]
    return np.vstack([np.hstack(frames[:2]), np.hstack(frames[2:])])


def _draw_masks(axes: "Axes", masks: np.ndarray, height: int, width: int) -> None:
    """Tint the picture by its class ids, or by each object of a stack of masks."""
    if masks.squeeze().shape[-2:] == (height, width):
        stack = masks.reshape(-1, height, width)
        ids = (stack.T * np.arange(1, len(stack) + 1)).T.max(0, initial=0)
        axes.imshow(palette(ids), alpha=(ids > 0) / 2)


def new_grid(panels: int, max_cols: int, width: float, height: float) -> "Figure":
    """A figure of empty axes, each of this size in inches."""
    import matplotlib.pyplot as plt

    cols = min(panels, max_cols)
    rows = math.ceil(panels / cols)
    figure = plt.figure(figsize=(cols * width, rows * height), layout="constrained")
    for i in range(panels):
        figure.add_subplot(rows, cols, i + 1)
    return figure


def _is_class(name: str, field: Field) -> bool:
    """Whether a field is declared as classes, or is named as they usually are."""
    return field.kind == "label" or name in CLASS_FIELDS


def _is_box(name: str, field: Field) -> bool:
    """Whether a field is declared as boxes, or is named and shaped like them."""
    named = name.rpartition("/")[2] in _BOX_FIELDS and field.dtype.kind == "f"
    return field.kind == "box" or (named and field.shape[-1:] == (4,))


def _label_field(spec: Spec) -> str | None:
    """The picture's class field. A list of classes within a group belongs to its objects."""
    found = [
        n for n, f in spec.items() if _is_class(n, f) and len(f.shape) < (1 if "/" in n else 2)
    ]
    return min(found, key=lambda name: (name not in CLASS_FIELDS, "/" in name), default=None)


def _caption(value: Any, name: str, field: Field) -> str:
    array = np.ravel(value)
    if _is_class(name, field) and field.dtype.kind in "iu":
        value = ", ".join(class_name(index, field) for index in array)
    elif _is_class(name, field) and len(array) > 1 and field.dtype.kind in "fV":
        if not array.any():
            value = "no label"
        elif array.min() >= 0 and abs(array.sum(dtype=float) - 1) < 0.01:  # one-hot
            value = class_name(array.argmax(), field)
    return brief(brief(value, field), width=_CAPTION)


def _draw_boxes(axes: "Axes", example: Batch, spec: Spec, name: str, size: np.ndarray) -> None:
    from matplotlib.patches import Rectangle

    boxes = example[name]
    if len(spec[name].shape) > 2 and len(boxes):  # a video's first frame
        boxes = boxes[0]
    corners = corners_of(boxes, spec[name], size) - 0.5
    label = _box_label(example, spec, name, len(corners))
    for i, ((y, x), (bottom, right)) in enumerate(corners):
        if right > x and bottom > y:  # others are padding
            colour = f"C{(example[label][i] + 1) % 10}" if label else "C1"
            axes.add_patch(Rectangle((x, y), right - x, bottom - y, fill=False, ec=colour))
            if label:
                text = _caption(example[label][i], label, spec[label])
                tag = {"color": colour, "pad": 1}
                axes.text(x, y, text, bbox=tag, size=7, c="w", va="top", clip_on=True, **PLAIN)


def _box_label(example: Batch, spec: Spec, boxes: str, count: int) -> str | None:
    """The field beside the boxes that has a class id for each."""
    for name, field in spec.items():
        group, _, leaf = name.rpartition("/")
        is_ids = _is_class(leaf, field) and field.dtype.kind in "iu"
        if is_ids and group == boxes.rpartition("/")[0] and np.shape(example[name]) == (count,):
            return name
    return None
