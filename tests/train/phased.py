"""A run of up to three phases: `python -m tests.train.phased FOLDER PHASES FATAL_STEP`."""

import os
import signal
import sys

import jaxdata as jd
from tests.train import job


def stream(phases):
    rows = job.data()
    low, high = rows[:20], rows[20:]
    plan = low.stream(4, seed=1).then(7, jd.mix({"low": low, "high": high}, 8, weights=[1, 3]))
    return plan.then(15, high.stream(4), skip=2) if phases == 3 else plan


def train(model, phases, **options):
    validation = jd.from_arrays({k: v[50:] for k, v in job.columns(54).items()})
    options |= {"loss": None, "log_every": 3, "validation": validation}
    return job.train(model, 22, stream=stream(phases), **options)


def main(folder, phases, fatal):
    def kill(step, metrics):
        if step >= int(fatal):
            jd.restore(job.Net(), folder)  # which waits for the save that is under way
            os.kill(os.getpid(), signal.SIGKILL)

    train(job.Net(), int(phases), checkpoint_dir=folder, checkpoint_every=2, callback=kill)


if __name__ == "__main__":
    main(*sys.argv[1:])
