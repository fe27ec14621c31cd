import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

import jaxdata as jd
from jaxdata import models

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
IMAGES = RNG.random((4, 7, 6, 1), np.float32)


def run(model, x):
    return np.asarray(nnx.jit(lambda model, x: model(x))(model, x))


def windows(x, side, stride=1, fill=0.0):
    pad = (side // 2,) * 2
    x = np.pad(x, ((0, 0), pad, pad, (0, 0)), constant_values=fill)
    return sliding_window_view(x, (side, side), (1, 2))[:, ::stride, ::stride]


def dense(x, linear):
    return x @ np.asarray(linear.kernel[...]) + np.asarray(linear.bias[...])


def test_mlp_flattens_and_equals_the_arithmetic():
    model = models.MLP(42, 3, hidden=(5,), rngs=nnx.Rngs(0))
    expected = dense(dense(IMAGES.reshape(4, 42), model.layers[0].linear).clip(0), model.head)
    np.testing.assert_allclose(run(model, IMAGES), expected, atol=1e-5)


def test_cnn_equals_the_arithmetic_and_keeps_an_odd_edge():
    model = models.CNN((7, 6, 1), 3, channels=(4,), hidden=(), rngs=nnx.Rngs(0))
    kernel = np.asarray(model.convolutions[0].linear.kernel[...])
    x = np.einsum("nhwcij,ijco->nhwo", windows(IMAGES, 3), kernel).clip(0)
    pooled = np.maximum.reduceat(np.maximum.reduceat(x, [0, 2, 4, 6], 1), [0, 2, 4], 2)
    expected = dense(pooled.reshape(4, -1), model.head)
    np.testing.assert_allclose(run(model, IMAGES), expected, atol=1e-5)
    np.testing.assert_allclose(run(model, IMAGES[..., 0]), expected, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: models.MLP(42, 3, hidden=(5,), **options),
        lambda **options: models.CNN((7, 6), 3, channels=(4,), depth=2, hidden=(), **options),
    ],
    ids=["MLP", "CNN"],
)
def test_dropout_and_batch_statistics_act_only_in_training(make):
    model = make(dropout=0.5, batch_norm=True, rngs=nnx.Rngs(0))
    assert not np.allclose(run(model, IMAGES), run(model, IMAGES))
    model.eval()
    np.testing.assert_allclose(run(model, IMAGES)[:1], run(model, IMAGES[:1]), atol=1e-5)


def test_wrong_shapes_and_settings_are_named():
    with pytest.raises(ValueError, match=r"in_features=40.*42 values"):
        models.MLP(40, 3, hidden=(), rngs=nnx.Rngs(0))(IMAGES)
    with pytest.raises(ValueError, match=r"\(6, 7, 1\) images"):
        models.CNN((6, 7, 1), 3, channels=(), hidden=(), rngs=nnx.Rngs(0))(IMAGES)
    with pytest.raises(ValueError, match="image_size="):
        models.CNN((None, None, 3), 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="dropout"):
        models.MLP(42, 3, hidden=(), dropout=1, rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def published():
    import huggingface_hub

    path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    return path, safetensors.numpy.load_file(path)


def numpy_resnet(x, tensors):
    """The network of the paper, straight from the published tensors."""

    def unit(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = np.tensordot(windows(x, kernel.shape[-1], stride), kernel, ((3, 4, 5), (1, 2, 3)))
        x = (x - tensors[f"{norm}.running_mean"]) / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        return x * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]

    x = windows(unit(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((4, 5))
    for at in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        stride = 2 if f"{at}.downsample.0.weight" in tensors else 1
        change = unit(
            unit(x, f"{at}.conv1", f"{at}.bn1", stride).clip(0), f"{at}.conv2", f"{at}.bn2"
        )
        x = x if stride == 1 else unit(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
        x = (x + change).clip(0)
    return x.mean((1, 2)) @ tensors["fc.weight"].T + tensors["fc.bias"]


def test_pretrained_resnet_equals_the_arithmetic_at_an_odd_size(published):
    x = RNG.normal(size=(2, 60, 45, 3)).astype(np.float32)
    model = models.ResNet18.pretrained()
    model.eval()
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(run(model, x), numpy_resnet(x, published[1]), atol=1e-3)


@pytest.mark.slow
def test_pretrained_resnet_50_gives_the_logits_of_timm():
    x = np.sin(np.arange(64 * 64 * 3, dtype="float32") / 7).reshape(1, 64, 64, 3)
    model = models.ResNet.pretrained("timm/resnet50.a1_in1k")
    model.eval()
    of_timm = [-10.64293, -9.21252, -7.80758, -8.35855, -9.84804]  # 1.0.32, every 200th class
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(run(model, x)[0, ::200], of_timm, atol=1e-3)


def test_a_fresh_head_keeps_the_body_and_takes_small_grey_images(published):
    path, tensors = published
    model = models.ResNet18.pretrained(path, classes=3)
    np.testing.assert_array_equal(model.stem.norm.mean[...], tensors["bn1.running_mean"])
    assert run(model, IMAGES).shape == (4, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "count"), [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160)]
)
def test_a_new_resnet_has_the_published_number_of_weights(depth, count):
    model = nnx.eval_shape(lambda: models.ResNet(1000, depth, rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


def test_other_weights_are_refused(published, tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match="No weights"):
        models.ResNet18.pretrained(tmp_path)
    path.write_bytes(b"not tensors")
    with pytest.raises(jd.DataError, match="not a safetensors file"):
        models.ResNet18.pretrained(tmp_path)
    safetensors.numpy.save_file({"conv1.weight": np.zeros((64, 3, 3, 3), np.float32)}, path)
    with pytest.raises(jd.DataError, match=r"'conv1\.weight'"):
        models.ResNet18.pretrained(path)
    safetensors.numpy.save_file({**published[1], "layer1.2.conv1.weight": np.zeros(1)}, path)
    with pytest.raises(jd.DataError, match="another network"):
        models.ResNet18.pretrained(path)
