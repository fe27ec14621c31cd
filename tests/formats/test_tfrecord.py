"""TFRecord framing, against a bit-by-bit CRC."""

import gzip
import struct
import zlib

import numpy as np
import pytest

from jaxdata import DataError
from jaxdata._io import plain
from jaxdata._io.slices import Slices
from jaxdata._sources.records import tfrecord
from jaxdata._sources.records.tfrecord import FrameScan, first_damaged, frame

PAYLOADS = [b"", b"a", b"\0" * 5, bytes(range(256)), b"last"]
DATA = b"".join(map(frame, PAYLOADS))
EDGES = np.cumsum([0] + [len(payload) + 16 for payload in PAYLOADS])


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def test_a_frame_is_length_checksum_payload_checksum():
    for payload in PAYLOADS:
        length = struct.pack("<Q", len(payload))
        assert frame(payload) == length + masked_crc(length) + payload + masked_crc(payload)


def test_records_hold_their_payloads():
    assert Slices.of(PAYLOADS).tolist() == PAYLOADS
    assert Slices.of(PAYLOADS).take(np.array([4, 0, 4])).tolist() == [b"last", b"", b"last"]
    assert len(Slices.of([])) == 0


def frames_in(buffer, edges):
    return Slices(buffer, edges[:-1], edges[1:])


def test_the_bulk_check_names_the_frame_of_every_flipped_bit():
    assert first_damaged(frames_in(np.frombuffer(DATA, np.uint8).copy(), EDGES)) is None
    for bit in range(8 * len(DATA)):
        buffer = np.frombuffer(DATA, np.uint8).copy()
        buffer[bit // 8] ^= 1 << bit % 8
        assert first_damaged(frames_in(buffer, EDGES)) == EDGES.searchsorted(bit // 8, "right") - 1


def test_the_same_damage_to_two_frames_does_not_cancel():
    buffer = np.frombuffer(frame(b"same") * 2, np.uint8).copy()
    buffer[[13, 33]] ^= 1
    assert first_damaged(frames_in(buffer, np.array([0, 20, 40]))) == 0


@pytest.mark.parametrize("step", [12, 13, 17, 100, 1000])
@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        (None, DATA),
        ("zlib", zlib.compress(DATA)),
        ("gz", gzip.compress(DATA, mtime=0)),
        ("gz", gzip.compress(DATA[:40], mtime=0) + gzip.compress(DATA[40:], mtime=0)),
    ],
    ids=["plain", "zlib", "gzip", "joined"],
)
def test_frames_are_found_however_the_bytes_arrive(monkeypatch, kind, stored, step):
    monkeypatch.setattr(tfrecord, "_SCAN_BYTES", step)
    assert tfrecord.compression(stored) == kind
    chunks = [stored[i : i + step] for i in range(0, len(stored), step)]
    file = plain.as_file(plain.inflate(chunks, kind) if kind else chunks)
    assert FrameScan()(file, "f")["edges"].tolist() == EDGES.tolist()


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_length_that_looks_like_a_compressed_signature_is_plain(length):
    assert tfrecord.compression(frame(bytes(length))) is None


def test_a_record_above_the_limit_is_not_written(monkeypatch):
    monkeypatch.setattr(tfrecord, "MAX_RECORD_BYTES", 4)
    with pytest.raises(ValueError, match="above the limit"):
        frame(b"12345")


def test_inflation_stops_at_the_size_limit(monkeypatch):
    monkeypatch.setattr(plain, "FREE_BYTES", len(DATA) - 1)
    monkeypatch.setattr(plain, "MAX_RATIO", 0)
    with pytest.raises(DataError, match="f, record 0 .*inflates past the limit"):
        FrameScan()(plain.as_file(plain.inflate([gzip.compress(DATA)], "gz")), "f")
