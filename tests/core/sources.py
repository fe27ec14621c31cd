"""Made-up sources whose rows are their own row numbers."""

import threading
import time

import numpy as np

import jaxdata as jd


def numbered(n, classes=3):
    return jd.from_arrays({"id": np.arange(n), "label": np.arange(n) % classes})


class Counting:
    """Records what is read, and on which threads. A delay makes it worth reading ahead."""

    spec = {"id": jd.Field((), np.int64), "label": jd.Field((), np.int64)}

    def __init__(self, n, classes=3, delay=0.0, broken=None):
        self.n, self.classes, self.delay, self.broken = n, classes, delay, broken
        self.reads, self.threads = [], set()

    def __len__(self):
        return self.n

    def read(self, indices, fields):
        self.reads.append((indices, tuple(fields)))
        self.threads.add(threading.current_thread().name)
        time.sleep(self.delay)
        if self.broken is not None and self.broken in indices:
            raise OSError(f"row {self.broken} is broken")
        return {"id": indices, "label": indices % self.classes}


def take(stream, steps, field="id"):
    return np.stack([next(stream)[field] for _ in range(steps)])


def workers_after_settling(before):
    """Our threads that go on running, apart from those of other tests' streams."""
    workers = [t for t in threading.enumerate() if t.name == "jaxdata" and t not in before]
    for thread in workers:
        thread.join(10)
    return [thread for thread in workers if thread.is_alive()]
