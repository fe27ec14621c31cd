"""features.json, in any of its three dialects, as the layout of each field in a record."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

from jaxdata._core.fields import PICTURES, Field, Shape
from jaxdata._sources.records.example.layout import Layout

_BUILT_IN = "tensorflow_datasets.core.features."
_NOT_CONTENT = ("pythonClassName", "python_class_name", "description", "valueRange", "value_range")

#: Gives the names of the classes of the feature at a path, which declares so many, or 0.
ClassNames = Callable[[tuple[str, ...], int], list[str] | None]


class TfdsFeatures:
    """The features of a dataset, from their JSON.

    A malformed one raises ValueError, KeyError, TypeError or AttributeError.

    Attributes:
        layouts: The fields that can be read directly.
        spec: What those decode to.
        foreign: For each feature that only TFDS can decode, the reason.
    """

    def __init__(self, root: Any, class_names: ClassNames) -> None:
        self.layouts: dict[str, Layout] = {}
        self.foreign: dict[str, str] = {}
        self._class_names = class_names
        self._add(root, (), ())
        if "" in self.layouts or not (self.layouts or self.foreign):
            raise ValueError("it names no fields")
        self.spec = {name: layout.field() for name, layout in self.layouts.items()}

    def _add(self, node: Any, path: tuple[str, ...], lengths: Shape) -> None:
        """Add a feature. `lengths` are those of the sequences around it."""
        class_name, content, old = _unwrap(node)
        kind = class_name.rpartition(".")[2] if class_name.startswith(_BUILT_IN) else None
        key, body = "/".join(path), _snake_case(content) if kind else {}
        if kind == "FeaturesDict":
            children = content if old else content.get("features", {})
            # The order in the file changes from one preparation to the next.
            for name in sorted(children):
                self._add(children[name], (*path, name), lengths)
        elif kind in ("Sequence", "Dataset"):
            self._add(body["feature"], path, (*lengths, _size(body.get("length") or None)))
        elif kind in ("Translation", "TranslationVariableLanguages"):
            fixed = kind == "Translation"
            for name in sorted(body["languages"]) if fixed else ("language", "translation"):
                full, outer = "/".join([*path, name]), lengths if fixed else (*lengths, None)
                self.layouts[full] = Layout(full, Field((), bytes), lengths=outer)
        elif kind == "Video":
            video, masks = _tensor(body, "video"), bool(body.get("use_colormap"))
            frame = dataclasses.replace(video, shape=video.shape[1:])
            lengths = (*lengths, video.shape[0])
            self.layouts[key] = Layout(key, frame, "image", lengths, mask_frames=masks)
        elif kind == "Audio" and body.get("lazy_decode"):
            self.foreign[key] = "lazily decoded audio"
        elif item := self._item(kind, body, path):
            stored = (body.get("encoding") or "none").lower()
            encoding: Any = "image" if item.kind in PICTURES else stored
            # Text may be optional without features.json saying so.
            optional = bool(body.get("optional")) or (kind == "Text" and not lengths)
            self.layouts[key] = Layout(key, item, encoding, lengths, optional)
        else:
            self.foreign[key] = f"the custom feature {class_name}"

    def _item(self, kind: str | None, body: dict[str, Any], path: tuple[str, ...]) -> Field | None:
        """The value of a feature that holds no others, or None if only TFDS knows its kind."""
        match kind:
            case "Tensor" | "Scalar":
                return _tensor(body, "")
            case "ClassLabel":
                names = self._class_names(path, int(body.get("num_classes") or 0))
                return Field((), "int64", kind="label", names=names)
            case "Text":
                return Field((None,), "int64") if "use_encoder" in body else Field((), bytes)
            case "BBoxFeature":
                order = None if body.get("bbox_format") == "REL_YXYX" else body.get("bbox_format")
                return Field((4,), "float32", kind="box", box_format=order)
            case "Audio":
                return _tensor(body, "audio")
            case "Image":
                return _tensor(body, "mask" if body.get("use_colormap") else "image")
            case "LabeledImage":
                count = _snake_case(body.get("label", {})).get("num_classes") or body.get("labels")
                return _tensor(body, "mask", self._class_names(path, int(count or 0)))
        return None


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


def _snake_case(content: dict[str, Any]) -> dict[str, Any]:
    return {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in content.items()}


def _size(value: Any) -> int | None:
    return None if value is None or int(value) == -1 else int(value)


def _tensor(body: dict[str, Any], kind: str, names: list[str] | None = None) -> Field:
    """The field of a feature that gives its shape and dtype."""
    shape = body.get("shape") or ()
    if isinstance(shape, dict):
        shape = shape.get("dimensions", ())
    dtype = (body.get("dtype") or "uint8") if kind in PICTURES else body["dtype"]
    if dtype in ("string", "str", "str_", "object"):
        dtype = bytes
    return Field(tuple(map(_size, shape)), dtype, kind=kind, names=names)
