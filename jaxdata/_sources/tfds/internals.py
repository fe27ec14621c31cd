"""Every use and patch of what TFDS keeps private. Check this file against each new TFDS.

Patches are applied only in the child process. Nothing here imports TFDS in the parent.
"""

import functools
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

_RETRIES = 3
_CONNECT_SECONDS, _READ_SECONDS = 6, 120


def resolve_lazy_builder(what: Any) -> Any:
    """The class behind a builder as TFDS's modules export it; anything else as it is."""
    return what._get_builder_cls() if hasattr(type(what), "_get_builder_cls") else what


def feature_classes() -> dict[str, type]:
    """The feature classes that this process has defined, by the names in features.json."""
    module = sys.modules.get("tensorflow_datasets.core.features.feature")
    return module.FeatureConnector._registered_features if module else {}


def users_builder(name: str) -> type | None:
    """The builder that the user's code has registered under a name."""
    module = sys.modules.get("tensorflow_datasets.core.registered")
    builder = getattr(module, "_DATASET_REGISTRY", {}).get(name)
    return None if not builder or builder.__module__.startswith("tensorflow_datasets.") else builder


def added_data_dirs() -> Iterable[Any]:
    """The folders that this process gave to `tfds.core.add_data_dir`."""
    module = sys.modules.get("tensorflow_datasets.core.utils.file_utils")
    return getattr(module, "_REGISTERED_DATA_DIRS", ())


def set_data_dir(builder: Any, root: str) -> None:
    """Point a builder at another data directory."""
    builder._data_dir_root, builder._data_dir = builder._build_data_dir(root)


def patch_feature_lookup(find: Callable[[str], type]) -> None:
    """Have `find` give feature classes by name. TFDS would import whatever a file names."""
    import tensorflow_datasets as tfds

    tfds.features.FeatureConnector.cls_from_name = staticmethod(find)


def patch_progress(report: Callable[[str], None]) -> None:
    """Have TFDS's progress bars call `report`."""
    import tqdm
    from tensorflow_datasets.core.utils import tqdm_utils

    class Relay(tqdm.tqdm):
        def display(self, *_: Any, **__: Any) -> bool:
            if self.n and self.unit.strip() not in ("url", "splits"):
                total = f"/{self.total:,}" if self.total else ""
                # Drop the "..." of every title, and the long path in that of shuffling.
                what = re.sub(r" \S*[/\\].*|\.\.\..*", "", self.desc)
                report(f"{what}: {self.n:,}{total} {self.unit.strip()}")
            return True

    tqdm_utils.tqdm_lib = types.SimpleNamespace(tqdm=Relay)


def patch_timeouts() -> None:
    """TFDS's own ten retries without a timeout take minutes to report that there is no network."""
    import requests
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = _RETRIES
    session: Any = requests.Session
    timeout = (_CONNECT_SECONDS, _READ_SECONDS)
    session.request = functools.partialmethod(session.request, timeout=timeout)
