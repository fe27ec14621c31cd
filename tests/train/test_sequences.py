"""`next_token`, `token_cross_entropy`, `_count`, buckets and batch transforms in training."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp
from tests.train import job
from tests.train.language import (
    BUCKETS,
    LENGTH,
    TASK,
    Bigram,
    data,
    documents,
    mean_per_token,
    train,
)

pytestmark = pytest.mark.slow

LAYOUTS = {
    "packed": lambda ds, lengths: ds.pack(lengths),
    "right": lambda ds, lengths: ds.pad(lengths),
    "left": lambda ds, lengths: ds.pad(lengths, side="left", value=-1),
}


@pytest.mark.parametrize("mask", [None, "answer"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_pair_within_a_document_is_a_target_once_and_no_other(layout, mask):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, LENGTH + 1, 30)
    texts = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    ds = jd.from_arrays({"tokens": texts, "answer": [text % 3 > 0 for text in texts]})
    if layout == "left":
        ds = ds.map(lambda e: e | {"answer": e["answer"].astype(int)})
    batch = LAYOUTS[layout](ds, {"tokens": LENGTH, "answer": LENGTH}).to_arrays()
    found = jax.jit(pp.next_token(mask=mask))(batch)
    pairs = sorted(zip(*(found[k][found["y"] != -1].tolist() for k in "Xy"), strict=True))
    expected = [p for text in texts for p in itertools.pairwise(text) if not mask or p[1] % 3]
    assert pairs == expected
    assert ("segment_ids" in found) == ("positions" in found) == (layout == "packed")
    assert found["X"].min() == 0


def test_plain_rows_and_a_loss_mask_named_like_padding():
    batch = {"tokens": np.array([[4, 5, 6]], np.uint16), "tokens_mask": np.array([[0, 1, 1]])}
    assert pp.next_token(mask="tokens_mask")(batch)["y"].tolist() == [[5, 6, -1]]
    assert pp.next_token()(batch)["y"].tolist() == [[-1, 6, -1]]


def test_a_mask_that_does_not_line_up_with_the_tokens_is_refused():
    ds = jd.from_arrays({"tokens": [[1, 2, 3], [4, 5]], "answer": [[0, 1], [0, 1]]})
    packed, prepare = ds.pack({"tokens": 6, "answer": 6}), pp.next_token(mask="answer")
    with pytest.raises(ValueError, match="one value for each token"):
        jd.evaluate(Bigram(), packed, preprocess=prepare, loss=losses.token_cross_entropy)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_token_loss_equals_optaxs(smoothing):
    logits = jax.random.normal(jax.random.key(0), (2, 3, 5))
    y = np.array([[4, -1, 0], [-1, -1, -1]])
    loss, metrics = losses.token_cross_entropy(
        lambda x: x, {"X": logits, "y": y}, label_smoothing=smoothing
    )
    each = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(y, 5), smoothing))
    np.testing.assert_allclose(loss, [each[0, ::2].mean(), 0], rtol=1e-5)
    assert metrics["_count"].tolist() == [2, 0]
    with pytest.raises(ValueError, match="holds 5"):
        losses.token_cross_entropy(lambda x: x, {"X": logits, "y": y + 1})


@pytest.mark.parametrize("layout", [*LAYOUTS, "buckets"])
def test_evaluate_gives_the_mean_per_token_in_every_layout(layout):
    ds = data() if layout == "buckets" else LAYOUTS[layout](data(), {"tokens": LENGTH})
    buckets, model = BUCKETS if layout == "buckets" else None, Bigram()
    found = jd.evaluate(model, ds, batch_size=8, buckets=buckets, **TASK)
    assert list(found) == ["loss", "accuracy"]
    assert found["loss"] == pytest.approx(mean_per_token(model, documents()), rel=1e-5)


def test_the_objective_and_the_history_weigh_every_token_the_same():
    texts, model = documents(count=8), Bigram()
    ds, table = (
        jd.from_arrays({"tokens": texts}).pad({"tokens": LENGTH}),
        model.table.embedding[...],
    )
    still = jd.fit(model, optax.sgd(0.0), ds.stream(2), steps=4, progress=False, **TASK)
    assert still.history[0]["loss"] == pytest.approx(mean_per_token(model, texts), rel=1e-5)
    a, b = np.array([pair for text in texts for pair in itertools.pairwise(text)]).T
    gradient = jax.grad(lambda t: -jax.nn.log_softmax(t)[a, b].mean())(table)
    jd.fit(model, optax.sgd(1.0), ds.stream(8), steps=1, progress=False, **TASK)
    np.testing.assert_allclose(model.table.embedding[...], table - gradient, atol=1e-6)


@pytest.mark.filterwarnings("error:.*compiled again")
def test_buckets_compile_once_each_and_resume_bit_for_bit(tmp_path):
    buckets, traced = {"tokens": [2, 4, 6, 8, 9, 10, 12]}, []

    def loss(model, batch, key):
        traced.append(batch["X"].shape[1])
        return losses.token_cross_entropy(model, batch)

    stream = data().stream(4, buckets=buckets)
    train(whole := Bigram(), stream, loss=loss, steps_per_dispatch=4)
    assert sorted(traced) == buckets["tokens"]
    train(Bigram(), stream, steps=9, checkpoint_dir=tmp_path)
    last = train(resumed := Bigram(), stream, checkpoint_dir=tmp_path, validation=data(1)).history[
        -1
    ]
    job.assert_same(job.weights(resumed), job.weights(whole))
    assert last["val_loss"] == pytest.approx(mean_per_token(resumed, documents(1)), rel=1e-5)


def test_a_negative_count_is_refused():
    def loss(model, batch, key):
        return model(batch["tokens"])[:, 0, 0], {"_count": -jnp.ones(4)}

    with pytest.raises(ValueError, match="'_count' holds -1"):
        train(
            Bigram(), data().pad({"tokens": LENGTH}).stream(4), loss=loss, preprocess=None, steps=1
        )


@pytest.mark.parametrize("how", ["pad", "pack"])
def test_the_padding_of_plain_labels_is_not_class_0(how):
    rows = jd.from_arrays({"X": [[1, 2, 3], [1]], "y": [[1, 2, 3], [0]]})
    batch = getattr(rows, how)({"X": 8, "y": 8}).to_arrays()
    _, metrics = jd.losses.token_cross_entropy(lambda x, **_: np.eye(4, dtype="f4")[x], batch)
    assert metrics["_count"].sum() == 4
    assert (metrics["accuracy"] * metrics["_count"]).sum() == pytest.approx(3)


def test_rows_that_a_tokenizer_padded_are_packed_only_with_their_mask():
    rows = jd.from_arrays(
        {"input_ids": np.array([[5, 6, 9]]), "attention_mask": np.array([[1, 1, 0]])}
    ).with_columns(labels=np.array([[5, 6, -100]]))
    with pytest.raises(ValueError, match="attention_mask"):
        rows.pack({"input_ids": 4, "labels": 4})
    batch = rows.pack(dict.fromkeys(rows.spec, 4)).to_arrays()
    assert jd.preprocess.next_token("input_ids")(batch)["y"].tolist() == [[6, -1, -1, -1]]
