import gzip
import os
import pickle
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

import jaxdata
from jaxdata._core.errors import FileAccessError

EOS = 50256


def documents(seed, count=60):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(0, EOS, rng.integers(0, 400)).tolist(), EOS] for _ in range(count)]


def rows(ds):
    return [row["tokens"].tolist() for row in ds]


def write_index(path, lengths, firsts, code=8, width=2):
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * width
    path.write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(firsts))
        + np.array(lengths, "<i4").tobytes()
        + offsets.tobytes()
        + np.array(firsts, "<i8").tobytes()
    )


def write_llmc(path, tokens, magic=20240520, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("held", [True, False])
def test_documents_run_across_shards_and_spans_are_their_slices(tmp_path, monkeypatch, seed, held):
    if not held:
        monkeypatch.setattr("jaxdata._sources.tokens.run._MAX_HELD_TOKENS", 0)
    rng, expected = np.random.default_rng(seed), documents(seed)
    expected[-1] = [7, 8]  # no end token
    flat = np.concatenate(expected).astype("<u2")
    cuts = np.sort(rng.integers(0, len(flat), 4 * seed).repeat(2))  # with empty shards
    for i, part in enumerate(np.split(flat, cuts)):
        part.tofile(tmp_path / f"part{i}.bin")
    ds = jaxdata.from_tokens(tmp_path, dtype="uint16", eos=EOS)
    assert rows(ds) == expected
    assert ds.spec == {"tokens": jaxdata.Field((None,), "uint16")}
    view, chosen = ds._view, rng.integers(0, len(ds), 2500)
    lengths = view.lengths()["tokens"]
    assert lengths.tolist() == [*map(len, expected)]
    starts, stops = np.sort(rng.integers(0, lengths[chosen] + 1, (2, 2500)), 0)
    got = view.source.read_spans(chosen, ["tokens"], starts, stops)["tokens"]
    spans = zip(chosen, starts, stops, strict=True)
    assert got.tolist() == [token for row, a, b in spans for token in expected[row][a:b]]


def test_headers_give_the_dtype_and_rows_are_files_without_a_marker(tmp_path):
    write_llmc(tmp_path / "s_0.bin", [5, 128000, 1, 2], 20240801, "<u4")
    np.save(tmp_path / "s_1.npy", np.array([3, 128000, 128000, 4], "uint32"))
    assert rows(jaxdata.from_tokens(tmp_path)) == [[5, 128000, 1, 2], [3, 128000, 128000, 4]]
    ds = jaxdata.from_tokens(tmp_path / "s_{0..1}.*", bos=128000)
    assert rows(ds) == [[5], [128000, 1, 2, 3], [128000], [128000, 4]]
    assert str(ds._view.locate(3)) == f"{tmp_path}/s_1.npy, document 1 (token 2)"


@pytest.mark.parametrize("name", ["m", "m.bin", "m.idx", "m*", ""])
def test_a_megatron_document_holds_its_sequences(tmp_path, name):
    np.arange(10, dtype="<i4").tofile(tmp_path / "m.bin")
    write_index(tmp_path / "m.idx", [2, 3, 1, 4], [0, 2, 2, 3, 4], code=4, width=4)
    assert rows(jaxdata.from_tokens(tmp_path / name)) == [[0, 1, 2, 3, 4], [], [5], [6, 7, 8, 9]]


def test_faults_name_the_file_and_the_fix(tmp_path):
    def refused(name, message, error=jaxdata.DataError, **options):
        with pytest.raises(error, match=message) as caught:
            jaxdata.from_tokens(tmp_path / name, **options)
        assert error is ValueError or caught.value.path.startswith(str(tmp_path))

    (tmp_path / "bare.bin").write_bytes(bytes(6))
    refused("bare.bin", 'dtype="uint16"', ValueError)
    refused("bare.bin", "no whole number", dtype="uint32")
    refused("bare.bin", "occurs nowhere", dtype="uint16", eos=9)
    refused("bare.bin", "occurs nowhere.*read as uint16", dtype="uint16", eos=70000)
    refused("absent.bin", "does not exist", FileAccessError)
    write_llmc(tmp_path / "a0.bin", [1, 2, 3])
    write_llmc(tmp_path / "a1.bin", [1, 2, 3], 20240801, "<u4")
    refused("a?.bin", "a1.bin: its tokens are uint32, but")
    refused("a0.bin", "Leave out dtype", dtype="int32")
    os.truncate(tmp_path / "a0.bin", 1028)
    refused("a0.bin", "promises 3 tokens")
    write_llmc(tmp_path / "quiz.bin", [1], 20240522)
    refused("quiz.bin", "evaluation file")
    write_index(tmp_path / "bare.idx", [2, 2], [0, 1, 2])
    refused("bare", "describes 8 bytes")
    write_index(tmp_path / "bare.idx", [2, 1], [0, 1])
    refused("bare", "do not cover")
    os.truncate(tmp_path / "bare.idx", 40)
    refused("bare", "truncated")


def test_a_state_resumes_on_a_copy_and_not_on_other_tokens(tmp_path):
    def stream(name):
        ds = jaxdata.from_tokens(tmp_path / name, dtype="uint16", eos=EOS)
        return ds.pad({"tokens": 400}).stream(4, seed=1)

    flat = np.concatenate(documents(0, 300)).astype("<u2")
    flat.tofile(tmp_path / "a.bin")
    shutil.copy(tmp_path / "a.bin", tmp_path / "b.bin")
    flat[400] ^= 1  # between the fingerprint's samples
    flat.tofile(tmp_path / "c.bin")
    first, second = stream("a.bin"), stream("b.bin")
    next(first)
    second.set_state(first.get_state())
    np.testing.assert_array_equal(next(second)["tokens"], next(first)["tokens"])
    with pytest.raises(ValueError, match="data|files"):
        stream("c.bin").set_state(first.get_state())


def test_it_pickles_small_and_notices_a_changed_file(tmp_path):
    expected, path = documents(1, 500), tmp_path / "t.bin"
    np.concatenate(expected).astype("<u2").tofile(path)
    ds = jaxdata.from_tokens(path, dtype="uint16", eos=EOS)
    ds[0]["tokens"][:] = 0
    pickled = pickle.dumps(ds)
    assert len(pickled) < 2000
    assert rows(pickle.loads(pickled)) == expected
    os.truncate(path, 10)
    for each in (ds, pickle.loads(pickled)):
        with pytest.raises(FileAccessError, match="has changed"):
            each[499]


def test_ten_billion_tokens_are_never_read_whole(tmp_path):
    count, path = 10**10, tmp_path / "huge.bin"
    with path.open("wb") as file:
        file.seek(2 * (count - 3))
        file.write(np.array([1, 2, 3], "<u2").tobytes())
    tracemalloc.start()
    try:
        whole = jaxdata.from_tokens(path, dtype="uint16")
        view = whole._view
        assert view.fingerprint() and view.source.checksums and "1 row" in repr(whole)
        assert view.lengths()["tokens"].tolist() == [count]
        assert whole[0]["tokens"][-4:].tolist() == [0, 1, 2, 3]
        write_index(tmp_path / "huge.idx", [2 * 10**9] * 4 + [2 * 10**9 - 2, 2], [0, 5, 6])
        assert jaxdata.from_tokens(path)[1]["tokens"].tolist() == [2, 3]
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("written, given", [("<u4", "uint16"), ("<i8", "int32"), ("<u2", "uint32")])
def test_tokens_of_another_width_are_refused(tmp_path, written, given):
    np.concatenate(documents(0))[:4000].astype(written).tofile(tmp_path / "a.bin")
    with pytest.raises(jaxdata.DataError, match=f'dtype="{np.dtype(written).name}"'):
        jaxdata.from_tokens(tmp_path / "a.bin", dtype=given)


def test_a_shard_that_shrinks_under_a_stream_raises_at_once(tmp_path):
    for seed in range(3):
        np.concatenate(documents(seed)).astype("<u2").tofile(tmp_path / f"{seed}.bin")
    packed = jaxdata.from_tokens(tmp_path, dtype="uint16", eos=EOS).pack({"tokens": 512})
    stream = packed.stream(32, threads=0)
    next(stream)
    os.truncate(tmp_path / "1.bin", 0)
    with pytest.raises(FileAccessError, match="1.bin has changed"):
        stream.at(1000)


def test_a_range_of_megatron_prefixes_may_be_compressed(tmp_path):
    for name in ("m0", "m1"):
        (tmp_path / f"{name}.bin").write_bytes(gzip.compress(np.arange(3, dtype="<u2").tobytes()))
        write_index(tmp_path / f"{name}.idx", [2, 1], [0, 1, 2])
    for given in (tmp_path / "m{0..1}", tmp_path / "*.idx", sorted(tmp_path.glob("m*"))):
        assert rows(jaxdata.from_tokens(given, fields="tokens", cache=True)) == [[0, 1], [2]] * 2
