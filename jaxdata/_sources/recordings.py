"""Folders of sound or video files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.fields import Field
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.source import Decoding
from jaxdata._io.paths import Paths
from jaxdata._media.decoder import SOUNDS, VIDEOS, Decoder
from jaxdata._sources.image_folder.folder import Folder
from jaxdata._sources.image_folder.labels import Columns, Labels, find_labels
from jaxdata._sources.image_folder.source import FolderSource
from jaxdata._sources.options import ReadOptions


class RecordingSource(FolderSource):
    """Files as one field, which is named after its kind."""

    def __init__(self, field: Field, options: ReadOptions, folder: Folder, *labels: Any) -> None:
        super().__init__(folder, find_labels(folder, *labels), options)
        rows = evenly_spaced(len(self), 4 if self.remote or field.kind == "video" else 64)
        self._decoder = Decoder(field, options, *self._files(rows))
        self.spec = {field.kind: self._decoder.field} | self.spec

    def _files(self, rows: np.ndarray) -> tuple:
        files = [self.read_file(row) if self.remote else self.file_versions[row] for row in rows]
        return files, lambda i: self.locate(rows[i])

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        return self._decoder.column(*self._files(rows), name, decoding)


def from_audio(
    folder: Paths,
    *,
    sample_rate: int | None = None,
    channels: int = 1,
    labels: Labels = None,
    classes: Sequence[str] | None = None,
    columns: Columns = None,
    unlabelled: str = "error",
    label_type: str = "class",
    skip_unreadable: bool = False,
    **read: Any,
) -> Dataset:
    """The sounds under a folder, as the fields `audio`, `label` and `file`.

    `audio` is float32 with full scale at 1, and its field has the `sample_rate`. WAV, FLAC, Ogg,
    Opus, MP3, AIFF, AU and CAF are read. It needs `jaxdata[audio]`.

    Args:
        folder: A folder, a file, a glob or a list, as for `from_images`.
        sample_rate: Resample to this rate. Without it, files of different rates raise.
        channels: 1 averages a file's channels. More give the shape (samples, channels), and
            repeat a mono file in each.
        labels, classes, columns, unlabelled, label_type: As for `from_images`. The other columns
            of a metadata.csv or metadata.jsonl are fields too.
        skip_unreadable: Leave out sounds of other formats, such as .m4a. By default they raise.
        **read: `fields` and `cache`, as for `load`.

    Example:
        >>> import soundfile
        >>> soundfile.write("hum.flac", np.full(8000, 0.25), 8000)
        >>> sounds = jd.from_audio("hum.flac", sample_rate=16000)
        >>> sounds.spec["audio"], sounds[0]["audio"].shape
        (float32[?] audio at 16000 Hz, (16000,))
    """
    options = ReadOptions.of(read, images=False)
    shape = (None,) if channels == 1 else (None, channels)
    field = Field(shape, "float32", kind="audio", sample_rate=sample_rate)
    unread = "" if skip_unreadable else "m4[ab]|aac|wma|amr|ac3|ape|wv|mka|webm|sph|mp2"
    files = Folder(folder, tuple(SOUNDS), "sound", unread)
    source = RecordingSource(
        field, options, files, labels, classes, columns, unlabelled, label_type
    )
    return source.dataset(options, sample_rate)


def from_videos(
    folder: Paths,
    *,
    fps: int | None = None,
    labels: Labels = None,
    classes: Sequence[str] | None = None,
    columns: Columns = None,
    unlabelled: str = "error",
    label_type: str = "class",
    skip_unreadable: bool = False,
    **read: Any,
) -> Dataset:
    """The videos under a folder, as the fields `video`, `label` and `file`.

    `video` is RGB, (frames, height, width, 3), upright and in the order in which a player shows
    it. MP4, MOV, Matroska, WebM, AVI, MPEG, FLV, WMV and Ogg are read. It needs `jaxdata[video]`.

    Args:
        folder: A folder, a file, a glob or a list, as for `from_images`.
        fps: Give the frame that is on screen at each of so many moments a second, which evens out
            files whose rates differ or vary. By default each frame comes once.
        labels, classes, columns, unlabelled, label_type: As for `from_images`. The other columns
            of a metadata.csv or metadata.jsonl are fields too.
        skip_unreadable: Leave out videos of other formats, such as .mxf. By default they raise.
        **read: `fields`, `image_size` and `cache`, as for `load`.

    Example:
        >>> import av
        >>> with av.open("black.mp4", "w") as file:
        ...     stream = file.add_stream("mpeg4", rate=25, width=64, height=48)
        ...     black = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))
        ...     file.mux(stream.encode(black) + stream.encode())
        >>> jd.from_videos("black.mp4")[0]["video"].shape
        (1, 48, 64, 3)
    """
    options = ReadOptions.of(read)
    field = Field((None, None, None, 3), "uint8", kind="video", sample_rate=fps)
    unread = "" if skip_unreadable else "ts|mxf|vob|rm|rmvb|y4m|h26[45]|hevc|dv|m2v"
    files = Folder(folder, tuple(VIDEOS), "video", unread)
    source = RecordingSource(
        field, options, files, labels, classes, columns, unlabelled, label_type
    )
    return source.dataset(options)
