"""What `jaxdata train` keeps beside its checkpoints, so that `jaxdata predict` can use them."""

import json
import math
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata import DataError
from jaxdata._cli.baseline.task import Meaning, Task
from jaxdata._core.errors import listing
from jaxdata._core.fields import Spec
from jaxdata._core.fingerprint import digest

# Version 2 added `training`, `pretrained`, `command` and an input's `crop` and `sample_rate`.
NAME, VERSION = "jaxdata-run.json", 2
MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden": [256, 128]},
    "cnn": {"channels": [32, 64], "hidden": [128], "dropout": 0.25},
    **{f"resnet{depth}": {"depth": depth} for depth in (18, 34, 50, 101)},
}


@dataclass
class Run(Meaning):
    """A model's settings, and the meaning of its input and outputs. Its fields are the file's."""

    model: str
    settings: dict[str, Any]
    input_shape: list
    #: All fields of the source, in order.
    fields: list[str]
    #: The flags that may change when a run is extended.
    training: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = False
    #: For `inspect --step`: the command's arguments, its `folder` and its training `rows`.
    command: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Task, args: Namespace, source: Spec) -> "Run":
        """The run that learns a task with the command's flags."""
        model, image_size = args.model, getattr(args, "image_size", None)
        if (model != "mlp" or args.augment) and not task.image:
            raise ValueError(
                f"--augment or --model {model} needs an image, but the input is "
                f"{listing(task.features)}. Use --model mlp, without --augment."
            )
        image = task.image and task.image | {"size": image_size}
        if image and args.pretrained:
            if image["dtype"] != "uint8":
                raise ValueError(
                    f"--pretrained needs uint8 pixels, but these are {image['dtype']}."
                )
            net = jd.models.ResNet
            image["mean"], image["std"] = np.multiply([net.MEAN, net.STD], 255).tolist()
        is_truth = source[task.label].dtype == bool and task.classes == ["0", "1"]
        return cls(
            task.label,
            ["False", "True"] if is_truth else task.classes,
            task.target_moments,
            image,
            task.encodings,
            model,
            MODELS[model],
            list(task.train.spec[task.input].shape),
            list(source),
            {
                "--steps": args.steps,
                "--learning-rate": args.learning_rate,
                "--class-weights": args.class_weights,
                "--augment": args.augment,
            },
            args.pretrained,
        )

    def new_model(self, seed: int, pretrained: bool = False) -> Any:
        """The model, with random weights or with published ones."""
        from flax import nnx

        outputs, settings = len(self.classes) or 1, {**self.settings, "rngs": nnx.Rngs(seed)}
        # A sound reaches the model as `log_mel`'s frames and bands.
        shape = [1 + self.input_shape[0] // 160, 80] if self.sample_rate else self.input_shape
        if self.model == "mlp":
            return jd.models.MLP(math.prod(shape), outputs, **settings)
        if self.model == "cnn":
            return jd.models.CNN(shape, outputs, **settings)
        build = jd.models.ResNet.pretrained if pretrained else jd.models.ResNet
        return build(classes=outputs, **settings)

    def operations(self, augment: bool = False) -> list[Any]:
        """What is done to `X` before the model. `augment` only acts in training."""
        if self.image is None:
            return []
        pp, size = jd.preprocess, self.input_shape[:2]
        if self.sample_rate:
            masks = [pp.spec_augment()] if augment else []
            return [
                pp.log_mel(self.sample_rate),
                pp.standardize_per_image(),
                *masks,
                pp.reshape((-1, 80, 1)),
            ]
        ops = [pp.standardize(self.image["mean"], self.image["std"])]
        if "resnet" in self.model:  # published means are of colours, and our own of what there is
            ops.insert(0 if self.pretrained else 1, _in_colour)
        if augment:
            ops += [pp.random_resized_crop(size, (0.5, 1)), pp.random_flip()]
        return ops

    def write(self, directory: str, beside_checkpoints: bool) -> None:
        """Write the file. Only `fit` can tell that existing checkpoints are this run's."""
        from jaxdata._train.checkpoints import folders

        fields = {"version": VERSION, **asdict(self)}
        with folders.without_tensorflow():
            root = folders.root_of(directory)
            steps = folders.complete_steps(root)
            if beside_checkpoints or not steps:
                root.mkdir(parents=True, exist_ok=True)
                folders.write_whole(root / NAME, json.dumps(fields | {"digest": digest(fields)}))
            elif (root / NAME).exists():
                self._refuse_another(directory, max(steps))

    def _refuse_another(self, directory: str, step: int) -> None:
        """Raise unless these flags carry on from a checkpoint at this step, or are its own."""
        with suppress(DataError):  # a damaged file is about to be written again
            run, flags = self.read(directory), self._flags()
            saved = {"--steps": step} | run._flags() | run.training
            if step >= self.training["--steps"]:  # nothing would be trained
                flags |= self.training
            for flag, now in flags.items():
                if saved.get(flag, now) != now:
                    raise ValueError(
                        f"{directory} holds a run with {flag} {saved[flag]!r}, not {now!r}. "
                        "Pass another --checkpoint-dir."
                    )

    def _flags(self) -> dict[str, Any]:
        return {
            "--label": self.label,
            "--features": self.features,
            "--model": self.model,
            "--pretrained": self.pretrained,
        }

    @classmethod
    def read(cls, directory: str) -> "Run":
        """The run in a `--checkpoint-dir`, or in the parent of one step's folder."""
        from jaxdata._train.checkpoints import folders

        again = "Run the same jaxdata train command again: it writes the file, and trains no more"
        with folders.without_tensorflow():
            root = folders.root_of(directory)
            root = root.parent if folders.STEP_FOLDER.fullmatch(root.name) else root
            if not folders.complete_steps(root):
                raise FileNotFoundError(
                    f"There is no checkpoint in {root}. RUN is the folder that jaxdata train had "
                    "as --checkpoint-dir."
                )
            path = root / NAME
            if not path.exists():
                raise ValueError(
                    f"{root} has no {NAME}, so its input is unknown: it is from jaxdata 0.1, or "
                    f"from fit. {again} if the run has ended. For fit's, call jaxdata.predict "
                    "or stream.rows."
                )
            data = path.read_bytes()
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(data)
            if fields["version"] > VERSION:
                raise DataError(f"{path} has format version {fields['version']}. Upgrade jaxdata.")
            if fields.pop("digest") == digest(fields):
                del fields["version"]
                return cls(**fields)
        raise DataError(f"{path} is damaged. {again}.", path=str(path))


def _in_colour(batch: dict, key: Any = None) -> dict:
    x = batch["X"].reshape(*batch["X"].shape[:3], -1)
    return batch | {"X": x.repeat(3, -1) if x.shape[-1] == 1 else x}
