"""Tables with thumbnails, for notebooks. Every piece of users' text passes through `escape`."""

from collections.abc import Iterable
from html import escape

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError
from jaxdata._core.fields import Field
from jaxdata._core.stream.stream import Stream
from jaxdata._inspect.pictures import is_picture, thumbnail, to_pixels
from jaxdata._inspect.sample import brief, take

_ROWS = 5


def to_html(x: Dataset | Stream) -> str:
    """The fields and first rows of a dataset, or of a stream's next batch."""
    try:
        batch, spec = take(x, _ROWS)
    except (DataError, OSError) as error:
        return block(f"<pre>{escape(repr(x))}</pre><p>Can't read it: {escape(str(error))}</p>")
    title = repr(x).partition(";")[0].replace("(", ": ", 1)
    heads = [f"{escape(name)}<br><small>{escape(repr(spec[name]))}</small>" for name in spec]
    columns = [cells(batch[name], name, spec[name]) for name in spec]
    return block(f"<p><b>{escape(title)}</b></p>{table(heads, columns)}")


def cells(values: Iterable, name: str, field: Field | None) -> list[str]:
    """One column as HTML."""
    if field and is_picture(name, field):
        return [f'<img src="{thumbnail(pixels)}">' for pixels in to_pixels(values, field.kind)]
    return [escape(brief(value, field)) for value in values]


def table(heads: Iterable[str], columns: Iterable[Iterable[str]]) -> str:
    """A table of cells that are already HTML."""
    head = "".join(f'<th style="text-align:left">{cell}</th>' for cell in heads)
    body = ""
    for row in zip(*columns, strict=True):
        line = "".join(f'<td style="text-align:left">{cell}</td>' for cell in row)
        body += f"<tr>{line}</tr>"
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def block(inner: str) -> str:
    """Wrap HTML so that MathJax leaves dollar signs alone."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{inner}</div>'
