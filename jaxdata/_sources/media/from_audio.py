"""Folders of sound files."""

from collections.abc import Sequence
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.fields import Field
from jaxdata._io.paths import Format, Paths
from jaxdata._media.decoder import SOUNDS
from jaxdata._sources.image_folder.folder import Folder
from jaxdata._sources.image_folder.labels import Columns, Labels
from jaxdata._sources.media.source import RecordingSource
from jaxdata._sources.options import ReadOptions

FORMAT = Format(SOUNDS)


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

    Limits:
        - Samples equal soundfile's, and a crop always equals that part of the whole. So where
          seeking is not exact, decoding starts earlier: at the start of MP3 and Opus files, and at
          least 524,288 samples before a Vorbis file's end.
        - `pad` and buckets take lengths from the headers. An MP3 file without one is decoded to
          learn its length, and a clean cut in it can't be seen. Other truncated files raise.
        - Over 2 GiB decoded at once raises. A remote file is fetched whole for each read.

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
    files = Folder(folder, SOUNDS, "sound", unread)
    return RecordingSource(
        field, options, files, labels, classes, columns, unlabelled, label_type
    ).dataset(options, sample_rate)
