"""Baseline Flax NNX models. Each maps a batch, channels last, to logits, and ends in `head`."""

import functools
import itertools
import math
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxdata._core.errors import DataError, StrPath, needs_extra, one_of, whole_number
from jaxdata._train.checkpoints import tensors

__all__ = ["CNN", "MLP", "ResNet", "ResNet18"]

_REPOSITORY = re.compile(r"[^./~][^/]*/[^/]+(?<!\.safetensors)")
#: The residual blocks in each stage of a ResNet, by its depth.
_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
#: What timm and torchvision call the parts of a ResNet.
_TORCH_NAMES = {
    "stem.conv": "conv1",
    "stem.norm": "bn1",
    "first.conv": "conv1",
    "first.norm": "bn1",
    "second.conv": "conv2",
    "second.norm": "bn2",
    "third.conv": "conv3",
    "third.norm": "bn3",
    "shortcut.conv": "downsample.0",
    "shortcut.norm": "downsample.1",
    "head": "fc",
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


# The private layers take `**shared`, the `dtype` and `rngs` that every Flax layer gets.


def _norm(features: int, **shared: Any) -> nnx.BatchNorm:
    # Flax's 0.99 leaves the running statistics far behind in a run of a few hundred steps.
    return nnx.BatchNorm(features, momentum=0.9, epsilon=1e-5, **shared)


def _widths(name: str, widths: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(whole_number(name, n) for n in np.atleast_1d(widths).tolist())


class _Layer(nnx.Module):
    """A linear map or a convolution, optional batch normalisation, and ReLU."""

    def __init__(self, kind: type, *sizes: Any, batch_norm: bool, **shared: Any) -> None:
        self.linear = kind(*sizes, use_bias=not batch_norm, **shared)
        self.norm = _norm(sizes[1], **shared) if batch_norm else None

    def __call__(self, x: Array) -> Array:
        x = self.linear(x)
        return nnx.relu(x if self.norm is None else self.norm(x))


class _Classifier(nnx.Module):
    """A model that ends in dense `layers`, `dropout` and a `head`."""

    def _add_dense_layers(
        self, widths: Sequence[int], classes: int, dropout: float, batch_norm: bool, **shared: Any
    ) -> None:
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
        self.layers = nnx.List(
            _Layer(nnx.Linear, *sizes, batch_norm=batch_norm, **shared)
            for sizes in pairwise(widths)
        )
        self.dropout = nnx.Dropout(dropout, rngs=shared["rngs"]) if dropout else None
        self.head = _head(widths[-1], classes, **shared)


def _head(features: int, classes: int, **shared: Any) -> nnx.Linear:
    return nnx.Linear(features, whole_number("classes", classes), **shared)


class MLP(_Classifier):
    """Dense layers with ReLU, on flattened examples.

    Args:
        in_features: Values in one example.
        classes: Outputs.
        hidden: The width of each hidden layer; `()` gives a linear model.
        dropout: The share of each hidden layer dropped in training.
        batch_norm: Whether to normalise before each ReLU.
        dtype: What to compute in, such as `jnp.bfloat16`. The weights stay float32.
        rngs: For the initial weights and dropout.

    Example:
        >>> from flax import nnx
        >>> model = jd.models.MLP(8 * 8, 10, hidden=[16], rngs=nnx.Rngs(0))
        >>> model(np.zeros((5, 8, 8))).shape
        (5, 10)
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        hidden: Sequence[int] = (256, 128),
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = whole_number("in_features", in_features)
        widths = (self.in_features, *_widths("hidden", hidden))
        self._add_dense_layers(widths, classes, dropout, batch_norm, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Logits `[batch, classes]`."""
        if math.prod(x.shape[1:]) != self.in_features:
            raise ValueError(
                f"This MLP has in_features={self.in_features}, but a batch of shape {x.shape} "
                f"has {math.prod(x.shape[1:])} values per example."
            )
        x = x.reshape(-1, self.in_features)
        for layer in self.layers:
            x = layer(x) if self.dropout is None else self.dropout(layer(x))
        return self.head(x)


def _halve(x: Array) -> Array:
    """2x2 max pooling that keeps an odd edge. A pooling window's gradient is slow on a CPU."""
    rows, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), constant_values=-jnp.inf)
    return x.reshape(rows, (height + 1) // 2, 2, (width + 1) // 2, 2, channels).max((2, 4))


class CNN(_Classifier):
    """Stages of 3x3 convolutions with ReLU, each ending in 2x2 max pooling, then dense layers.

    Args:
        image_shape: `(height, width, channels)`, or `(height, width)` for grey images.
        classes: Outputs.
        channels: The width of each stage.
        depth: Convolutions in a stage.
        hidden: The width of each dense layer before the head.
        dropout: The share dropped, in training, before each dense layer and the head.
        batch_norm: Whether to normalise before each ReLU.
        dtype: What to compute in, such as `jnp.bfloat16`. The weights stay float32.
        rngs: For the initial weights and dropout.

    Example:
        >>> from flax import nnx
        >>> model = jd.models.CNN((8, 8, 1), 10, channels=[4], hidden=[], rngs=nnx.Rngs(0))
        >>> model(np.zeros((5, 8, 8, 1))).shape
        (5, 10)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        classes: int,
        *,
        channels: Sequence[int] = (32, 64),
        depth: int = 1,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        if np.ndim(image_shape) != 1 or len(image_shape) not in (2, 3) or None in image_shape:
            raise ValueError(
                f"image_shape must be a fixed (height, width, channels), got {image_shape!r}. "
                "Give images of varying size an image_size= when loading."
            )
        self.image_shape = (*_widths("image_shape", image_shape), 1)[:3]
        self.depth = whole_number("depth", depth)
        height, width, features = self.image_shape
        self.convolutions: nnx.List = nnx.List()
        for wide in _widths("channels", channels):
            for _ in range(self.depth):
                layer = _Layer(
                    nnx.Conv, features, wide, (3, 3), batch_norm=batch_norm, dtype=dtype, rngs=rngs
                )
                self.convolutions.append(layer)
                features = wide
            height, width = (height + 1) // 2, (width + 1) // 2
        widths = (height * width * features, *_widths("hidden", hidden))
        self._add_dense_layers(widths, classes, dropout, batch_norm, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Logits `[batch, classes]`."""
        if self.image_shape not in (x.shape[1:], (*x.shape[1:], 1)):
            raise ValueError(
                f"This CNN takes batches of {self.image_shape} images, got shape {x.shape}."
            )
        x = x.reshape(-1, *self.image_shape)
        for count, layer in enumerate(self.convolutions, 1):
            x = layer(x) if count % self.depth else _halve(layer(x))
        x = x.reshape(len(x), -1)
        for layer in (*self.layers, self.head):
            x = layer(x if self.dropout is None else self.dropout(x))
        return x


class _ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int, **shared: Any) -> None:
        # "SAME" pads unevenly at stride 2, which published weights don't expect.
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (side, side),
            stride,
            padding=side // 2,
            use_bias=False,
            kernel_init=nnx.initializers.variance_scaling(2.0, "fan_out", "normal"),
            **shared,
        )
        self.norm = _norm(outputs, **shared)

    def __call__(self, x: Array) -> Array:
        side = self.conv.kernel_size[0]
        if min(x.shape[1:3]) >= side:
            return self.norm(self.conv(x))
        # XLA's CPU convolution is some 60 times slower on an input smaller than its kernel, as in
        # the last stage for images up to 64x64. This is the same sum as one matrix product.
        _, height, width, _ = x.shape
        x = jnp.pad(x, ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))
        offsets, step = itertools.product(range(side), repeat=2), self.conv.strides
        patches = [x[:, i : i + height : step, j : j + width : step] for i, j in offsets]
        kernel = self.conv.kernel[...].reshape(-1, self.conv.out_features)
        x, dtype = jnp.concatenate(patches, axis=-1), self.conv.dtype
        return self.norm(jnp.asarray(x, dtype) @ jnp.asarray(kernel, dtype))


class _Residual(nnx.Module):
    """Two 3x3 convolutions; or if it is wider at its end, one between two of 1x1."""

    def __init__(self, inputs: int, width: int, outputs: int, stride: int, **shared: Any) -> None:
        unit: Any = functools.partial(_ConvNorm, **shared)
        if width == outputs:
            self.first, self.second = unit(inputs, width, 3, stride), unit(width, width, 3, 1)
        else:
            self.first, self.second = unit(inputs, width, 1, 1), unit(width, width, 3, stride)
        self.third = unit(width, outputs, 1, 1) if width != outputs else None
        self.shortcut = unit(inputs, outputs, 1, stride) if inputs != outputs else None

    def __call__(self, x: Array) -> Array:
        change = self.second(nnx.relu(self.first(x)))
        if self.third:
            change = self.third(nnx.relu(change))
        return nnx.relu(change + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    """The residual network of He et al. (2015), for colour or grey images of any size.

    As in timm and torchvision, a bottleneck's stride is on its 3x3 convolution.

    Args:
        classes: Outputs.
        depth: 18, 34, 50 or 101.
        dtype: What to compute in, such as `jnp.bfloat16`. The weights stay float32.
        rngs: For the initial weights.

    Attributes:
        MEAN: ImageNet's channel means on a scale of 0 to 1, for `preprocess.standardize`.
        STD: ImageNet's channel deviations.

    Example:
        >>> from flax import nnx
        >>> def logits(images):
        ...     return jd.models.ResNet(10, depth=34, rngs=nnx.Rngs(0))(images)
        >>> nnx.eval_shape(logits, np.zeros((5, 64, 64, 3))).shape  # traced, to skip the work
        (5, 10)
    """

    MEAN = (0.485, 0.456, 0.406)
    STD = (0.229, 0.224, 0.225)

    def __init__(self, classes: int, depth: int = 18, *, dtype: Any = None, rngs: nnx.Rngs) -> None:
        one_of("depth", depth, list(_STAGES))
        self.stem = _ConvNorm(3, 64, 7, 2, dtype=dtype, rngs=rngs)
        self.blocks: nnx.List = nnx.List()
        inputs = 64
        for stage, index in _blocks(depth):
            width, stride = 64 << stage, 2 if stage and not index else 1
            outputs = width if depth < 50 else 4 * width
            self.blocks.append(_Residual(inputs, width, outputs, stride, dtype=dtype, rngs=rngs))
            inputs = outputs
        self.head = _head(inputs, classes, dtype=dtype, rngs=rngs)

    def features(self, x: Array) -> Array:
        """The head's input: `[batch, 512]`, or from depth 50 `[batch, 2048]`.

        Example:
            >>> model = jd.models.ResNet.pretrained()  # doctest: +SKIP
            >>> model.features(np.zeros((5, 224, 224, 3))).shape  # doctest: +SKIP
            (5, 512)
        """
        if x.ndim != 4 or x.shape[-1] not in (1, 3):
            raise ValueError(f"A ResNet takes [batch, height, width, 1 or 3], got {x.shape}.")
        x = nnx.relu(self.stem(jnp.repeat(x, 3, axis=-1) if x.shape[-1] == 1 else x))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return x.mean((1, 2))

    def __call__(self, x: Array) -> Array:
        """Logits `[batch, classes]`."""
        return self.head(self.features(x))

    @classmethod
    def pretrained(
        cls,
        source: StrPath | None = None,
        *,
        depth: int | None = None,
        classes: int | None = None,
        dtype: Any = None,
        rngs: nnx.Rngs | None = None,
    ) -> Self:
        """A network with published weights. Downloads need `pip install 'jaxdata[pretrained]'`.

        Like any new Flax model it is in training mode; call `model.eval()` before using it by hand.

        Weights of another architecture raise `DataError`. On six photographs at three sizes,
        ResNet-18's logits were within 6e-5 of those of timm 1.0.32 on a CPU. That was checked once,
        since PyTorch is no dependency; the tests compare with a NumPy implementation.

        Args:
            source: A Hugging Face repository, a safetensors file, or a folder that has one, with
                timm's and torchvision's tensor names. By default `timm/resnet<depth>.a1_in1k`.
            depth: By default that of `source`, or 18.
            classes: Outputs of a fresh head; by default the published head is kept.
            dtype: What to compute in, such as `jnp.bfloat16`. The weights stay float32.
            rngs: For the fresh head.

        Example:
            >>> model = jd.models.ResNet.pretrained(depth=50, classes=2)  # doctest: +SKIP
        """
        source = source or f"timm/resnet{depth or 18}.a1_in1k"
        stored = dict(tensors.read(_weight_files(source), {}))
        found = 1 + sum("conv" in name for name in stored)
        depth = depth or (found if found in _STAGES and not issubclass(cls, ResNet18) else 18)
        # A subclass need not take these.
        options = {k: v for k, v in {"dtype": dtype, "depth": depth}.items() if v not in (None, 18)}
        outputs = len(stored.get("fc.bias", [0]))
        model = nnx.eval_shape(lambda: cls(outputs, **options, rngs=nnx.Rngs(0)))
        published = classes is None or nnx.Not(nnx.PathContains("head"))
        weights = nnx.to_flat_state(nnx.state(model, published))
        names = {f"blocks.{i}.": f"layer{s + 1}.{b}." for i, (s, b) in enumerate(_blocks(depth))}
        for keys, variable in sorted(weights, key=lambda pair: "stem" not in pair[0]):
            name = ".".join(map(str, keys))
            for ours, theirs in (names | _TORCH_NAMES).items():
                name = name.replace(ours, theirs)
            array = stored.pop(name, np.empty(0))
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
            if array.shape != variable.shape:
                raise DataError(
                    f"{source}: {name!r} is missing or has another shape. Expected the weights "
                    f"of a plain ResNet-{depth}, named as in timm or torchvision."
                )
            variable.set_raw_value(jnp.asarray(array, jnp.float32))
        if classes is not None:
            rngs = nnx.Rngs(0) if rngs is None else rngs
            model.head = _head(model.head.in_features, classes, dtype=dtype, rngs=rngs)
        # A ResNet-34 has every tensor of a ResNet-18, and more.
        if extra := [n for n in stored if not n.startswith("fc.") and "num_batches" not in n]:
            raise DataError(
                f"{source}: a ResNet-{depth} has no {min(extra)!r}; this is another network."
            )
        return model


class ResNet18(ResNet):
    """`ResNet` of depth 18.

    Example:
        >>> from flax import nnx
        >>> len(nnx.eval_shape(lambda: jd.models.ResNet18(10, rngs=nnx.Rngs(0))).blocks)
        8
    """

    def __init__(self, classes: int, *, dtype: Any = None, rngs: nnx.Rngs) -> None:
        super().__init__(classes, dtype=dtype, rngs=rngs)


def _blocks(depth: int) -> list[tuple[int, int]]:
    """The stage of each block, and its index there."""
    return [(stage, i) for stage, count in enumerate(_STAGES[depth]) for i in range(count)]


def _weight_files(source: StrPath) -> list[Path]:
    if isinstance(source, str) and _REPOSITORY.fullmatch(source) and not os.path.exists(source):
        with needs_extra("pretrained"):
            import huggingface_hub
        source = huggingface_hub.hf_hub_download(source, "model.safetensors")
    if files := tensors.find(source):
        return files
    raise FileNotFoundError(
        f"No weights at {source}. Give a safetensors file, or a Hugging Face name such as "
        "'timm/resnet18.a1_in1k'."
    )
