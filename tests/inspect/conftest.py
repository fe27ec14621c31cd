import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxdata as jd


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def pets():
    """Twelve colour pictures. One class name is not valid mathtext, and one is HTML."""
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), dtype=np.uint8)
    labels = pd.Categorical.from_codes(np.arange(12) % 3, ["cat", r"$\nope{$", "<b>dog</b>"])
    return jd.from_arrays({"image": images, "label": pd.Series(labels)})
