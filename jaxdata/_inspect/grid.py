"""A grid of pictures with their classes and boxes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.errors import unknown, whole_number
from jaxdata._core.fields import Field
from jaxdata._inspect.pictures import picture_fields, to_pixels
from jaxdata._inspect.sample import Sample, Viewable, brief, class_name, is_box, is_class, take

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Keeps Matplotlib from reading users' text as mathematics or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_CAPTION = 20
_SMALL = 96


def show_examples(
    x: Viewable,
    rows: int = 3,
    cols: int = 5,
    *,
    image: str | None = None,
    label: str | None = None,
    names: Sequence[str] | None = None,
) -> "Figure":
    """Draw the first pictures, with their class names and boxes, in a Matplotlib figure.

    Args:
        x: A Dataset, a Stream (its next batch; it does not move), or one batch, raw or
            preprocessed. Values outside 0..1 and 0..255 are stretched to fit.
        rows: Most rows in the grid.
        cols: Most pictures in a row.
        image: The field to draw. By default `image`, `X`, or the first picture field.
        label: The field to write above each picture. By default the class field.
        names: Class names by id, which a batch does not carry: `ds.spec["label"].names`.
    """
    import matplotlib.pyplot as plt

    rows, cols = whole_number("rows", rows), whole_number("cols", cols)
    sample = take(x, rows * cols, names)
    if not len(sample):
        raise ValueError("There are no rows to show. Check the slice or mask that made them.")
    image, label = _image_field(sample, image), _label_field(sample, label)
    pictures = to_pixels(sample.batch[image], sample.spec[image].kind)

    cols = min(cols, len(pictures))
    rows = -(-len(pictures) // cols)
    width = 1.5 if max(pictures[0].shape) <= _SMALL else 2.4
    aspect = np.clip(np.median([p.shape[0] / p.shape[1] for p in pictures]), 0.3, 1.5)
    size = (cols * width, rows * (width * aspect + (0.25 if label else 0)))
    figure = plt.figure(figsize=size, layout="constrained")
    for i, pixels in enumerate(pictures):
        axes = figure.add_subplot(rows, cols, i + 1)
        axes.imshow(pixels, interpolation="nearest" if max(pixels.shape) <= _SMALL else None)
        axes.set_axis_off()
        if label is not None:
            caption = _caption(sample.batch[label][i], label, sample.spec[label])
            axes.set_title(caption, fontsize=10, pad=3, **PLAIN)
        _draw_boxes(axes, sample, i, pixels.shape[:2])
    return figure


def _image_field(sample: Sample, chosen: str | None) -> str:
    spec = sample.spec
    if chosen is not None and chosen not in spec:
        raise ValueError(unknown("field", chosen, spec))
    found = [chosen] if chosen is not None else picture_fields(spec) or list({"X"} & spec.keys())
    if found and len(spec[found[0]].shape) >= 2 and spec[found[0]].dtype != object:
        return found[0]
    fields = ", ".join(f"{name}: {spec[name]}" for name in found or list(spec)[:12])
    raise ValueError(
        f"There is no picture among {fields}. Pass image= with a field of shape (height, width) "
        "or (height, width, channels), or look at the rows with as_dataframe."
    )


def _label_field(sample: Sample, chosen: str | None) -> str | None:
    spec = sample.spec
    if chosen is not None and chosen not in spec:
        raise ValueError(unknown("field", chosen, spec))
    found = [n for n, f in spec.items() if is_class(n, f) and len(f.shape) <= 1 and "/" not in n]
    found += [n for n, f in spec.items() if f.kind == "label" and f.shape == ()]
    return chosen or min(found, key=lambda name: name not in ("label", "y"), default=None)


def _caption(value: Any, name: str, field: Field) -> str:
    array = np.asarray(value)
    if is_class(name, field) and array.dtype.kind in "iu" and array.ndim <= 1:
        value = ", ".join(class_name(index, field) for index in array.flat)
    elif is_class(name, field) and _is_one_hot(array):
        value = class_name(array.argmax() if array.any() else -1, field)
    return brief(brief(value, field), width=_CAPTION)


def _is_one_hot(array: np.ndarray) -> bool:
    if array.ndim != 1 or len(array) < 2 or array.dtype.kind not in "fV":
        return False
    total = float(array.astype(np.float64).sum())
    return bool((array >= 0).all()) and (total == 0 or abs(total - 1) < 0.01)


def _draw_boxes(axes: "Axes", sample: Sample, row: int, size: tuple[int, ...]) -> None:
    from matplotlib.patches import Rectangle

    for name, field in sample.spec.items():
        if not is_box(name, field):
            continue
        boxes = np.asarray(sample.batch[name][row])
        if len(field.shape) > 2:
            boxes = np.asarray(boxes[0]) if len(boxes) else boxes
        boxes = boxes.astype(np.float64).reshape(-1, 4)
        classes = _box_classes(sample, name, row, len(boxes))
        for i, box in enumerate(boxes):
            left, top, right, bottom = _corners(box, field.box_format, *size)
            if not (right > left and bottom > top):  # padding
                continue
            colour = f"C{(classes[i][0] + 1) % 10}" if classes else "C1"
            corner = (left - 0.5, top - 0.5)
            axes.add_patch(
                Rectangle(corner, right - left, bottom - top, fill=False, color=colour, lw=1.5)
            )
            if classes:
                tag = {"facecolor": colour, "pad": 1, "lw": 0}
                style = {"fontsize": 7, "color": "white", "va": "top", "clip_on": True, **PLAIN}
                axes.text(*corner, classes[i][1], bbox=tag, **style)
    axes.set(xlim=(-0.5, size[1] - 0.5), ylim=(size[0] - 0.5, -0.5))


def _box_classes(sample: Sample, boxes: str, row: int, count: int) -> list[tuple[int, str]]:
    """Id and name of each box's class, from a field beside the boxes."""
    group = boxes.rpartition("/")[0]
    for name, field in sample.spec.items():
        parent, _, leaf = name.rpartition("/")
        if parent == group and is_class(leaf, field) and field.dtype.kind in "iu":
            ids = sample.batch[name][row]
            if np.shape(ids) == (count,):
                return [(int(i), brief(class_name(i, field), width=_CAPTION)) for i in ids]
    return []


def _corners(box: np.ndarray, layout: str | None, height: int, width: int) -> np.ndarray:
    """Left, top, right and bottom in pixels, from any of the TFDS box formats."""
    layout = (layout or "REL_YXYX").upper()
    if layout.endswith("YXYX"):
        box = box[[1, 0, 3, 2]]
    elif layout.endswith("XYWH"):
        box = np.concatenate([box[:2], box[:2] + box[2:]])
    return box * [width, height, width, height] if "REL" in layout else box
