import pickle
import sys
from pathlib import Path

import av
import fsspec
import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import jaxdata as jd
from tests.media.files import chirp, part_of, samples_of, truncate, write_sound

FORMATS = {
    "wav": {},
    "float.wav": {"subtype": "FLOAT"},
    "gsm.wav": {"subtype": "GSM610"},
    "flac": {},
    "ogg": {},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "mp3": {},
    "aiff": {},
    "au": {},
    "caf": {},
    "w64": {},
}


@pytest.fixture
def words():
    for i in range(8):
        write_sound(f"words/{('no', 'yes')[i % 2]}/{i}.flac", 3000 + 2000 * i, seed=i)
    return "words"


@pytest.fixture
def decoded(monkeypatch):
    """The number of samples in each call to soundfile."""
    counts, read = [], soundfile.SoundFile.read

    def counting(*args, **kwargs):
        counts.append(len(samples := read(*args, **kwargs)))
        return samples

    monkeypatch.setattr(soundfile.SoundFile, "read", counting)
    return counts


@pytest.mark.parametrize("ending", FORMATS)
def test_sounds_and_their_parts_equal_soundfile(ending, capfd):
    path = write_sound(f"a.{ending}", 64000, **FORMATS[ending])
    expected, ds = samples_of(path), jd.from_audio(path, cache=False)
    assert ds.spec["audio"] == jd.Field((None,), "float32", kind="audio", sample_rate=16000)
    assert_array_equal(ds[0]["audio"], expected, strict=True)
    for start in range(0, 63001, 7000):
        part = slice(start, start + 1000)
        assert_array_equal(part_of(ds, "audio", part), expected[part])
    assert not capfd.readouterr().err


@pytest.mark.slow
def test_parts_of_a_long_vorbis_file_are_exact_up_to_its_end():
    with soundfile.SoundFile("a.ogg", "w", 44100, 1) as file:
        for block in np.split(chirp(1_200_000, 44100), 30):
            file.write(block)
    expected, ds = samples_of("a.ogg"), jd.from_audio("a.ogg", cache=False)
    for start in [*range(1, 1_200_000, 31_337), 1_199_000]:
        part = slice(start, start + 500)
        assert_array_equal(part_of(ds, "audio", part), expected[part])


@pytest.mark.parametrize(("old", "new"), [(44100, 16000), (8000, 22050), (11025, 16001)])
def test_resampling_equals_soxr_and_its_parts_equal_the_whole(old, new):
    path = write_sound("a.wav", 3 * old + 77, old)
    ds = jd.from_audio(path, sample_rate=new, cache=False)
    whole = ds[0]["audio"]
    assert_allclose(whole, soxr.resample(samples_of(path), old, new), atol=2e-6)
    for start in (0, new - 10, 2 * new, len(whole) - 500):
        part = slice(start, start + 500)
        assert_array_equal(part_of(ds, "audio", part), whole[part])


def test_channels_are_averaged_kept_or_repeated():
    stereo = samples_of(write_sound("d/a.wav", np.c_[chirp(900), chirp(900)[::-1]]))
    mono = samples_of(write_sound("d/b.wav", 700))
    assert_array_equal(jd.from_audio("d")[0]["audio"], stereo.mean(1))
    both = jd.from_audio("d", channels=2)
    assert_array_equal(both[0]["audio"], stereo)
    assert_array_equal(both[1]["audio"], np.c_[mono, mono])
    assert jd.from_audio("d", channels=2, sample_rate=8000)[0]["audio"].shape == (450, 2)
    with pytest.raises(jd.DataError, match=r"a\.wav: it has 2 channels.*channels=1"):
        jd.from_audio("d", channels=6)[0]


@pytest.mark.slow
def test_mixed_rates_raise_wherever_they_are_met():
    for i in range(200):
        write_sound(f"d/{i:03}.wav", 80, 8000 if i == 1 else 16000)
    with pytest.raises(jd.DataError, match=r"001\.wav.*8000 Hz.*16000 Hz.*sample_rate="):
        jd.from_audio("d/00*")
    assert len(jd.from_audio("d", sample_rate=16000, cache=True).column("audio")[1]) == 160
    with pytest.raises(jd.DataError, match=r"001\.wav.*sample_rate="):
        jd.from_audio("d", cache=False).stream(
            200, transform=jd.audio.random_crop(8), threads=0
        ).at(0)
    with pytest.raises(ValueError, match=r"8000 Hz"):
        jd.concat([jd.from_audio("d/000.wav"), jd.from_audio("d/001.wav")])


@pytest.mark.parametrize("ending", FORMATS)
def test_a_truncated_file_is_named(ending):
    truncate(write_sound(f"a.{ending}", 96000, **FORMATS[ending]))
    with pytest.raises(jd.DataError, match=f"a.{ending}: it can't be read"):
        jd.from_audio(".")[0]


def test_a_wav_file_that_was_written_to_a_pipe_is_whole():
    expected = samples_of(path := write_sound("a.wav"))
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert_array_equal(jd.from_audio(path)[0]["audio"], expected)


def test_an_mp3_file_without_a_length_is_read_whole_or_refused():
    with av.open("constant.mp3", "w", options={"write_xing": "0"}) as file:
        stream = file.add_stream("libmp3lame", 44100, layout="mono")
        frame = av.AudioFrame.from_ndarray(chirp(200_000)[None], "flt", "mono")
        frame.rate = 44100
        file.mux(stream.encode(frame) + stream.encode())
    assert_array_equal(jd.from_audio("constant.mp3")[0]["audio"], samples_of("constant.mp3"))
    data = write_sound("varying.mp3", 200_000, 48000).read_bytes()
    Path("varying.mp3").write_bytes(data[data.index(data[:2], 4) :])
    assert len(samples_of("varying.mp3")) < 190_000
    with pytest.raises(jd.DataError, match=r"varying\.mp3.*bit rate varies"):
        jd.from_audio("varying.mp3")[0]


def test_a_length_past_the_limit_is_refused():
    data = bytearray(write_sound("a.flac").read_bytes())
    data[21] |= 0x0F  # the highest bits of the number of samples
    Path("a.flac").write_bytes(data)
    with pytest.raises(jd.DataError, match=r"a\.flac.*limit of 2 GiB"):
        jd.from_audio("a.flac")[0]


def test_unreadable_files_raise_or_are_left_out_on_request(words):
    Path("words/no/9.wav").write_text("<html>Not found</html>")
    ds = jd.from_audio(words)
    with pytest.raises(jd.DataError, match=r"9\.wav: it can't be read"):
        ds[4]
    with pytest.warns(jd.JaxdataWarning, match="Dropped 1 row"):
        assert len(ds.drop_damaged()) == 8
    Path("words/no/memo.m4a").touch()
    with pytest.raises(jd.DataError, match="skip_unreadable=True"):
        jd.from_audio(words)
    assert len(jd.from_audio(words, skip_unreadable=True)) == 9


def test_labels_lengths_and_splits_decode_nothing(words, decoded):
    ds = jd.from_audio(words, cache=False)
    assert ds.spec["label"].names == ("no", "yes")
    assert ds.where(label="yes").column("file")[0] == "yes/1.flac"
    lengths = ds._view.source.lengths(np.arange(8), ["audio"])["audio"]
    assert sorted(lengths) == list(range(3000, 19000, 2000))
    assert [len(part) for part in ds.split([0.5, 0.5], stratify="label")] == [4, 4]
    assert not decoded


def test_crops_decode_only_what_they_keep(decoded):
    write_sound("a.flac", 160_000)
    ds = jd.from_audio("a.flac")
    ds.map(jd.audio.center_crop(500))[0]
    jd.from_audio("a.flac", cache=False).stream(1, transform=jd.audio.random_crop(500)).at(0)
    assert set(decoded) == {500}


def test_crops_are_padded_and_do_not_depend_on_the_cache(words):
    crop = jd.audio.random_crop(4000)
    plain, cached = (jd.from_audio(words, sample_rate=12000, cache=c) for c in (False, True))
    batch = plain.stream(8, shuffle=False, transform=crop).at(0)
    np.testing.assert_equal(batch, cached.stream(8, shuffle=False, transform=crop).at(0))
    assert batch["audio"].shape == (8, 4000)
    assert_array_equal(batch["audio"][0], np.r_[plain[0]["audio"], np.zeros(1750)])
    centred = plain.map(jd.audio.center_crop(4000))
    assert repr(centred.spec["audio"]) == "float32[4000] audio at 12000 Hz"
    assert_array_equal(centred[1]["audio"], plain[1]["audio"][625:4625])


def test_a_random_crop_reaches_every_start_and_cuts_several_fields_alike():
    rows = jd.from_arrays({"noisy": [np.arange(6)] * 200, "clean": [np.arange(6) + 10] * 200})
    batch = rows.stream(200, transform=jd.audio.random_crop(3, field=["noisy", "clean"])).at(0)
    assert set(batch["noisy"][:, 0]) == {0, 1, 2, 3}
    assert_array_equal(batch["clean"], batch["noisy"] + 10)
    with pytest.raises(ValueError, match="field="):
        rows.map(jd.audio.center_crop(3))
    with pytest.raises(TypeError, match="transform="):
        rows.map(jd.audio.random_crop(3, field="noisy"))


def test_padding_buckets_and_records_take_sounds(words):
    ds = jd.from_audio(words, cache=False)
    first = ds[0]["audio"]
    assert_array_equal(ds.pad({"audio": 2000}, truncate=True)[0]["audio"], first[:2000])
    stream = ds.stream(2, buckets={"audio": [9000, 17000]})
    assert {next(stream)["audio"].shape for _ in range(8)} == {(2, 9000), (2, 17000)}
    jd.write_tfrecords(ds, "out/words")
    assert_array_equal(jd.from_tfrecords("out")[0]["audio"], first)
    assert ds.cache("kept").spec == ds.spec


def test_a_kept_cache_of_crops_is_known_by_their_arguments(words):
    ds = jd.from_audio(words)
    assert ds.map(jd.audio.center_crop(100)).cache("kept")[0]["audio"].shape == (100,)
    assert ds.map(jd.audio.center_crop(100)).cache("kept")._view.is_decoded


def test_a_stream_replaces_a_damaged_sound():
    for i in range(120):
        write_sound(f"d/{i:03}.wav", 80)
    truncate(Path("d/007.wav"))
    crop, ds = jd.audio.random_crop(8), jd.from_audio("d", cache=False)
    files = ds.stream(120, transform=crop, damaged="replace").at(0)["file"]
    assert len(set(files)) == 119 and "007.wav" not in files


def test_metadata_gives_fields_here_and_in_a_store(words):
    files = sorted(path.relative_to(words).as_posix() for path in Path(words).rglob("*.flac"))
    lines = "".join(f"{name},says {name[:2]}\n" for name in files)
    Path(words, "metadata.csv").write_text("file_name,text\n" + lines)
    fsspec.filesystem("memory").put(words, "memory://sounds", recursive=True)
    here, there = jd.from_audio(words), jd.from_audio("memory://sounds", cache=False)
    assert here[0]["text"] == "says no"
    np.testing.assert_equal(pickle.loads(pickle.dumps(there))[5], here[5])


def test_a_file_that_changes_raises(words):
    ds = jd.from_audio(words, cache=False)
    write_sound("words/no/0.flac", 100)
    with pytest.raises(jd.DataError, match=r"0\.flac has changed"):
        ds[0]


def test_the_missing_extra_is_named(words, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    monkeypatch.delitem(sys.modules, "jaxdata._media.sound", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'jaxdata\[audio\]'"):
        jd.from_audio(words)


def test_a_crop_of_padded_sounds_raises_rather_than_give_silence(words):
    ds, crop = jd.from_audio(words), jd.audio.random_crop(500)
    with pytest.raises(ValueError, match="'audio' is already padded.*Call random_crop"):
        ds.pad({"audio": 50000}).stream(2, transform=crop).at(0)
    with pytest.raises(ValueError, match="already padded"):
        ds.stream(2, buckets={"audio": [50000]}, transform=jd.images.chain(crop)).at(0)
    with pytest.raises(ValueError, match="already padded"):
        ds.pad({"audio": 50000}).map(jd.audio.center_crop(500))


@pytest.mark.parametrize("level", [0.0, 0.3])
def test_a_wav_file_whose_header_was_never_finished_raises(level):
    soundfile.write("empty.wav", np.zeros(0), 8000)
    assert len(jd.from_audio("empty.wav")[0]["audio"]) == 0
    soundfile.write("a.wav", np.full(5000, level), 8000)
    Path("a.wav").write_bytes(Path("empty.wav").read_bytes() + Path("a.wav").read_bytes()[44:])
    with pytest.raises(jd.DataError, match="a.wav.*truncated"):
        jd.from_audio("a.wav")[0]
