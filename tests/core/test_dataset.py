import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

import jaxdata as jd
from tests.core.sources import Counting, numbered

INDICES = [slice(3, 17, 2), slice(None, None, -1), slice(5, 2), [4, -1, 4], np.arange(20) % 3 == 0]


@pytest.mark.parametrize("outer", INDICES)
@pytest.mark.parametrize("inner", [slice(1, None), slice(None, None, -2), slice(0, 0, -1)])
def test_indexing_equals_numpy(outer, inner):
    np.testing.assert_array_equal(
        numbered(20)[outer][inner].column("id"), np.arange(20)[outer][inner]
    )


def test_an_integer_gives_one_example_and_iteration_gives_all():
    ds = numbered(5)
    assert ds[-1] == {"id": 4, "label": 1}
    assert list(ds) == [ds[i] for i in range(5)]
    with pytest.raises(IndexError, match="Row 5 is outside"):
        ds[5]


def test_a_missing_field_lists_near_matches():
    with pytest.raises(ValueError, match="no field 'lable'. Did you mean 'label'"):
        numbered(5).select("lable")


@pytest.mark.parametrize("ds", [numbered(10), jd.Dataset(Counting(10))])
def test_batches_keep_drop_or_pad_the_tail(ds):
    def ids(batches):
        assert len(batches) == len(list(batches))
        return [batch["id"].tolist() for batch in batches]

    assert ids(ds.batches(4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert ids(ds.batches(4, "drop")) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert ids(ds.batches(4, "pad", shard=(1, 2))) == [[2, 3], [6, 7], [9, 9]]
    assert [b["_mask"].sum() for b in ds.batches(4, "pad")] == [4, 4, 2]


def test_class_operations_read_only_their_field_and_the_rows_of_the_view():
    source = Counting(900, classes=9)
    view = jd.Dataset(source)[::2][:100]
    view.where(label=[2, 4]), view.groups("label"), view.split([0.5, 0.5], stratify="label")
    assert {fields for _, fields in source.reads} == {("label",)}
    assert sum(len(rows) for rows, _ in source.reads) == 300


def test_where_takes_ids_names_lists_and_text():
    named = numbered(9).map(
        lambda e: {**e, "word": b"even" if e["id"] % 2 == 0 else b"odd"},
        spec={"label": jd.Field((), np.int64, names=["cat", "dog", "owl", "yak"])},
    )
    assert named.where(label="dog").column("id").tolist() == [1, 4, 7]
    assert named.where({"label": ["cat", 2]}, word="odd").column("id").tolist() == [3, 5]
    with pytest.raises(ValueError, match="Did you mean 'dog'"):
        named.where(label="dgo")
    with pytest.raises(ValueError, match="No row has label = 'yak'"):
        named.where(label=["cat", "yak"])
    assert named.class_weights(weights={"owl": 3, 0: 0.5}).tolist() == [0.5, 1, 3, 1]


@pytest.mark.slow
def test_the_very_next_batch_is_of_the_chosen_class_and_nothing_else_is_read():
    source = Counting(100_000, classes=1000)
    streams = {k: part.stream(8) for k, part in jd.Dataset(source).groups("label").items()}
    source.reads.clear()
    for label in np.random.default_rng(0).permutation(2000) % 1000:
        assert (next(streams[label])["label"] == label).all()
    assert sum(len(rows) for rows, _ in source.reads) == 2000 * 8


@pytest.mark.parametrize("seed", range(5))
def test_stratified_parts_are_disjoint_cover_all_and_keep_each_share(seed):
    labels = np.random.default_rng(seed).zipf(1.5, 997) % 60
    ds = jd.from_arrays({"id": np.arange(997), "label": labels})
    parts = ds.split([0.7, 0.1, 0.2], seed, "label")
    assert sorted(np.concatenate([part.column("id") for part in parts])) == list(range(997))
    for part, share in zip(parts, [0.7, 0.1, 0.2], strict=True):
        counts = np.bincount(part.column("label"), minlength=60)
        assert np.abs(counts - share * np.bincount(labels, minlength=60)).max() < 1
        assert abs(len(part) - share * 997) <= 2


def test_balanced_weights_equal_scikit_learns_and_skip_unlabelled_rows():
    labels = np.array([0] * 50 + [1] * 7 + [2] * 20 + [-1] * 5)
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels[:-5])
    np.testing.assert_allclose(jd.from_arrays({"label": labels}).class_weights(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.split([7, 1, 2]), "must sum to 1"),
        (lambda ds: ds.split([0.99, 0.01]), "empty part"),
        (lambda ds: ds.class_weights(weights={1: -2}), "not negative, got -2"),
        (lambda ds: ds.class_weights(weights={7: 2}), "no 'label' class 7"),
        (lambda ds: ds.where(label=7), "Values present: 0, 1, 2"),
        (lambda ds: ds.pad({"id": 4}), "0 lengths that vary"),
    ],
)
def test_wrong_calls_say_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call(numbered(10))


def test_map_keeps_class_names_through_a_rename_and_checks_every_row():
    spec = {"label": jd.Field((), np.int64, names="abc")}
    renamed = numbered(9).map(lambda e: e, spec=spec).map(lambda e: {"y": e["label"]})
    assert renamed.spec["y"].names == ("a", "b", "c")
    halves = numbered(90).map(lambda e: {"x": 0.5 if e["id"] == 40 else 1})
    with pytest.raises(jd.DataError, match="row 40, field 'x' after map: expected int64"):
        halves.to_arrays()


def test_pad_gives_fixed_shapes_and_true_lengths():
    ds = jd.from_arrays({"t": [[1, 2, 3], [], [4]], "n": [[[1], [2, 3]], [[4, 5, 6], [7]], [[8]]]})
    padded = ds.pad({"t": 4, "n": (2, 3)}).to_arrays()
    assert padded["t"].tolist() == [[1, 2, 3, 0], [0, 0, 0, 0], [4, 0, 0, 0]]
    assert padded["t_length"].tolist() == [3, 0, 1]
    assert padded["n"][0].tolist() == [[1, 0, 0], [2, 3, 0]]
    assert padded["n_length"].tolist() == [[2, 2], [2, 3], [1, 1]]
    assert ds.pad({"t": 2}, truncate=True).column("t_length").tolist() == [2, 0, 1]
    with pytest.raises(jd.DataError, match=r"row 0: 't' has shape \(3,\).*truncate=True"):
        ds.pad({"t": 2}).to_arrays()


def test_a_source_that_breaks_its_spec_is_caught():
    source = Counting(5)
    source.spec = {"id": jd.Field((2,), np.int64)}
    with pytest.raises(jd.DataError, match=r"Counting.read, 'id', row 3: expected int64\[2\]"):
        jd.Dataset(source)[3]


def test_where_does_not_depend_on_the_order_of_its_conditions():
    ds = numbered(9)
    for conditions in ({"id": 4, "label": [1, 2]}, {"label": [1, 2], "id": 4}):
        assert ds.where(conditions).column("id").tolist() == [4]
    with pytest.raises(ValueError, match="no row meets every condition"):
        ds.where(id=4, label=0)


def test_a_pass_that_would_drop_every_row_warns():
    with pytest.warns(UserWarning, match="drops all 5 rows"):
        assert not list(numbered(5).batches(6, "drop"))


def test_names_from_a_file_reach_the_terminal_without_control_characters(tmp_path):
    path = tmp_path / "\x1b]0;title\x07.jsonl"
    path.write_text('{"\\u001b[2Jgröße\\n": [1, 2]}\n{"\\u001b[2Jgröße\\n": [3]}\n')
    ds = jd.from_jsonl(path)
    with pytest.raises(jd.DataError) as caught:
        ds.pad({"\x1b[2Jgröße\n": 1}).to_arrays()
    for text in repr(ds), repr(ds.stream(1)), str(caught.value):
        assert text.isprintable() and r"\x1b[2Jgröße\n" in text
    assert caught.value.path == str(path)
