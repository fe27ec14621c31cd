"""Which data a view is of, whatever has been done to its fields."""

from typing import NamedTuple

from jaxdata._core.fingerprint import batch_digest, digest
from jaxdata._core.rows import pick
from jaxdata._core.transforms.pack import Packed
from jaxdata._core.view import View, describe_rows
from jaxdata._core.wrapper import Wrapper, innermost


class Lineage(NamedTuple):
    """Two views are of one dataset if they agree in `files` or in `content`.

    Read options can change the content, and a copy has other files.

    Attributes:
        packing: How the rows are made from the stored ones.
    """

    files: str
    content: str
    packing: object

    def matches(self, other: "Lineage") -> bool:
        return self.files == other.files or self.content == other.content


def lineage(view: View) -> Lineage:
    """A view's sources and chosen rows. A packed dataset is the one that was packed."""
    files, content, packing, length, rows = origin(view)
    chosen = describe_rows(rows)
    mark = "" if chosen == describe_rows(range(length)) else digest(chosen)
    return Lineage("".join(files) + mark, "".join(content) + mark, packing)


def origin(view: View) -> tuple:
    """The files, content, packing and length of a view's innermost source, and its rows there."""
    view = innermost(view)
    source, packing = view.source, None
    if hasattr(source, "origin"):  # it stands for a source that was not pickled
        *whole, rows = source.origin
        return *whole, pick(rows, view.rows)
    if isinstance(source, Wrapper):
        files, content, inner = zip(*map(lineage, source.views), strict=True)
        plan = batch_digest(source._index.arrays) if isinstance(source, Packed) else source.marks
        packing = len(source), inner, plan
    else:
        content = (source.fingerprint,)
        versions = source.shards.versions if hasattr(source, "shards") else source.file_versions
        files = (digest(len(source), repr(versions or content)),)
    return files, content, packing, len(source), view.rows
