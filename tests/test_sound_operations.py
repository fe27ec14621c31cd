import jax
import numpy as np
import pytest

from jaxdata import preprocess as pp

KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (16000, {}),
        (44100, {"n_fft": 2048, "hop": 441, "mels": 128}),
        (1000, {"n_fft": 64, "hop": 50, "mels": 8}),
    ],
)
def test_log_mel_gives_librosas_values(rate, options):
    from librosa.feature import melspectrogram

    seconds = np.arange(rate // 2 + 7) / rate
    noise = np.random.default_rng(0).uniform(-1, 1, len(seconds))
    sounds = np.stack([noise, 0.5 * np.sin(2 * np.pi * 440 * seconds), 0 * noise], dtype="f4")
    n_fft, hop, mels = ({"n_fft": 400, "hop": 160, "mels": 80} | options).values()
    power = melspectrogram(y=sounds, sr=rate, n_fft=n_fft, hop_length=hop, n_mels=mels)
    got = jax.jit(pp.log_mel(rate, **options))({"X": sounds})["X"]
    np.testing.assert_allclose(got, np.log(power + 1e-6).swapaxes(1, 2), atol=1e-3)


def test_a_padded_sound_keeps_its_frames_and_counts_them():
    sound = np.random.default_rng(0).uniform(-1, 1, (1, 1000)).astype("f4")
    alone = pp.log_mel(16000)({"X": sound})["X"]
    batch = {"audio": np.pad(sound, [(0, 0), (0, 600)]), "audio_length": np.r_[1000]}
    padded = pp.chain(pp.rename({"audio": "X"}), pp.log_mel(16000))(batch)
    assert padded["X_length"].tolist() == [alone.shape[1]]
    np.testing.assert_allclose(padded["X"][:, : alone.shape[1]], alone, atol=1e-4)


def test_log_mel_refuses_integers_channels_and_empty_bands():
    with pytest.raises(ValueError, match="32768"):
        pp.log_mel(16000)({"X": np.zeros((1, 800), np.int16)})
    with pytest.raises(ValueError, match="channels=1"):
        pp.log_mel(16000)({"X": np.zeros((1, 800, 2))})
    with pytest.raises(ValueError, match="Raise n_fft="):
        pp.log_mel(48000)


def test_spec_augment_paints_stripes_of_every_allowed_width_within_a_rows_length():
    x = np.tile(np.arange(50 * 12, dtype="f4").reshape(50, 12), (400, 1, 1))
    op = pp.spec_augment(3, 70, count=1, p=0.1)
    batch = {"X": x, "X_length": np.full(400, 40)}
    assert op(batch)["X"] is x
    got = np.asarray(jax.jit(op)(batch, KEY)["X"])
    painted = got != x
    assert not painted[:, 40:].any()
    assert set(got[painted].tolist()) == {x[0, :40].mean()}
    times, bands = painted[:, :40].all(2), painted[:, :40].all(1)
    assert (painted[:, :40] == times[:, :, None] | bands[:, None]).all()
    assert set(times.sum(1)) == {0, 1, 2, 3, 4} and set(bands.sum(1)) == {0, 1, 2, 3}
    assert times.any(0).all() and bands.any(0).all()


def test_random_apply_changes_a_share_of_the_rows_in_all_their_fields():
    op = pp.random_apply(pp.chain(pp.rescale(2), pp.rescale(3, field="y")), 0.3)
    batch = {"X": np.ones((2000, 2)), "y": np.ones(2000), "name": np.array(["a"] * 2000)}
    got = op(batch, KEY)
    chosen = np.asarray(got["y"] == 3)
    assert abs(chosen.mean() - 0.3) < 0.04
    np.testing.assert_array_equal(got["X"], np.where(chosen[:, None], 2, batch["X"]))
    assert op(batch)["X"] is batch["X"] and got["name"] is batch["name"]


@pytest.mark.parametrize("op", [pp.mixup(2), pp.rescale(field="y"), pp.rename({"y": "label"})])
def test_random_apply_refuses_what_rows_of_one_batch_cannot_differ_in(op):
    with pytest.raises(ValueError, match="shape and dtype"):
        pp.random_apply(op, 0.5)({"X": np.ones((2, 2)), "y": np.array([0, 1])}, KEY)
