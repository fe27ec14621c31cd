"""`save` and `restore`: a model's weights, without the run that made them."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxdata._core.errors import StrPath
from jaxdata._device.placement import Placement
from jaxdata._train import classes
from jaxdata._train.checkpoints import folders, snapshot, tensors
from jaxdata._train.checkpoints.matching import Match, Rename, renamed, under
from jaxdata._train.checkpoints.resume import optimizer_difference
from jaxdata._train.checkpoints.writer import Writer, wait_for_saves
from jaxdata._train.step import flat, optimizers
from jaxdata._train.step.ema import PREFIX


def save(
    model: nnx.Module,
    checkpoint_dir: StrPath,
    *,
    only: Any = None,
    rename: Rename | None = None,
) -> None:
    """Write the model's weights, batch statistics and class names, for `restore`.

    A model that `save` wrote there before is replaced, once the new one is whole. On several
    hosts, all must call it.

    Args:
        model: A Flax NNX module.
        checkpoint_dir: A folder, or a local file whose name ends in `.safetensors`.
        only: An NNX filter for the variables to write, such as `nnx.LoRAParam`. Load them with
            `restore(strict=False)`.
        rename: For safetensors: as `restore`'s, from the model's names and layouts to the file's.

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
    state, names = snapshot.Snapshot(model, only is None or only), classes.class_names(model)
    if only is not None and not state.weights:
        raise ValueError(f"only={only!r} selects none of the model's weights.")
    placement = Placement(None, state.arrays)
    if str(checkpoint_dir).endswith(tensors.SUFFIX):
        pairs = ((name, placement.to_host(array)) for name, array in state.weights.items())
        tensors.write(checkpoint_dir, list(renamed(pairs, rename)), names, placement)
        return
    if rename:
        raise ValueError("save takes rename= only with a path that ends in .safetensors.")
    with contextlib.ExitStack() as held:
        writer = Writer(checkpoint_dir, 1, placement, held)
        if "optimizer" in writer.manifest or (writer.root / folders.MANIFEST).exists():
            raise ValueError(
                f"{writer.root} holds a checkpoint that save would replace or hide. "
                "Pass another folder."
            )
        writer.prepare()
        writer.write(writer.newest + 1, {"model": state.arrays}, state.manifest(names))
        writer.wait()


def restore(
    model: nnx.Module,
    checkpoint_dir: StrPath,
    *,
    best: bool = False,
    ema: bool = False,
    part: str | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    optimizer: nnx.Optimizer | None = None,
) -> list[str] | None:
    """Load weights, batch statistics and class names into `model`, in place.

    Arrays take the model's float dtypes and shardings; a model from `nnx.eval_shape` is sharded
    over the mesh of `jax.set_mesh`. It keeps its own random state, so a model without dropout
    takes the weights of one trained with it. After an error, it is as it was.

    It writes nothing, and on several hosts all must call it. Safetensors are read one array at a
    time, and a tied weight loads under any of its names. The model's old arrays are kept until
    everything is read, so build a large model with `nnx.eval_shape`. Such a model gets fixed seeds
    for its random state, but arrays that `strict=False` doesn't fill stay without values.

    Args:
        model: A Flax NNX module, built as the saved one, or its `part`, was.
        checkpoint_dir: The folder that `fit` or `save` wrote to, for its newest checkpoint, or one
            step's folder in it. Or a local safetensors file, or a folder with one or with shards.
        best: Load the checkpoint that `fit(keep_best=)` kept, instead of the newest. If validation
            scored averaged weights, it loads those. For that step's training weights, pass its own
            folder instead.
        ema: Load the averaged weights of `fit(ema=)`, which are those that it validated.
        part: The submodule of the saved model to load, such as "generator" or "blocks.0". A weight
            that several submodules share is stored under the path that sorts first.
        strict: If false, load the arrays that fit, and return the dotted names of the model's
            others. Class names come only with the head.
        rename: `rename(name, array)` gets each stored array in NumPy, and gives its name and
            layout in the model as `(name, array)`, or None to pass over it.
        optimizer: An `nnx.Optimizer` to load the state and the step of `fit`'s into. That carries a
            run on in another folder or in your own loop; the stream is then not compared.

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
    match = Match(model, part)
    if files := tensors.find(checkpoint_dir):
        if best or ema or optimizer:
            raise ValueError("Safetensors hold no run. Leave best=, ema= and optimizer= out.")
        match.take(renamed(tensors.read(files, match.names), rename))
        match.check(checkpoint_dir, strict)
    else:
        with folders.without_tensorflow():
            folder, manifest = _choose(folders.root_of(checkpoint_dir), best)
            folders.verify(folder, manifest)
            _read(match, folder, manifest, _places(folder, manifest, best, ema), rename)
            match.check(folder, strict)
            if optimizer:
                _restore_optimizer(optimizer, folder, manifest)
        match.names = manifest.get("classes", {})
    unfilled = match.apply()
    return None if strict else unfilled


def _choose(root: Any, best: bool) -> tuple[Any, dict]:
    """The folder and the manifest of the newest checkpoint, or of the best."""
    if steps := folders.complete_steps(root):
        folder = folders.step_folder(root, steps[-1])
    elif folders.STEP_FOLDER.fullmatch(root.name) and (root / folders.MANIFEST).exists():
        folder = root
    else:
        raise FileNotFoundError(
            f"There is no checkpoint in {root}. Pass the folder that fit had as checkpoint_dir, or "
            "safetensors on a local disk."
        )
    manifest = folders.read_manifest(folder)
    if not best:
        return folder, manifest
    if not manifest.get("best"):
        raise ValueError(
            f"{folder.parent} has no best checkpoint. Train with keep_best=, or leave best= out."
        )
    folder = folders.step_folder(folder.parent, manifest["best"]["step"])
    return folder, folders.read_manifest(folder)


def _places(folder: Any, manifest: Mapping, best: bool, ema: bool) -> dict[str, tuple[str, str]]:
    """For each weight of the saved model, the tree to read it from and its name there."""
    # A validation's metric was won by the weights that it scored.
    validated = best and manifest["best"]["data"]
    tree = "validated" if validated and "validated" in manifest.get("trees", ()) else "model"
    averaged = under(PREFIX, manifest.get("optimizer", {})) if ema or validated else {}
    if ema and not averaged:
        raise ValueError(f"{folder} has no averaged weights: it was not trained with ema=.")
    return {
        name: ("optimizer", PREFIX + name) if name in averaged else (tree, name)
        for name in manifest["model"]
        if name not in manifest["random"]
    }


def _read(match: Match, folder: Any, manifest: Mapping, places: dict, rename: Any) -> None:
    """Read the arrays that fit, each host its own shards. For `rename`, read each whole."""
    if rename:
        pairs = (
            (name, snapshot.load(folder, manifest, {tree: {key: snapshot.RAW}})[tree][key])
            for name, (tree, key) in places.items()
        )
        match.take(renamed(pairs, rename))
        return
    match.stored = {name: manifest["model"][name] for name in places}
    wanted = {
        name: places[match.prefix + name] for name in match.fitting(match.stored, match.prefix)
    }
    trees: dict[str, dict] = collections.defaultdict(dict)
    for name, (tree, key) in wanted.items():
        trees[tree][key] = match.arrays[name]
    loaded = snapshot.load(folder, manifest, trees)
    match.loaded = {name: loaded[tree][key] for name, (tree, key) in wanted.items()}


def _restore_optimizer(optimizer: Any, folder: Any, manifest: Mapping) -> None:
    if not isinstance(optimizer, nnx.Optimizer) or "optimizer" not in manifest:
        raise ValueError("optimizer= takes an nnx.Optimizer, and a checkpoint that fit wrote.")
    if difference := optimizer_difference(manifest, optimizer):
        raise ValueError(f"The checkpoint {folder} is of another optimizer: {difference}.")
    state = snapshot.Snapshot(optimizer)
    state.update(snapshot.load(folder, manifest, {"optimizer": state.arrays})["optimizer"])
    optimizers.set_batches_seen(optimizer, manifest["step"])
