import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxdata as jd


def test_training_on_with_other_class_ids_warns():
    def stream(names):
        labels = pd.Series(names, dtype="category")
        return jd.from_arrays({"X": np.ones((len(names), 2), np.float32), "y": labels}).stream(2)

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    jd.fit(model, optax.sgd(0.1), stream(["a", "b", "c"]), steps=1)
    with pytest.warns(UserWarning, match="had other ids"):
        jd.fit(model, optax.sgd(0.1), stream(["a", "c"]), steps=1)
