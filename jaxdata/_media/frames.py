"""Video files, through PyAV. A clip equals the same frames of a decoding from the start."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.errors import needs_extra
from jaxdata._core.fields import Size
from jaxdata._images.pixels import resize
from jaxdata._media.recording import TRUNCATED, Recording

with needs_extra("video"):
    import av
    from av.video.reformatter import VideoReformatter

# Other formats, such as playlists, name further files and addresses for FFmpeg to open.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg",
    "protocol_whitelist": "none",
    "max_pixels": "67108864",
}
# FFmpeg decodes some frames on opening a file, to learn what its index then holds.
_UNPROBED = _OPTIONS | {"probesize": "32", "codec_whitelist": "none"}
# The containers and codecs with one packet for each frame, which bears its time.
_TIMED = r"(mov|matroska)\S* (h264|hevc|vp9|av1|mpeg4|mjpeg|prores|ffv1)"
# Where AVI and Matroska state how many bytes follow.
_SIZES: dict = {rb"(?s)^RIFF(?!\xff{4})(.{4})": "little", rb"(?s)\x18S\x80g\x01(\0.{6})": "big"}
# Files round their times, to milliseconds at worst.
_ROUNDING = 0.001


class Index(NamedTuple):
    """When a file's frames are shown.

    Attributes:
        times: Of each frame, ascending, in ticks.
        keyframes: Their times. There are none if the file must be decoded from its start.
        seconds: Of each frame, from the first.
        size: The stored width and height.
    """

    times: np.ndarray
    keyframes: list[int]
    seconds: np.ndarray
    size: Size


class Video(Recording):
    """A video as upright RGB frames, at the field's rate and of its size if it has them."""

    @contextlib.contextmanager
    def _open(self, options: dict = _OPTIONS) -> Iterator[Any]:
        """The video stream."""
        with self.opened() as file:
            head, size = file.read(128), file.seek(0, os.SEEK_END)
            file.seek(0)
            # Before version 19, a title that is not UTF-8 would raise.
            lenient: Any = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
            with av.open(file, options=options, **lenient) as container:
                stream: Any = container.streams.best("video")
                if not (stream and stream.codec_context):
                    raise ValueError("it has no frames of a known codec")
                ends = [entry.pos + entry.size for entry in stream.index_entries[-1:]]
                for pattern, order in _SIZES.items():
                    ends += [
                        m.end() + int.from_bytes(m[1], order) for m in re.finditer(pattern, head)
                    ]
                if max(ends, default=0) > size:
                    raise ValueError(TRUNCATED)
                stream.codec_context.options = dict(_OPTIONS)
                stream.thread_count = 1  # our threads take a file each
                yield stream

    def scan(self) -> Index:
        """From the packets where they tell, and else by decoding."""
        with self._open() as stream:
            size = stream.width, stream.height
            if 0 in size:
                raise ValueError("its frames are damaged, or over the limit of 2**26 pixels")
            times, keyframes = _packet_times(stream)
            times = np.sort(times or [frame.pts or 0 for frame in stream.container.decode(stream)])
            return Index(times, keyframes, (times - times.min()) * float(stream.time_base), size)

    def __len__(self) -> int:
        seconds, rate = self.header.seconds, self.field.sample_rate
        # The last frame stays as long as the one before it.
        return max(1, round((2 * seconds[-1] - seconds[-2:][0]) * rate)) if rate else len(seconds)

    def __getitem__(self, part: slice) -> np.ndarray:
        positions, index, size = range(len(self))[part], self.header, self.field.shape[1:3]
        out = self.allocate(len(positions), *(size if size[0] else index.size), 3)
        numbers = np.array(positions, int)
        if rate := self.field.sample_rate:
            numbers = index.seconds.searchsorted(numbers / rate + _ROUNDING) - 1
        reformat: Any = VideoReformatter().reformat
        matrix = None
        for number, frame in self._frames(numbers) if positions else ():
            if matrix is None:
                matrix = np.frombuffer(frame.side_data.get("DISPLAYMATRIX", b""), np.int32)
            pixels = reformat(frame, *index.size, "rgb24", threads=1).to_ndarray()
            if matrix.size:
                pixels = _upright(pixels, *matrix[[0, 1, 3, 4]])
            if size[0]:
                pixels = resize(pixels, size)
            out = out.reshape(-1, *pixels.shape)  # which way up is known only now
            out[numbers == number] = pixels
        return out

    def _frames(self, numbers: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Each of these frames once, with its number."""
        times, keyframes = self.header[:2]
        wanted = {times[number] if keyframes else number: number for number in numbers}
        # A keyframe may not suffice, or a seek may overshoot. Then go from the start.
        for seek in (keyframes, keyframes[:0]):
            with self._open(_UNPROBED if seek else _OPTIONS) as stream:
                frames = _seek(stream, seek, wanted) if seek else stream.container.decode(stream)
                for i, frame in enumerate(frames):
                    key = frame.pts if keyframes else i
                    if frame.is_corrupt:
                        break
                    if key in wanted:
                        yield wanted.pop(key), frame
                    if not wanted:
                        return
                if not seek:
                    raise ValueError(f"it is damaged, at or before frame {min(wanted.values())}")


def _packet_times(stream: Any) -> tuple[Any, list[int]]:
    """The times of the frames and of the keyframes, if the packets tell them."""
    container, times, keyframes = stream.container, [], []
    if re.fullmatch(_TIMED, f"{container.format.name} {stream.codec.canonical_name}"):
        for packet in container.demux(stream):
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if packet.size and not packet.is_discard:  # trimming keeps the frames that it hides
                times.append(packet.pts)
        if keyframes and len(set(times) - {None}) == len(times) and keyframes[0] <= min(times):
            return times, keyframes
        container.seek(0)
    return [], []


def _seek(stream: Any, keyframes: list[int], wanted: dict) -> Iterator[Any]:
    """Frames from the keyframe before the wanted ones, less those that nothing needs."""
    first = min(wanted)
    stream.container.seek(max(time for time in keyframes if time <= first), stream=stream)
    for packet in stream.container.demux(stream):
        if stream.name == "h264":
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from packet.decode()


def _upright(pixels: np.ndarray, a: int, b: int, c: int, d: int) -> np.ndarray:
    """Turn and mirror a frame by a display matrix, which moves (x, y) to (ax + cy, bx + dy)."""
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: np.sign(d) or 1, :: np.sign(a) or 1]
