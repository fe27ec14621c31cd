"""The run behind fixtures/v2/checkpoint: `train(Total(), folder, 3)` with format version 2.

It is that of checkpoint_v1.py, on data with class names. Never write those files anew.
"""

import numpy as np
import optax

import jaxdata as jd


def data(names=("low", "high")):
    labels = np.repeat([names.index("low"), names.index("high")], [12, 4])
    rows = jd.from_arrays({"x": np.arange(16, dtype=np.float32), "y": labels})
    return rows.map(dict, spec={"y": jd.Field((), np.int64, names=names)})


def train(model, folder, steps):
    options = {"steps": steps, "log_every": 1, "progress": False, "checkpoint_dir": folder}
    optimizer, stream = optax.sgd(1.0, momentum=0.5), data().stream(2, shuffle=False)
    return jd.fit(
        model, optimizer, stream, loss=lambda m, b, key: -m.total[...] * b["x"], **options
    )
