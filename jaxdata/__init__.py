"""Fast, exactly reproducible input pipelines from TensorFlow Datasets to JAX and Flax.

    train, test = jaxdata.load("mnist", split=["train", "test"])
    batch = next(train.stream(128, seed=0))

Loading and streaming import neither JAX nor TensorFlow; the rest loads on first use.
"""

import lazy_loader as _lazy_loader

from jaxdata._core.dataset import Dataset
from jaxdata._core.stream.stream import Stream

__version__ = "0.3.0"

# The public names are listed in __init__.pyi, where editors and type checkers find them too.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def _repr_html(shown: Dataset | Stream) -> str:
    from jaxdata._inspect.html import to_html

    return to_html(shown)


# Attached here because the core may not depend on the code that draws thumbnails.
Dataset._repr_html_ = Stream._repr_html_ = _repr_html
