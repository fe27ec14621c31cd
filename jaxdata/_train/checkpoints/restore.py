"""`save` and `restore`: a model's weights, without the run that made them."""

import collections
import contextlib
import os
from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.checkpoints import folders, snapshot
from jaxdata._train.checkpoints.writer import Writer, wait_for_saves
from jaxdata._train.step import flat
from jaxdata._train.step.ema import PREFIX


def save(model: nnx.Module, checkpoint_dir: str | os.PathLike[str]) -> None:
    """Write the model's weights, batch statistics and class names to a folder, for `restore`.

    A model that `save` wrote there before is replaced, once the new one is whole. On several
    hosts, all must call it.

    Raises:
        ValueError: The folder holds the checkpoints of a `fit`.

    Example:
        >>> from flax import nnx
        >>> model, other = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        >>> jd.save(model, "weights")
        >>> jd.restore(other, "weights")
        >>> np.array_equal(other.kernel[...], model.kernel[...])
        True
    """
    flat.check_model(model)
    state = snapshot.Snapshot(model)
    with contextlib.ExitStack() as held:
        writer = Writer(checkpoint_dir, 1, Placement(None, state.arrays), held)
        if "optimizer" in writer.manifest or (writer.root / folders.MANIFEST).exists():
            raise ValueError(
                f"{writer.root} holds a checkpoint that save would replace or hide. "
                "Pass another folder."
            )
        writer.prepare()
        manifest = state.manifest(classes.class_names(model))
        writer.write(writer.newest + 1, {"model": state.arrays}, manifest)
        writer.wait()


def restore(
    model: nnx.Module,
    checkpoint_dir: str | os.PathLike[str],
    *,
    best: bool = False,
    ema: bool = False,
    part: str | None = None,
) -> None:
    """Load the newest checkpoint's weights and batch statistics into `model`, in place.

    The model may be sharded otherwise than it was in training. It keeps its own random state,
    so a model built without dropout takes the weights of one trained with it. `evaluate` then
    knows the class names that it was trained with.

    Args:
        model: A Flax NNX module, built as the saved one, or its `part`, was.
        checkpoint_dir: The folder that `fit` or `save` wrote to, or one step's folder in it.
        best: Load the checkpoint that `fit(keep_best=)` kept, instead of the newest. If
            validation scored averaged weights, it loads those.
        ema: Load the averaged weights of `fit(ema=)`, which are those that it validated.
        part: The submodule of the saved model to load, such as "generator" or "blocks.0".

    Raises:
        FileNotFoundError: The folder holds no checkpoint.
        ValueError: The checkpoint is of another model. The message names the difference.
        DataError: The checkpoint is damaged.

    Example:
        >>> import optax
        >>> from flax import nnx
        >>> rows = jd.from_arrays({"X": np.eye(2, dtype="float32"), "y": [0, 1]})
        >>> model, fresh = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        >>> result = jd.fit(model, optax.sgd(0.5), rows.stream(2), steps=3, checkpoint_dir="run")
        >>> jd.restore(fresh, "run")
        >>> jd.evaluate(fresh, rows) == jd.evaluate(model, rows)
        True
    """
    flat.check_model(model)
    if not isinstance(part, str | None):
        raise TypeError(f'part must be a name such as "generator" or "blocks.0", got {part!r:.80}.')
    wait_for_saves()
    with folders.without_tensorflow():
        folder = _newest(folders.root_of(checkpoint_dir))
        manifest = folders.read_manifest(folder)
        if best:
            if not manifest.get("best"):
                raise ValueError(
                    f"{folder.parent} has no best checkpoint. Train with keep_best=, or leave "
                    "best= out."
                )
            folder = folders.step_folder(folder.parent, manifest["best"]["step"])
            manifest = folders.read_manifest(folder)
        # A validation's metric was won by the weights that it scored.
        validated = best and manifest["best"]["data"]
        tree = "validated" if validated and "validated" in manifest.get("trees", ()) else "model"
        averaged = _under(PREFIX, manifest.get("optimizer", {})) if ema or validated else {}
        if ema and not averaged:
            raise ValueError(f"{folder} has no averaged weights: it was not trained with ema=.")
        state, prefix = snapshot.Snapshot(model), "" if part is None else f"{part}."
        _check_same_model(folder, manifest, state, prefix)
        folders.verify(folder, manifest)
        trees: dict[str, dict] = collections.defaultdict(dict)
        for name, array in state.arrays.items():
            if prefix + name in averaged:
                trees["optimizer"][PREFIX + prefix + name] = array
            elif name not in state.random:
                trees[tree][prefix + name] = array
        loaded = snapshot.read(folder / "arrays", trees)
    state.update(_under(prefix, loaded.get(tree, {})))
    snapshot.Snapshot(model).update_rounded(_under(PREFIX + prefix, loaded.get("optimizer", {})))
    classes.remember(model, manifest.get("classes", {}))


def _newest(root: Any) -> Any:
    if steps := folders.complete_steps(root):
        return folders.step_folder(root, steps[-1])
    if folders.STEP_FOLDER.fullmatch(root.name) and (root / folders.MANIFEST).exists():
        return root
    raise FileNotFoundError(
        f"There is no checkpoint in {root}. Pass the folder that fit had as checkpoint_dir."
    )


def _check_same_model(
    folder: Any, manifest: Mapping, state: snapshot.Snapshot, prefix: str
) -> None:
    saved = {k: v for k, v in manifest["model"].items() if k not in manifest["random"]}
    wanted = {k: v for k, v in state.describe().items() if k not in state.random}
    found = _under(prefix, saved)
    if found == wanted:
        return
    parts = sorted({name[:i] for name in saved for i, char in enumerate(name) if char == "."})
    fitting = [f"part={part!r}" for part in parts if _under(f"{part}.", saved) == wanted]
    advice = "Build the model as it was in training."
    if saved == wanted:
        advice = "Leave part= out."
    elif fitting:
        advice = f"To load one part, pass {' or '.join(fitting[:3])}."
    difference = snapshot.difference(found, wanted)
    raise ValueError(f"The checkpoint {folder} is of another model: {difference}. {advice}")


def _under(prefix: str, named: Mapping) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)}
