"""Sound files, through soundfile and soxr. A part equals that part of the whole, bit for bit."""

import io
import math
import os
import re
from typing import Any

import numpy as np

from jaxdata._core.errors import needs_extra
from jaxdata._io.access import MAX_BYTES
from jaxdata._media.recording import TRUNCATED, Recording

with needs_extra("audio"):
    import soundfile
    import soxr

# libsndfile reads what is there of a truncated file, and says so only in its log.
_SHORTER = r"(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)"
# An Ogg file's last page is cut, or a WAV file's samples follow a header that says there are none.
_UNFINISHED = r"(?s)(?=.*Junk after the last page).*(lacks an end|Opus)|.*\ndata : 0\n[^\n]* marker"
# Programs that write to a pipe can't know the size, and give one of about 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7F000000
# Seeks into the last page of a Vorbis file land in the wrong place. This is more than one holds.
_VORBIS_PAGE = 1 << 19
# More than the resampler's filter reaches to either side, in samples at the lower rate.
_FILTER = 256


class Sound(Recording):
    """A sound as float32 samples, at the field's rate and with its channels."""

    def _open(self, file: Any) -> Any:
        # Given a path, libsndfile reads without Python's lock.
        given = file if isinstance(self.file, bytes) else os.fsencode(self.file.path)
        try:
            return soundfile.SoundFile(given)
        except soundfile.LibsndfileError:
            file.read(1)  # which raises if the file is not damaged, but may not be read
            raise

    def scan(self) -> tuple[int, int]:
        """The file's own length and rate."""
        with self.opened() as file, self._open(file) as sound:
            log, length = sound.extra_info, sound.frames
            if re.match(_UNFINISHED, log) or any(
                int(real) + 1 < int(stated) < _UNKNOWN_SIZE
                for stated, real in re.findall(_SHORTER, log)
            ):
                raise ValueError(TRUNCATED)
            if sound.format == "MP3":
                file.seek(0)
                data = file.read(MAX_BYTES)
                if not re.search(rb"\0{4}(Xing|Info)", data):
                    # The length is libsndfile's guess, at which it stops even if there is more.
                    file = io.BytesIO(data)
                    length = len(soundfile.read(file, out=self.allocate(length, sound.channels))[0])
                    if length == sound.frames and file.tell() < 0.95 * len(data):
                        raise ValueError("its bit rate varies, and no header gives its length")
            return length, sound.samplerate

    @property
    def form(self) -> tuple:
        """The rate and the channels that come out."""
        return self.field.sample_rate or self.header[1], self.field.shape[1:]

    def __len__(self) -> int:
        length, rate = self.header
        return (length * self.form[0] + rate // 2) // rate

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, step = part.indices(len(self))
        old, new = self.header[1], self.form[0]
        if old == new:
            return self._read(start, stop)[::step]
        # Each second is resampled by itself, as soxr's rounding depends on where it starts.
        period = old // math.gcd(old, new)  # after which the samples of both rates coincide
        margin = period * math.ceil(_FILTER * max(old / new, 1) / period)
        first, offset = divmod(start, new)
        seconds = math.ceil(stop / new) - first
        out = self.allocate(seconds * new, *self.field.shape[1:])
        samples = self._read(first * old - margin, (first + seconds) * old + margin)
        for i in range(seconds):
            lead = margin if first + i else 0
            second = soxr.resample(samples[i * old :][margin - lead : old + 2 * margin], old, new)
            out[i * new :][:new] = second[lead * new // old :][:new]
        return out[offset : offset + stop - start : step]

    def _read(self, start: int, stop: int) -> np.ndarray:
        """The file's own samples, with silence beyond its ends."""
        out = self.allocate(stop - start, *self.field.shape[1:])
        first, last, channels = max(start, 0), min(stop, self.header[0]), math.prod(out.shape[1:])
        with self.opened() as file, self._open(file) as sound:
            if 1 < channels != sound.channels > 1:
                raise self.place.error(
                    f"it has {sound.channels} channels, not {channels}. Pass channels=1."
                )
            offset = sound.seek(_exact_seek(sound, first)) if sound.seekable() else 0
            sound.seekable = lambda: False  # or soundfile seeks again after reading, which is slow
            samples = sound.read(out=self.allocate(last - offset, sound.channels))[first - offset :]
            if len(samples) < last - first:
                raise ValueError(TRUNCATED)
            if channels < sound.channels:
                samples = samples.mean(1, keepdims=True)
        out.reshape(-1, channels)[first - start : last - start] = samples
        return out


def _exact_seek(sound: Any, start: int) -> int:
    """The last place up to `start` from which decoding gives the samples of the whole."""
    if sound.subtype == "VORBIS":
        return max(0, min(start, sound.frames - _VORBIS_PAGE))
    return 0 if sound.format in ("MP3", "OGG") else start
