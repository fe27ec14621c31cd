import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdata as jd
from jaxdata import preprocess as pp
from tests.train.toys import Net, arrays, assert_same, data, jitter, linear, row_losses


@pytest.mark.parametrize("batch_size", [7, 256])
def test_each_labelled_row_counts_once_and_weights_are_ignored(batch_size):
    model, rows = linear(), arrays()
    rows["y"][[0, 20, 48]] = -1
    per_row, logits = row_losses(model, rows)
    labelled = rows["y"] >= 0
    weigh = pp.class_weight([1.0, 5.0, 9.0])
    with pytest.warns(UserWarning, match="Scored 47 of 50 rows"):
        got = jd.evaluate(model, jd.from_arrays(rows), preprocess=weigh, batch_size=batch_size)
    assert list(got) == ["loss", "accuracy"]
    assert got["accuracy"] == (logits.argmax(1) == rows["y"]).sum() / 47
    assert got["loss"] == pytest.approx(per_row[labelled].mean(), rel=1e-5)


def test_sums_are_taken_in_float64():
    values = np.array([2.0**24] + [1.0] * 99, np.float32)
    got = jd.evaluate(linear(), jd.from_arrays({"v": values}), loss=lambda m, b, k: b["v"])
    assert got == {"loss": (2**24 + 99) / 100}


@pytest.mark.slow
def test_evaluation_has_no_dropout_or_noise_and_leaves_the_model_alone():
    model, resting = Net(), Net()
    resting.eval()
    logits = jd.predict(model, data(), preprocess=jitter, batch_size=16)
    np.testing.assert_allclose(logits, resting(arrays()["X"]), atol=1e-5)
    got = jd.evaluate(model, data(), preprocess=jitter)
    assert got["accuracy"] == (logits.argmax(1) == arrays()["y"]).mean()
    assert_same(model, Net())
    assert model.drop.deterministic is False


def test_a_random_loss_gets_a_fixed_key():
    def loss(model, batch, key):
        return jax.random.uniform(key, batch["y"].shape)

    assert jd.evaluate(linear(), data(), loss=loss) == jd.evaluate(linear(), data(), loss=loss)


def test_predict_keeps_the_structure_of_the_output_and_needs_no_label():
    class Two(nnx.Module):
        def __call__(self, x):
            return {"twice": 2 * x, "top": jnp.argmax(x, 1)}

    x = arrays()["X"]
    got = jd.predict(Two(), jd.from_arrays({"X": x, "name": ["a"] * 50}), batch_size=16)
    np.testing.assert_array_equal(got["twice"], 2 * x)
    np.testing.assert_array_equal(got["top"], x.argmax(1))


def test_a_label_outside_the_classes_names_the_field():
    labels = arrays()["y"]
    labels[30] = 7
    rows = jd.from_arrays({"X": arrays()["X"], "kind": labels})
    with pytest.raises(ValueError, match=r"rows 24 to 31.*7.*'kind'"):
        jd.evaluate(linear(), rows, preprocess=pp.rename({"kind": "y"}), batch_size=8)


def test_what_cannot_be_evaluated_is_refused():
    with pytest.raises(ValueError, match="every label is -1"):
        jd.evaluate(linear(), data(y=np.full(50, -1)))
    with pytest.raises(ValueError, match="empty dataset"):
        jd.predict(linear(), data()[:0])
    with pytest.raises(TypeError, match="not its stream"):
        jd.evaluate(linear(), data().stream(8))
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        jd.evaluate(linear(), data(), batch_size=0)
    with pytest.raises(ValueError, match="calls the model on 'X'"):
        jd.predict(linear(), data().select("y"))


def test_the_loss_sees_which_rows_are_padding():
    def minus_batch_mean(model, batch, key):
        return batch["v"] - batch["v"].mean(where=batch["_mask"])

    rows = jd.from_arrays({"v": np.arange(11, dtype=np.float32)})
    for preprocess in (None, lambda batch, key: {"v": 2 * batch["v"]}):
        options = {"loss": minus_batch_mean, "batch_size": 8, "preprocess": preprocess}
        assert jd.evaluate(linear(), rows, **options) == {"loss": 0}


def test_each_batch_gets_other_noise():
    def loss(model, batch, key):
        return jax.random.uniform(key, batch["y"].shape)

    draws = [jax.random.uniform(jax.random.key(i), (8,)) for i in range(3)]
    got = jd.evaluate(linear(), data(20), loss=loss, batch_size=8)
    assert got["loss"] == pytest.approx(np.concatenate(draws)[:20].mean())


class Running(nnx.Module):
    """Sums the embeddings so far, within each segment if it is given them."""

    def __init__(self):
        self.table = nnx.Embed(8, 8, rngs=nnx.Rngs(0))

    def __call__(self, x, segment_ids=None, positions=None):
        segments = jnp.ones_like(x) if segment_ids is None else segment_ids
        return jnp.tril(segments[:, :, None] == segments[:, None]).astype(float) @ self.table(x)


@pytest.mark.slow
def test_packed_documents_are_predicted_and_scored_as_if_each_were_alone():
    model, texts = Running(), [[1, 2, 3], [4, 5], [6, 7, 1, 2, 3]]
    packed = jd.from_arrays({"tokens": texts}).pack({"tokens": 5})
    alone = {tuple(text): model(jnp.array([text]))[0] for text in texts}
    found = jd.predict(model, packed, preprocess=pp.next_token())
    for row, logits in zip(packed, found, strict=True):
        for segment in set(row["tokens_segment_ids"]):
            here = row["tokens_segment_ids"] == segment
            np.testing.assert_allclose(logits[here], alone[tuple(row["tokens"][here])], atol=1e-5)
    each = [-jax.nn.log_softmax(x)[i, t] for k, x in alone.items() for i, t in enumerate(k[1:])]
    scores = jd.evaluate(model, packed, preprocess=pp.next_token())
    assert scores["loss"] == pytest.approx(np.mean(each), rel=1e-5)
