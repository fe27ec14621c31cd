"""How a field is laid out in the features of an Example. The conventions are those of TFDS."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jaxdata._core.fields import Field, Shape, Size, field_to_json
from jaxdata._images.pixels import holds_ids, resized_field
from jaxdata._sources.records.example.proto import Key

Encoding = Literal["none", "bytes", "zlib", "tensor", "image"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where one field's values are, and how to decode them.

    Attributes:
        key: The feature's name. Shapes and row lengths are under names that extend it.
        item: One innermost item. Its `default` stands in for a missing value.
        encoding: "none" for a list of the elements. Otherwise each item is one bytes value: its
            raw C-order buffer, that buffer in zlib, a serialized tensor, or an image file.
        lengths: Lengths of the sequences around the item, outermost first.
        optional: Whether a missing value reads as TensorFlow's fill, the dtype's minimum.
        shaped: Whether shapes are stored even though at most one dimension varies.
        stepped: Whether this is a feature list of a SequenceExample. The first length counts its
            steps, and a second, if given, the items in each step.
        stored: The kind of list, where the dtype does not imply it.
        mask_frames: Whether the frames of a video are masks.
        inferred: The field's name, if a sample of grey images chose its channels and dtype, so
            that an image which they can't hold raises. It is not stored.
    """

    key: str
    item: Field
    encoding: Encoding = "none"
    lengths: Shape = ()
    optional: bool = False
    shaped: bool = False
    stepped: bool = False
    stored: str | None = None
    mask_frames: bool = False
    inferred: str = ""

    @property
    def holds_ids(self) -> bool:
        """Whether the items are pictures of class ids."""
        return self.mask_frames or holds_ids(self.item)

    @property
    def has_shapes(self) -> bool:
        """Whether each item's shape is under `key/shape`, and its elements under `key/value`."""
        says_its_shape = self.encoding in ("image", "tensor")
        return not says_its_shape and (self.shaped or self.item.shape.count(None) > 1)

    @property
    def _is_ragged(self) -> bool:
        return len(self.lengths) > 1 and not self.stepped

    @property
    def _base(self) -> str:
        return f"{self.key}/value" if self.has_shapes else self.key

    @functools.cached_property
    def values_key(self) -> Key:
        """The feature with the items."""
        kind = list_kind(self.item.dtype) if self.encoding == "none" else "bytes_list"
        name = f"{self._base}/ragged_flat_values" if self._is_ragged else self._base
        return Key(name, self.stored or kind, self.stepped)

    @property
    def shapes_key(self) -> Key:
        """The feature with the items' shapes, if `has_shapes`."""
        name = f"{self.key}/shape"
        return Key(f"{name}/ragged_flat_values" if self._is_ragged else name, "int64_list")

    @property
    def length_keys(self) -> list[Key]:
        """The features with the lengths of inner sequences, outermost first."""
        levels = range(len(self.lengths) - 1 if self._is_ragged else 0)
        return [Key(f"{self._base}/ragged_row_lengths_{i}", "int64_list") for i in levels]

    @functools.cached_property
    def keys(self) -> list[Key]:
        """Every feature that decoding needs."""
        keys = [self.values_key, *self.length_keys]
        return [*keys, self.shapes_key] if self.has_shapes else keys

    def decoded_item(self, image_size: Size | None) -> Field:
        """One item, as decoding gives it."""
        item = resized_field(self.item, image_size)
        return item if item.default is None else dataclasses.replace(item, default=None)

    def field(self, image_size: Size | None = None) -> Field:
        """The whole value, as decoding gives it."""
        item = self.decoded_item(image_size)
        if not self.lengths:
            return item
        return dataclasses.replace(item, shape=(*self.lengths, *item.shape))

    def to_json(self) -> dict[str, Any]:
        """The stored form, without the default. Written files hold it: only add to it."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["inferred"]
        return values | {"item": field_to_json(self.item), "lengths": list(self.lengths)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Layout":
        """The inverse of `to_json`."""
        if stored["encoding"] not in ("none", "bytes", "zlib", "image"):
            raise ValueError(f"unknown encoding {stored['encoding']!r}")
        parsed = {"item": Field(**stored["item"]), "lengths": tuple(stored["lengths"])}
        return cls(**{**stored, **parsed})


def list_kind(dtype: np.dtype) -> str:
    """The kind of list that holds elements of this dtype."""
    if dtype.kind in "biu":
        return "int64_list"
    return "float_list" if "float" in dtype.name else "bytes_list"
