"""features.json, in any of its three dialects, as the layout of each field in a record."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdata._core.fields import PICTURES, Field, Shape
from jaxdata._sources.records.example.layout import Layout

_BUILT_IN = "tensorflow_datasets.core.features."
_NOT_CONTENT = ("pythonClassName", "python_class_name", "description", "valueRange", "value_range")

#: Gives the lines of the label list with this file name, or None when there is no such file.
LabelReader = Callable[[str], list[str] | None]


class TfdsFeatures(NamedTuple):
    """The features of a dataset.

    Attributes:
        layouts: The fields that can be read directly.
        foreign: For each feature that only TFDS can decode, the reason.
    """

    layouts: dict[str, Layout]
    foreign: dict[str, str]

    @property
    def spec(self) -> dict[str, Field]:
        """What the directly readable fields decode to."""
        return {name: layout.field() for name, layout in self.layouts.items()}


def parse_features(root: Any, labels: LabelReader) -> TfdsFeatures:
    """Read the JSON. A malformed one raises ValueError, KeyError, TypeError or AttributeError."""
    features = TfdsFeatures({}, {})
    _walk(root, (), (), labels, features)
    if "" in features.layouts or not (features.layouts or features.foreign):
        raise ValueError("it names no fields")
    return features


def _unwrap(node: dict[str, Any]) -> tuple[str, Any, bool]:
    """A feature's class name, its content, and whether that is in the oldest dialect."""
    if "type" in node:
        name, content = node["type"], node["content"]
        content = json.loads(content) if isinstance(content, str) else content
        return name, content, "proto_cls" not in node
    name = node.get("pythonClassName") or node["python_class_name"]
    key = next((key for key in node if key not in _NOT_CONTENT), None)
    if key in ("jsonFeature", "json_feature"):
        return name, json.loads(node[key].get("json", "{}")), True
    return name, node[key] if key else {}, False


def _walk(
    node: Any, path: tuple[str, ...], lengths: Shape, labels: LabelReader, out: TfdsFeatures
) -> None:
    """Add a feature to `out`. `lengths` are those of the sequences around it."""
    class_name, content, old = _unwrap(node)
    kind = class_name.rpartition(".")[2] if class_name.startswith(_BUILT_IN) else None
    key, body = "/".join(path), _snake_case(content) if kind else {}
    if kind == "FeaturesDict":
        children = content if old else content.get("features", {})
        # The order in the file changes from one preparation to the next.
        for name in sorted(children):
            _walk(children[name], (*path, name), lengths, labels, out)
    elif kind in ("Sequence", "Dataset"):
        _walk(body["feature"], path, (*lengths, _size(body.get("length") or None)), labels, out)
    elif kind in ("Translation", "TranslationVariableLanguages"):
        fixed = kind == "Translation"
        for name in sorted(body["languages"]) if fixed else ("language", "translation"):
            full, outer = "/".join([*path, name]), lengths if fixed else (*lengths, None)
            out.layouts[full] = Layout(full, Field((), bytes), lengths=outer)
    elif kind == "Video":
        shape, masks = _shape(body), bool(body.get("use_colormap"))
        frame = Field(shape[1:], _dtype(body, "uint8"), kind="video")
        out.layouts[key] = Layout(key, frame, "image", (*lengths, shape[0]), mask_frames=masks)
    elif kind == "Audio" and body.get("lazy_decode"):
        out.foreign[key] = "lazily decoded audio"
    elif item := _item(kind, body, path, labels):
        stored = (body.get("encoding") or "none").lower()
        encoding: Any = "image" if item.kind in PICTURES else stored
        # Text may be optional without features.json saying so.
        optional = bool(body.get("optional")) or (kind == "Text" and not lengths)
        out.layouts[key] = Layout(key, item, encoding, lengths, optional)
    else:
        out.foreign[key] = f"the custom feature {class_name}"


def _item(
    kind: str | None, body: dict[str, Any], path: tuple[str, ...], labels: LabelReader
) -> Field | None:
    """The value of a feature that holds no others, or None if only TFDS knows its kind."""
    match kind:
        case "Tensor" | "Scalar":
            return Field(_shape(body), _dtype(body))
        case "ClassLabel":
            names = _names(body.get("num_classes"), path, labels)
            return Field((), "int64", kind="label", names=names)
        case "Text":
            return Field((None,), "int64") if "use_encoder" in body else Field((), bytes)
        case "BBoxFeature":
            order = None if body.get("bbox_format") == "REL_YXYX" else body.get("bbox_format")
            return Field((4,), "float32", kind="box", box_format=order)
        case "Audio":
            return Field(_shape(body), _dtype(body), kind="audio")
        case "Image":
            picture = "mask" if body.get("use_colormap") else "image"
            return Field(_shape(body), _dtype(body, "uint8"), kind=picture)
        case "LabeledImage":
            count = _snake_case(body.get("label", {})).get("num_classes") or body.get("labels")
            names = _names(count, path, labels)
            return Field(_shape(body), _dtype(body, "uint8"), kind="mask", names=names)
    return None


def _snake_case(content: dict[str, Any]) -> dict[str, Any]:
    return {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in content.items()}


def _size(value: Any) -> int | None:
    return None if value is None or int(value) == -1 else int(value)


def _shape(body: dict[str, Any]) -> Shape:
    shape = body.get("shape") or ()
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _dtype(body: dict[str, Any], default: str | None = None) -> Any:
    name = body.get("dtype") or default or body["dtype"]
    return bytes if name in ("string", "str", "str_", "object") else name


def _names(count: Any, path: tuple[str, ...], labels: LabelReader) -> list[str] | None:
    count = int(count or 0)
    file = "-".join(part.replace("/", ".") for part in path) + ".labels.txt"
    names = labels(file)
    if names is None:
        return [str(i) for i in range(count)] or None
    if count and len(names) != count:
        raise ValueError(f"it declares {count} classes, but {file} lists {len(names)}")
    return names or None
