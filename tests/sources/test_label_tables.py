import json

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd


@pytest.fixture
def load(tmp_path):
    """Loads three images, with a table written beside them."""

    def load(text=None, name="labels.csv", images=("a.png", "b c.png", "d.png"), **options):
        for image in images:
            (tmp_path / image).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2)).save(tmp_path / image)
        if text is not None:
            (tmp_path / name).write_text(text)
        return jd.from_images(tmp_path, **options)

    return load


def labels(ds):
    return ds.spec["label"].names, ds.column("label").tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "d.png red oak\nb c.png elm\na.png  red oak\n"),
        ("labels.csv", "image label\nd.png red oak\nb c.png elm\na.png red oak\n"),
        ("labels.csv", "file,elm,red oak\na,0,1\nb c,1,0\nd,0.0,1.0\n"),
        ("labels.csv", '"","f","tree"\n"1","a","red oak"\n"2","b c","elm"\n"3","d","red oak"\n'),
        ("metadata.csv", "file_name,by,label\na.png,x,red oak\nb c.png,y,elm\nd.png,z,red oak\n"),
    ],
)
def test_each_kind_of_table_gives_the_same_classes(load, name, text, caplog):
    assert labels(load(text, name)) == (("elm", "red oak"), [1, 0, 1])
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "file,tags\na,sky sea\nb c,\nd,sea\n",
        "file,tags\na,sea|sky\nb c,\nd,sea\n",
        "file,tags\na,\"['sky', 'sea']\"\nb c,[]\nd,['sea']\n",
        "file,tag\na,sky\na,sea\nb c,\nd,sea\n",
        "file,sea,sky\na,1,1\nb c,0,0\nd,1,0\n",
    ],
)
def test_tags_become_multi_hot_when_asked_for(load, text):
    assert labels(load(text, label_type="multi")) == (("sea", "sky"), [[1, 1], [0, 0], [1, 0]])
    reordered = load(label_type="multi", classes=["sky", "sun", "sea"])
    assert reordered.column("label").tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("rows", ["x,y\na,1,1\nb c,0,1\nd,1,0", "tag\na,x\na,y\nb c,x\nd,y"])
def test_an_image_in_several_classes_asks_for_multi(load, rows):
    with pytest.raises(jd.DataError, match="label_type='multi'"):
        load(f"file,{rows}\n")


def test_a_mapping_may_hold_tags_or_numbers(load):
    tags = {"a": [2, 0], "b c": [], "d": {1}}
    assert labels(load(labels=tags, label_type="multi"))[1] == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    some = load(labels={"a": 0.125, "d": np.nan}, label_type="number", unlabelled="drop")
    assert labels(some) == (None, [0.125])


def test_numeric_targets_keep_their_values(load):
    ds = load("id;kg;cm\na;2,5;10\nb c;-1;20\nd;1,125;30\n", label_type="number", columns=(0, "kg"))
    assert ds.column("label").tolist() == [2.5, -1, 1.125]
    both = load(label_type="number", columns=("id", ["kg", "cm"]))
    assert both[2]["label"].tolist() == [1.125, 30]
    with pytest.raises(jd.DataError, match="label_type='number'"):
        load(columns=(0, 1))


def test_a_label_that_could_be_thousands_is_refused(load):
    with pytest.raises(jd.DataError, match="line 2: the label '1,000' .* two readings") as raised:
        load("id;label\na;1,000\nb c;2,000\nd;1,000\n")
    assert raised.value.record == 2 and "decimal=" not in str(raised.value)
    assert labels(load(classes=["1,000", "2,000"]))[1] == [0, 1, 0]


def test_a_table_may_name_a_subset(load):
    with pytest.raises(jd.DataError, match="unlabelled='drop'"):
        load("id,label\nd,4\na,1\n")
    ds = load(unlabelled="drop")
    assert (ds.column("file").tolist(), labels(ds)[1]) == (["a.png", "d.png"], [1, 4])


@pytest.mark.parametrize(
    ("text", "images", "said"),
    [
        (None, ["all/x/a.png", "all/y/d.png"], "all: all images fall into one class.*this folder"),
        ("id,label\na,x|y\nd,z\n", ["a.png", "d.png"], "looks like a list.*label_type='multi'"),
        (None, ["red_oak/a.png", "Red Oak/d.png"], "looks like 'Red Oak'"),
    ],
)
def test_doubtful_classes_are_refused(load, text, images, said):
    with pytest.raises(jd.DataError, match=said):
        load(text, images=images)


def test_one_folder_of_images_loads_unless_a_table_lies_beside_it(load):
    assert labels(load(images=["all/a.png"])) == (("all",), [0])
    with pytest.raises(jd.DataError, match="labels='train.csv'"):
        load("id,label\na,x\n", "train.csv", ["all/a.png"])
    assert labels(load(images=[], labels="train.csv")) == (("x",), [0])


def test_metadata_jsonl_gives_classes_tags_and_numbers(load):
    rows = [
        {"file_name": "d.png", "label": "up", "tags": ["x, y", "z"], "at": [1, 2.5]},
        {"file_name": "a.png", "label": "down", "tags": [], "at": [3, 4]},
        {"file_name": "b c.png", "label": "up", "tags": ["z"], "at": [5, 6]},
    ]
    text = "\n".join(map(json.dumps, rows))
    assert labels(load(text, "metadata.jsonl")) == (("down", "up"), [0, 1, 1])
    tagged = load(columns=("file_name", "tags"), label_type="multi")
    assert labels(tagged) == (("x, y", "z"), [[0, 0], [0, 1], [1, 1]])
    points = load(columns=("file_name", "at"), label_type="number")
    assert labels(points)[1] == [[3, 4], [5, 6], [1, 2.5]]


@pytest.mark.parametrize("name", ["days.jsonl", "DAYS.JSONL"])
def test_json_labels_that_look_like_dates_stay_as_written(load, name):
    days = {"a": "2024-01-31", "b c": "2024-02-01", "d": "2024-01-31"}
    text = "\n".join(json.dumps({"id": key, "day": day}) for key, day in days.items())
    assert labels(load(text, name, labels=name)) == (("2024-01-31", "2024-02-01"), [0, 1, 0])


def test_a_bad_line_of_json_labels_is_named(load):
    with pytest.raises(jd.DataError, match="line 3: .* is not JSON"):
        load('{"id": "a", "label": "x"}\n\n{"id": \n', "t.jsonl", labels="t.jsonl")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", '{"file_name": "a.png", "text": "a label on a jar"}'),
        ("metadata.csv", "class,description\noak,a tree\n"),
    ],
)
def test_metadata_that_labels_no_image_gives_no_labels(load, name, text):
    assert "label" not in load(text, name).spec


@pytest.mark.parametrize("text", ["file_name,text\nx/a.png,A\n", "file_name,label\na,1\nd,0\n"])
def test_class_folders_stand_beside_metadata_that_does_not_contradict_them(load, text, caplog):
    assert labels(load(text, "metadata.csv", ["x/a.png", "y/d.png"])) == (("x", "y"), [0, 1])
    assert not caplog.text


@pytest.mark.parametrize("dtype", [int, float, bool])
@pytest.mark.parametrize("classes", [None, ("oak", "elm", "ash")])
def test_multi_hot_vectors_in_a_mapping_are_not_read_as_tags(load, dtype, classes):
    hot = np.array([[0, 1, 1], [1, 0, 0], [0, 0, 0]], dtype)
    mapping = dict(zip(["a", "b c", "d"], hot, strict=True))
    ds = load(labels=mapping, label_type="multi", classes=classes)
    assert labels(ds) == (classes or ("0", "1", "2"), hot.tolist())


def test_a_mapping_gives_several_numbers_per_image(load):
    points = {"d": (5, 6.125), "a": [0.5, -2], "b c": np.array([3e-9, 4])}
    ds = load(labels=points, label_type="number")
    assert ds.column("label").tolist() == [[0.5, -2], [3e-9, 4], [5, 6.125]]
    with pytest.raises(ValueError, match=r"labels\['a'\] must hold 2 numbers"):
        load(labels=points | {"a": 1}, label_type="number")
