"""The bytes of a file to UTF-8, which is what Arrow parses."""

import codecs
import contextlib
import io
import json
import re

import numpy as np
import pyarrow as pa
from xopen import xopen

from jaxdata._sources.csv.options import Options

MAX_BYTES = 4 << 30


def _inflate(data: bytes, options: Options) -> bytes:
    try:
        # Measured first, so that a refusal needs no memory.
        with xopen(stored := io.BytesIO(data), "rb", threads=0) as file:
            if file is stored:
                return data
            size = 0
            while size <= MAX_BYTES and (piece := file.read(1 << 20)):
                size += len(piece)
        if size <= MAX_BYTES:
            with xopen(io.BytesIO(data), "rb", threads=0) as file:
                return file.read()
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # each codec has a class of its own
        problem = f"damaged compressed data ({error})"
        raise options.error(None, problem, "", "copy it again") from None
    raise options.error(None, "it inflates to more than 4 GiB", "", "unpack it first")


def _is_utf8(data: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    whole = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])
    with contextlib.suppress(pa.ArrowInvalid):
        whole.validate(full=True)
        return True
    return False


def _decode(data: bytes, options: Options) -> str:
    if options.encoding is not None:
        try:
            return data.decode(options.encoding)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            other = "the file's own encoding, such as encoding='cp1252'"
            problem = f"not valid {options.encoding} text"
            raise options.error(line, problem, other, "save it as UTF-8") from None
    from bs4 import UnicodeDammit

    found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    text, name = found.unicode_markup or "", found.original_encoding
    if "\0" not in text and not found.detector.sniffed_encoding:
        accent = re.search(r"[^\x00-\x7f]\w{0,20}", text)
        options.warn(
            accent and text.count("\n", 0, accent.start()) + 1,
            f"not UTF-8, so it is read as {'Windows-1252' if name == 'cp1252' else name}"
            + (f", which gives {accent[0]!r}" if accent else ""),
            f"encoding={name!r} to confirm that, or another such as encoding='cp1251'",
            "save it as UTF-8",
        )
    return text


def as_utf8(data: bytes, options: Options) -> bytes:
    """The text of a file, without a byte-order mark, and with no line ended by CR alone."""
    data = _inflate(data, options)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise options.error(None, "a spreadsheet or zip file, not text", "", "Save it as CSV")
    named = codecs.lookup(options.encoding or "utf-8").name
    # Decoding would hold the text three times over, only to give back the same bytes.
    if named != "utf-8" or b"\0" in data or not _is_utf8(data):
        data = _decode(data, options).encode()
        if (zero := data.find(b"\0")) >= 0:
            line = data.count(b"\n", 0, zero) + 1
            wide = "encoding='utf-16-le' if it is UTF-16"
            raise options.error(
                line,
                "binary data, not CSV text",
                wide,
                "remove the NUL bytes, or leave the file out",
            )
    while data.startswith(codecs.BOM_UTF8):
        data = data[3:]
    data = data.rstrip(b"\x1a")
    return re.sub(rb"\r(?!\n)", b"\n", data) if b"\r" in data else data
