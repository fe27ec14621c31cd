"""What one process of a run on several devices does; test_devices.py judges the results.

`python -m tests.train.scenarios FOLDER HOSTS INDEX PORT NAME...`
"""

import collections
import contextlib
import functools
import io
import itertools
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import jaxdata as jd
from jaxdata import preprocess as pp
from jaxdata._train.checkpoints.writer import wait_for_saves
from tests.train import job, language

STEPS = 24


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return "accepted"


def judge(model, **options):
    options["preprocess"] = pp.preprocess_batch
    return jd.evaluate(model, job.data(), **options), jd.predict(model, job.data(), **options)


def plain(folder):
    model, printed = job.Net(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        result = job.train(model, STEPS, progress=True, validation=job.data(13), eval_every=12)
    return {
        "weights": job.weights(model),
        "history": result.history,
        "printed": printed.getvalue(),
        "devices": len(model.last.kernel[...].sharding.device_set),
        "judged": [judge(model), judge(model, batch_size=12)],
    }


def streamed(folder):
    source, model = job.Watched(), job.Net()
    stream = jd.Dataset(source).stream(job.BATCH, seed=1, transform=lambda row, _: row, threads=0)
    stream.get_state()
    source.seen.clear()
    job.train(model, 4, stream=stream)
    return {"weights": job.weights(model), "seen": source.seen}


def iterated(folder):
    model, stream = job.Net(), job.data().stream(job.BATCH, seed=1)
    job.train(model, STEPS, stream=(stream.at(step) for step in range(STEPS)))
    return job.weights(model)


def ended(folder):
    """Iterables that end by themselves, the first host's two steps before the other's."""
    model, stream = job.Net(), job.data().stream(job.BATCH, seed=1)
    seen = []

    def batches():
        for step in range(STEPS + 2 * jax.process_index()):
            seen.append(int(job.whole(model.steps[...])))
            yield stream.at(step)

    result = job.train(model, None, stream=batches(), log_every=100)
    steps = [entry["step"] for entry in result.history]
    return {"weights": job.weights(model), "steps": steps, "seen": seen}


def recipe(folder):
    """Accumulating, averaging, logging and keeping the best, with a resume in the middle."""
    options = {"accumulate": 2, "ema": 0.8, "keep_best": "odd_loss", "loss": None}
    options |= {"checkpoint_dir": folder / "recipe", "log_dir": folder / "logs"}
    options["validation"] = {"val": job.data(13), "odd": job.data(20)[1::2]}
    job.train(job.Net(), STEPS // 2, eval_every=4, **options)
    result = job.train(job.Net(), STEPS, eval_every=4, **options)
    jd.restore(best := job.Net(), folder / "recipe", best=True, ema=True)
    lines = len((folder / "logs" / "history.jsonl").read_text().splitlines())
    weights = {"ema": job.weights(result.ema_model), "best": job.weights(best)}
    return {"history": result.history, "lines": lines, **weights}


def augmented(folder):
    ops = pp.random_resized_crop(4), pp.color_jitter(0.4, 0.4), pp.rand_augment(1)
    ops += pp.random_erasing(value="random"), pp.mixup(3), pp.cutmix(3)
    batch = next(jd.to_device(job.data().select("image", "label").stream(job.BATCH)))
    return jax.tree.map(
        job.whole, jax.jit(pp.chain(pp.preprocess_batch, *ops))(batch, jax.random.key(0))
    )


def _sharded(folder, kind, ambient):
    mesh = jax.make_mesh((2, 2), ("model", "data"), axis_types=(kind, kind))
    split = NamedSharding(mesh, P(None, "model"))
    saved = folder / f"sharded-{kind.name}"

    def build():
        if not ambient:
            with jax.set_mesh(mesh):
                return job.Net(kernel_metadata={"out_sharding": (None, "model")})
        model = job.Net()
        model.first.kernel.set_value(jax.device_put(np.asarray(model.first.kernel[...]), split))
        return model

    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        job.train(build(), STEPS // 2, checkpoint_dir=saved, ema=0.5)
        model, restored = build(), build()
        optimizer = job.train(model, STEPS, checkpoint_dir=saved, ema=0.5).optimizer
        jd.restore(averaged := build(), saved, ema=True)
        jd.restore(restored, saved)
        judged = judge(restored)
    arrays = [model.first.kernel, restored.first.kernel, optimizer.opt_state[0].mu.first.kernel]
    arrays.append(averaged.first.kernel)
    return {
        "weights": job.weights(model),
        "kept": [array[...].sharding == split for array in arrays],
        "judged": [judged],
    }


def sharded_auto(folder):
    return _sharded(folder, AxisType.Auto, ambient=False)


def sharded_explicit(folder):
    return _sharded(folder, AxisType.Explicit, ambient=True)


def fsdp(folder):
    """Rows over two axes, with a scalar metric and a score that differs between hosts."""

    def loss(model, batch, key):
        return jd.losses.cross_entropy(model, batch)[0], {"id": batch["id"].mean()}

    model, mesh = job.Net(), jax.make_mesh((1, 2, 2), ("tensor", "data", "fsdp"))
    scores = iter([1, 2] if jax.process_index() == 0 else [2, 1])
    sets = {"val": job.data(13), "own": lambda _: {"loss": next(scores)}}
    options = {"keep_best": "own_loss", "checkpoint_dir": folder / "fsdp", "eval_every": 3}
    result = job.train(model, 6, mesh=mesh, loss=loss, validation=sets, **options)
    batch = next(jd.to_device(job.data().stream(job.BATCH), sharding=mesh))
    return {
        "id": result.history[-1]["val_id"],
        "piece": batch["id"].addressable_shards[0].data.shape,
        "refused": refusal(lambda: job.train(model, 1, stream=job.data().stream(6), mesh=mesh)),
    }


def phased(folder):
    """A batch that doubles as weighted rows give way to a mixture, resumed within each phase."""
    rows, model = job.data(), job.Net()
    later = jd.mix({"low": rows[:20], "high": rows[20:]}, 16, source="source", damaged="replace")
    stream = rows.stream(8, weights=np.arange(job.ROWS)).then(3, later, skip=1)
    options = {"stream": stream, "loss": None, "checkpoint_dir": folder / "phased"}
    job.train(job.Net(), 2, **options)
    job.train(model, 6, **options)
    sent = itertools.islice(jd.to_device(stream), 6)
    return {
        "weights": job.weights(model),
        "sent": [job.whole(batch["id"]).tolist() for batch in sent],
        "read": [stream.at(step)["id"].tolist() for step in range(6)],
        "later": refusal(
            lambda: job.train(model, 9, stream=later.then(8, rows.stream(6)), loss=None)
        ),
    }


def given_mesh(folder):
    model = job.Net()
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[2:])
    job.train(model, STEPS, mesh=mesh)
    devices = sorted(device.id for device in model.last.kernel[...].sharding.device_set)
    return {"weights": job.weights(model), "devices": devices, "judged": [judge(model)]}


def indivisible(folder):
    mesh = jax.make_mesh((4,), ("data",))
    stream = job.data().stream(6)
    return {
        "fit": refusal(lambda: job.train(job.Net(), 2, stream=stream, loss=None)),
        "to_device": refusal(lambda: jd.to_device(stream, sharding=mesh)),
        "tail": refusal(lambda: jd.to_device(job.data().batches(8), sharding=mesh)),
        "default": job.whole(next(jd.to_device(stream))["id"]),
    }


def transfers(folder):
    mesh = jax.make_mesh((2, 2), ("model", "data"))
    shardings = {
        "default": None,
        "mesh": mesh,
        "both axes": NamedSharding(mesh, P(("data", "model"))),
        "rows and height": NamedSharding(mesh, P("model", "data")),
        "replicated": NamedSharding(mesh, P()),
    }
    found = {}
    for name, sharding in shardings.items():
        stream = job.data().stream(job.BATCH, seed=1)
        for kind, batches in {"stream": stream, "list": [stream.at(0)]}.items():
            batch = next(jd.to_device(batches, sharding=sharding))
            found[name, kind] = {
                "image": job.whole(batch["image"]),
                "piece": batch["image"].addressable_shards[0].data.shape,
                "text": batch["name"].tolist(),
                "held": sorted({int(i) for s in batch["id"].addressable_shards for i in s.data}),
            }
    source = job.Watched()
    dataset = jd.Dataset(source)
    found["pass"] = [job.whole(batch["id"]) for batch in jd.to_device(dataset.batches(8))]
    found["read"] = list(source.seen)
    source.seen.clear()
    list(dataset.batches(8))
    # Any pass first samples a few rows, to size its buffers.
    found["sampled"] = collections.Counter(source.seen) - collections.Counter(range(job.ROWS))
    return found


def disagreements(folder):
    host = jax.process_index()
    stream = job.data().stream(job.BATCH, seed=host)
    own = jax.sharding.Mesh(np.array(jax.local_devices()), ("data",))
    return {
        "apart": refusal(lambda: job.train(job.Net(), 2, mesh=own, checkpoint_dir=folder / "one")),
        "weights": refusal(lambda: job.train(job.Net(seed=host), 2)),
        "stream": refusal(lambda: job.train(job.Net(), 2, stream=stream)),
        "seed": refusal(lambda: job.train(job.Net(), 2, seed=host)),
        "folder": refusal(lambda: job.train(job.Net(), 2, checkpoint_dir=folder / f"own-{host}")),
    }


def stopped(folder):
    """One host's callback says stop; later, the other host alone gets SIGTERM."""
    host = jax.process_index()
    step = job.train(job.Net(), 100, callback=lambda step, _: host == 0 and step >= 8).step

    def terminate(step, metrics):
        if host == 1 and step == 8:
            os.kill(os.getpid(), signal.SIGTERM)

    found = {"step": step, "code": None}
    try:
        job.train(job.Net(), 100, callback=terminate, checkpoint_dir=folder / "terminated")
    except SystemExit as stop:
        found["code"] = stop.code
    for call in range(600):
        found["jax heard it"] = multihost_utils.reached_preemption_sync_point(call)
        if found["jax heard it"]:
            break
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGTERM)  # fatal unless JAX has its handler back
    return found


def cached(folder):
    decoded = []

    def decode(example):
        decoded.append(int(example["id"]))
        return example

    dataset = job.data(500).map(decode).cache(folder / "cache")
    return {"decoded": len(decoded), "ids": dataset.column("id")}


def killed(folder):
    def die(step, metrics):
        wait_for_saves()
        multihost_utils.sync_global_devices("saved")
        if jax.process_index() == 1 and step >= 16:
            os.kill(os.getpid(), signal.SIGKILL)

    optimizer = nnx.Optimizer(model := job.Net(), optax.adam(1e-2), wrt=nnx.Param)
    options = {"checkpoint_dir": folder / "killed", "checkpoint_every": 6, "callback": die}
    job.train(model, STEPS, optimizer=optimizer, **options)


def resumed(folder):
    model, steps = job.Net(seed=5), []
    options = {"checkpoint_dir": folder / "killed", "callback": lambda s, _: steps.append(s)}
    job.train(model, STEPS, **options)
    return {"weights": job.weights(model), "first": steps[0]}


def sequences(folder):
    bucketed = language.data().stream(4, buckets=language.BUCKETS)
    rows = language.data().pad({"tokens": language.LENGTH}).select("tokens")
    regrouped = rows.stream(4, batch_transform=language.regrouped)
    runs = [language.train(language.Bigram(), bucketed, steps=8, validation=language.data(1))]
    runs.append(language.train(language.Bigram(), regrouped, steps=4))
    sent = next(jd.to_device(regrouped))["tokens"]
    return {"history": [entry for run in runs for entry in run.history], "sent": job.whole(sent)}


def killed_packed(folder):
    def die(step, metrics):
        wait_for_saves()
        multihost_utils.sync_global_devices("saved")
        if jax.process_index() == 1 and step >= 16:
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"checkpoint_dir": folder / "packed", "checkpoint_every": 6, "callback": die}
    language.train(
        language.Bigram(), language.packed_mixture(), loss=language.taping_loss, **options
    )


def main(folder, hosts, index, port, *names):
    if int(hosts) > 1:
        # Gloo would listen at whatever address the machine's name has.
        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = gloo
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            int(hosts),
            int(index),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    for name in names:
        try:
            result = globals()[name](Path(folder))
        except Exception:
            result = RuntimeError(traceback.format_exc())
        (Path(folder) / f"{name}-{index}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
