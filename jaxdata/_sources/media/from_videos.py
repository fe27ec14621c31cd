"""Folders of video files."""

from collections.abc import Sequence
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.fields import Field
from jaxdata._io.paths import Format, Paths
from jaxdata._sources.image_folder.folder import Folder
from jaxdata._sources.image_folder.labels import Columns, Labels
from jaxdata._sources.media.source import RecordingSource
from jaxdata._sources.options import ReadOptions

_SUFFIXES = ".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .mts .m2ts .flv .wmv .ogv"
FORMAT = Format(tuple(_SUFFIXES.split()))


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

    Limits:
        - Pixels are not stretched to an aspect ratio, nor HDR tone-mapped. The sound is not read.
        - A clip is decoded from the keyframe before it, and always equals that part of the whole.
          Videos other than MP4, MOV, Matroska and VP9 or AV1 WebM can't seek exactly, so they are
          decoded from the start, and once to learn their length.
        - The first read of a video scans its packets. A remote file is fetched whole for each read.
        - Over 2 GiB decoded at once, or frames of over 2^26 pixels, raise before any is allocated.
        - Truncated and damaged files raise, but MPEG and FLV state no length, so a clean cut in
          them can't be seen. Playlists, and other formats that name further files, are refused.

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
    files = Folder(folder, FORMAT.suffixes, "video", unread)
    return RecordingSource(
        field, options, files, labels, classes, columns, unlabelled, label_type
    ).dataset(options)
