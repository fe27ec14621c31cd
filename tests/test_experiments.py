"""Each experiment's quick run must learn something, not merely finish."""

import ast
import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._images.codec import encode_png

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "experiments"


def quick(name, *flags):
    return runpy.run_path(str(FOLDER / f"{name}.py"))["main"](["--quick", *flags])


def test_iris_is_learnt_and_logistic_regression_equals_scikit_learn():
    result = quick("iris")
    assert result["accuracy"] > 0.88 and result["coefficient_gap"] < 1e-3


def test_cnn_reads_digits():
    assert quick("cnn")["accuracy"] > 0.85


def test_density_models_beat_uniform_pixels():
    result = quick("density")
    assert 0 < result["nats"] < 0.7 * 64 * math.log(2) and 0 < result["bits_per_dimension"] < 8


def test_weights_and_balanced_batches_raise_the_rare_recall():
    recall = {name: result["recall"] for name, result in quick("imbalanced").items()}
    assert min(recall["class weights"], recall["balanced batches"]) > recall["plain"] + 0.2


def test_lstm_beats_the_mean():
    result = quick("lstm")
    assert result["rmse"] < 0.4 * result["baseline"]


def test_a_small_gpt_beats_the_frequencies_of_bytes():
    result = quick("gpt")
    assert result["perplexity"] < 0.85 * result["unigram"]


def test_adapters_learn_chats_and_preferences_and_their_export_loads(tmp_path):
    result = quick("finetune", "--out", str(tmp_path))
    assert result["sft_after"] < 0.8 * result["sft_before"]
    assert result["dpo_before"] == pytest.approx(math.log(2), abs=1e-4)
    assert result["dpo_after"] < result["dpo_before"]
    again = runpy.run_path(str(FOLDER / "finetune.py"))["load"]
    (tuned, *_), (base, *_) = (again(str(tmp_path / name)) for name in ("model", "tiny"))
    for name, adapted in [("q_proj", True), ("k_proj", False)]:
        kernels = [getattr(model.layers[0], name).kernel[...] for model in (tuned, base)]
        assert np.array_equal(*kernels) != adapted


def test_a_run_finds_its_bad_document_and_anneals_without_a_repeat(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    result = quick("annealing")
    assert result["found"] == result["planted"] and result["spike"] not in result["steps"]
    assert result["repeats"] == 0 and result["code"][1] < result["code"][0]


def test_a_bucketed_classifier_tells_packages_by_their_docstrings():
    result = quick("text_classifier")
    assert result["accuracy"] > result["baseline"] + 0.25


def test_a_cloned_policy_beats_the_mean_action():
    result = quick("behaviour_cloning")
    assert result["error"] < 0.3 * result["baseline"]


def test_imagenet_style_records_are_learnt():
    assert quick("imagenet_records")["accuracy"] > 0.7


def test_keywords_are_recognised_in_new_voices():
    assert quick("keywords")["accuracy"] > 0.7


def test_pose_beats_a_constant_answer():
    assert quick("pose_records")["degrees"] < 10


def test_a_u_net_finds_shapes_by_mean_iou():
    result = quick("segmentation")
    assert result["miou"] > result["baseline"] + 0.2


def test_a_new_head_is_learnt_on_pretrained_features():
    assert quick("transfer")["accuracy"] > 0.4


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_scripts_use_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        # A TFDS builder's own methods start with an underscore.
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            assert not node.attr.startswith("_") or node.attr.endswith("__")
        if isinstance(node, ast.ImportFrom):
            assert "._" not in node.module


def test_records_labelled_from_zero_lose_no_class(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (6, 20, 20, 3), np.uint8)
    rows = {"image/encoded": [encode_png(p) for p in pictures], "image/class/label": [0, 1, 2] * 2}
    for name in ("train", "validation"):
        jd.write_tfrecords(jd.from_arrays(rows), tmp_path / name)
    with pytest.raises(SystemExit, match="--first-label 0"):
        quick("imagenet_records", "--folder", str(tmp_path))


def test_lstm_names_the_file_with_a_gap(tmp_path):
    for i in range(10):
        (tmp_path / f"{i}.csv").write_text("drive,level\n" + "1,2\n3,4\n" * 10 + "5,\n" * (i == 4))
    with pytest.raises(jd.DataError, match=r"4\.csv: 'level'"):
        quick("lstm", "--files", str(tmp_path))
