"""Tar shards, against the `webdataset` package."""

import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
import webdataset as wds
from PIL import Image

import jaxdata as jd
from jaxdata._core.errors import FileAccessError
from jaxdata._io import files
from tests.sources import test_remote
from tests.sources.test_remote import batches, forget_downloads, upload

server, proxy, url = test_remote.server, test_remote.proxy, test_remote.url


def write(path, members, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=format) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data or b"")
            member.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(data or b""))
    return path


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def picture(pixels):
    return saved(Image.fromarray(pixels).save, format="png")


@pytest.mark.slow
@pytest.mark.parametrize("seed, suffix", [(0, "tar"), (1, "tar.gz")])
def test_values_are_those_of_webdataset(tmp_path, seed, suffix):
    rng, paths = np.random.default_rng(seed), [f"{tmp_path}/s-{i:02}.{suffix}" for i in (9, 10)]
    for path in paths:
        with wds.TarWriter(path) as writer:
            for i in range(15):
                writer.write({
                    "__key__": f"v1.0/{'é' * rng.integers(90)}{i}",
                    "png": rng.integers(256, size=(6, 5, 3), dtype=np.uint8),
                    "left.JPG": saved(Image.new("L", (8, 8), 9 * i).save, format="jpeg"),
                    "cls": int(rng.integers(1000)),
                    "txt": "字\r\n" * rng.integers(400),
                    "json": {"i": i},
                    "npy": rng.random((rng.integers(1, 4), 2), np.float32),
                    "npz": {"a": rng.integers(9, size=3), "b": np.array(i / 2)},
                    "pyd": {"pickled": i},
                })  # fmt: skip
    raw = list(wds.WebDataset(paths, shardshuffle=False))
    decoded = wds.WebDataset(paths, shardshuffle=False).decode("rgb8")
    expected = [
        {name: sample[name] for name in ("png", "left.jpg", "cls", "txt", "npy")}
        | {f"npz/{name}": array for name, array in sample["npz"].items()}
        | {"key": sample["__key__"], "json": stored["json"].decode(), "pyd": stored["pyd"]}
        for sample, stored in zip(decoded, raw, strict=True)
    ]
    order = rng.integers(30, size=50)
    for cache in (False, True):
        ds = jd.from_webdataset(tmp_path / f"s-{{09..10}}.{suffix}", cache=cache)
        np.testing.assert_equal(list(ds[order]), [expected[i] for i in order])
    assert len(pickle.dumps(jd.from_webdataset(paths, cache=False))) < 4000
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(ds))), expected)
    np.testing.assert_equal(
        list(jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "r"))), expected
    )
    assert "<img" in ds._repr_html_()


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_folders_clutter_and_long_names(tmp_path, format):
    deep = "d" * 90 + "/" + "k" * 60
    members = {"a.b": None, "./._1.cls": b"fork", "README": b"", "./1.cls": b"07\n"}
    path = write(tmp_path / "a.tar", members | {f"{deep}.cls": b"-1"}, format)
    assert list(jd.from_webdataset(path)) == [{"key": "./1", "cls": 7}, {"key": deep, "cls": -1}]


def test_sizes_depths_and_declared_fields(tmp_path):
    depth = np.array([[300, 65535]], np.uint16)
    members = {}
    for i, name in enumerate([b"dog", b"0"]):
        grey = picture(np.full((4 + i, 4), 50 * i, np.uint8))
        members |= {f"{i}.png": grey, f"{i}.z.png": picture(depth), f"{i}.cls": name}
    path = write(tmp_path / "a.tar", members)
    spec = {"cls": jd.Field((), "int64", names=["cat", "dog"])}
    ds = jd.from_webdataset(path, spec=spec)
    assert ds.column("cls").tolist() == [1, 0] and (ds[0]["z.png"][..., 0] == depth).all()
    with pytest.raises(jd.DataError, match="image_size="):
        next(ds.stream(2))
    cropped = next(ds.stream(2, transform=jd.images.center_crop(2, field="png")))
    assert cropped["png"].shape == (2, 2, 2, 3)
    with pytest.raises(jd.DataError, match="seems to be a mask"):
        jd.from_webdataset(path, fields=["png"], image_size=3)
    spec = {"png": jd.Field((None, None, 3), "uint8", kind="image")}
    resized = jd.from_webdataset(path, spec=spec, fields=["png"], image_size=3).to_arrays()
    np.testing.assert_equal(resized, {"png": [np.full((3, 3, 3), v) for v in (0, 50)]})
    raw = jd.from_webdataset(path, fields="png", spec={"png": jd.Field((), bytes)})
    assert raw[1] == {"png": members["1.png"]}


@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_lacking_member_raises_unless_it_has_a_default(tmp_path):
    members = {"a.cls": b"1", "a.txt": b"x", "b.txt": b"y", "c.txt": b"", "c.cls": b"3"}
    ds = jd.from_webdataset(path := write(tmp_path / "0.tar", members))
    with pytest.raises(jd.DataError, match=r"0.tar, sample 1 \('b'\): .*no member 'cls'") as caught:
        ds.to_arrays()
    assert (caught.value.path, caught.value.record) == (str(path), 1)
    assert ds.drop_damaged().column("key").tolist() == ["a", "c"]
    write(tmp_path / "1.tar", {"d.txt": b"z"})
    ds = jd.from_webdataset(tmp_path)
    with pytest.raises(jd.DataError, match="1.tar, sample 0 .*no member 'cls'"):
        ds[3]
    spec = {"cls": jd.Field((), "int64", default=-1), "txt": jd.Field((), str, default="?")}
    write(tmp_path / "2.tar", {"e.cls": b"5"})
    assert jd.from_webdataset(tmp_path, spec=spec).column("cls").tolist() == [1, -1, 3, -1, 5]
    assert [*jd.from_webdataset(tmp_path, spec=spec).column("txt")] == ["x", "y", "", "z", "?"]


def test_a_colour_image_outside_a_grey_sample_is_not_turned_grey(tmp_path):
    members = {f"{i}.png": picture(np.full((2, 2), 300, np.uint16)) for i in range(100)}
    members["1.png"] = picture(np.full((2, 2, 3), [9, 0, 0], np.uint8))
    ds = jd.from_webdataset(write(tmp_path / "0.tar", members), cache=False)
    with pytest.raises(jd.DataError, match="sample 1 .*3 channels.*spec="):
        ds[1]


def test_a_default_is_a_value_of_its_field(tmp_path):
    members = {"a.cls": b"0", "a.npy": saved(np.save, [4, 5]), "a.bin": b"x", "b.txt": b""}
    path = write(tmp_path / "0.tar", members)
    spec = {
        "cls": jd.Field((), "int64", names=["cat", "dog"], default="dog"),
        "npy": jd.Field((None,), "int64", default=7),
        "bin": jd.Field((), bytes, default="none"),
    }
    row = jd.from_webdataset(path, spec=spec, fields=[*spec])[1]
    assert (row["cls"], row["npy"].tolist(), row["bin"]) == (1, [7], b"none")
    with pytest.raises(ValueError, match="default of 'cls', 0.5, is no value of int64"):
        jd.from_webdataset(path, spec={"cls": jd.Field((), "int64", default=0.5)})


@pytest.mark.parametrize("extension, good, bad, message", [
    ("cls", b"1", b"one", "not a number"),
    ("cls", b"1", b"", "not a number"),
    ("txt", b"a", b"\xff", "not UTF-8"),
    ("png", picture(np.zeros((2, 2), np.uint8)), b"\x89PNG", "Replace or remove"),
    ("npy", saved(np.save, [1]), saved(np.save, np.array([{}], object)), "pickled objects"),
    ("npz", saved(np.savez, a=[1]), saved(np.savez, a=[1])[:-9], "NumPy can't read"),
], ids=lambda value: value if isinstance(value, str) else "")  # fmt: skip
def test_a_bad_member_is_named(tmp_path, extension, good, bad, message):
    path = write(tmp_path / "a.tar", {f"a.{extension}": good, f"b.{extension}": bad})
    with pytest.raises(jd.DataError, match=rf"a.tar, sample 1 \('b'\), member .*{message}"):
        jd.from_webdataset(path).to_arrays()


def header(size, kind):
    member = tarfile.TarInfo("huge.bin")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("damage, message", [
    (lambda data: data[:3072], "sample 2 .*stops short"),
    (lambda data: data[:2700], "sample 2 .*stops short"),
    (lambda data: data[:2050] + b"?" + data[2051:], "sample 1 .*no valid header at byte 2048"),
    (lambda data: data[:2048] + bytes(512) + data[2560:], "data follows the end marker"),
    (lambda data: data + data, "joined with cat"),
    (lambda data: data[:1024] + data, "comes twice"),
    (lambda data: gzip.compress(data)[:-12], "compressed data breaks off"),
    (lambda data: b"<html>" * 100, "not a tar archive"),
    (lambda data: header(2**40, tarfile.REGTYPE), "limit of 1,024 MiB"),
    (lambda data: header(2**29, tarfile.XHDTYPE), "limit of 1 MiB"),
])  # fmt: skip
def test_a_damaged_archive_is_refused_on_opening(tmp_path, damage, message):
    path = write(tmp_path / "a.tar", {f"{i}.txt": b"text" * 99 for i in range(5)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jd.DataError, match=message) as caught:
        jd.from_webdataset(path)
    assert caught.value.path == str(path)


def test_a_state_resumes_on_the_same_members_and_no_others(tmp_path):
    members = {
        f"{i}.{e}": b"%5000d" % i if e == "bin" else b"1" for i in range(9) for e in ("bin", "cls")
    }

    def stream(name, changes, format=tarfile.PAX_FORMAT):
        return jd.from_webdataset(write(tmp_path / name, members | changes, format)).stream(4)

    first, second = stream("a", {}), stream("b", {}, tarfile.GNU_FORMAT)
    next(first)
    second.set_state(first.get_state())
    np.testing.assert_equal(next(second), next(first))
    for name, changes in {"c": {"5.cls": b"2"}, "d": {"5.bin": b"%5000d" % 6}}.items():
        with pytest.raises(ValueError, match="data|files"):
            stream(name, changes).set_state(first.get_state())


@pytest.mark.slow
def test_a_bucket_gives_the_local_batches_in_few_requests(tmp_path, url, proxy):
    (folder := tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for shard in range(2):
        names = [f"{shard}-{i}.{e}" for i in range(256) for e in ("bin", "cls")]
        members = {n: rng.bytes(900) if "bin" in n else b"%d" % rng.integers(9) for n in names}
        write(folder / f"{shard}.tar", members)
    text = b"".join(b'{"n": %d}\n' % n for n in range(512))
    (folder / "a.jsonl").write_bytes(text)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(text))
    upload(folder, url)
    for read, pattern in (jd.from_jsonl, "*.jsonl*"), (jd.from_webdataset, "{0..1}.tar"):
        blocks = jd.Blocks(64, 2)
        expected = batches(read(folder / pattern), 16, shuffle=blocks)
        np.testing.assert_equal(batches(read(f"{url}/{pattern}"), 16, shuffle=blocks), expected)
        forget_downloads()
        proxy.reset()
        ds = pickle.loads(pickle.dumps(read(f"{url}/{pattern}", cache=False)))
        np.testing.assert_equal(batches(ds, 16, shuffle=blocks), expected)
        assert 0 < proxy.requests < 40
    files.put(folder / "1.tar", f"{url}/0.tar")
    with pytest.raises(FileAccessError, match="0.tar has changed"):
        ds[3]
    with pytest.raises(FileAccessError, match="2.tar does not exist"):
        jd.from_webdataset(f"{url}/{{1..2}}.tar")


def test_a_hard_link_is_refused_rather_than_lost(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.txt").hardlink_to(tmp_path / "a.txt")
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for name in ("a.txt", "b.txt"):
            archive.add(tmp_path / name, name)
    with pytest.raises(jd.DataError, match=r"b\.txt.*hard-dereference"):
        jd.from_webdataset(tmp_path / "0.tar")


def test_members_that_lie_apart_are_joined_and_a_repeated_key_is_another_sample(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for i, name in enumerate(["a.cls", "b.cls", "a.txt", "b.txt", "a.cls", "a.txt"]):
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % i))
    rows = [tuple(row.values()) for row in jd.from_webdataset(tmp_path)]
    assert rows == [("a", 0, "2"), ("b", 1, "3"), ("a", 4, "5")]


def test_pictures_of_several_formats_are_one_field(tmp_path):
    pixels = np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3)
    formats = zip(["ppm", "png", "bmp"], map(Image.fromarray, pixels), strict=True)
    members = {f"{form}.{form}": saved(image.save, format=form) for form, image in formats}
    ds = jd.from_webdataset(write(tmp_path / "a.tar", members))
    np.testing.assert_equal(ds.to_arrays(), {"key": ["ppm", "png", "bmp"], "bmp": pixels})


def test_dots_in_keys_are_refused_unless_the_fields_are_named(tmp_path):
    path = write(tmp_path / "a.tar", {f"{pet}.{i}.txt": b"x" for pet in "ab" for i in range(4)})
    with pytest.raises(jd.DataError, match="first dot.*fields="):
        jd.from_webdataset(path)
    assert len(jd.from_webdataset(path, fields=["3.txt"])) == 2
