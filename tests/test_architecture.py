import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxdata as jd

pytestmark = pytest.mark.slow

PACKAGE = Path(jd.__file__).parent
MAY_IMPORT = {
    "_core": {"_core"},
    "_io": {"_core", "_io"},
    "_images": {"_core", "_images"},
    "_media": {"_core", "_io", "_images", "_media"},
    "_sources": {"_core", "_io", "_images", "_media", "_sources"},
    "_device": {"_core", "_device"},
    "_train": {"_checks", "_core", "_device", "_inspect", "_train", "_tokens", "losses"},
    "_inspect": {"_core", "_images", "_inspect"},
}
# `Dataset.cache(jpeg_quality=)` needs a codec, and imports it when it is called.
# `fit` opens files to see whether its validation data is a copy of its training data.
EXCEPTIONS = {"jaxdata._images.jpeg_cache.cache_as_jpeg", "jaxdata._io.overlap.shared_rows"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_layers_import_only_downwards():
    for layer, allowed in MAY_IMPORT.items():
        paths = list((PACKAGE / layer).rglob("*.py"))
        assert paths, layer
        for path in paths:
            ours = {name for name in imports(path) if name.startswith("jaxdata.")} - EXCEPTIONS
            used = {name.split(".")[1] for name in ours}
            assert used <= allowed, path


def test_one_module_imports_tensorflow():
    users = [
        p for p in PACKAGE.rglob("*.py") if "tensorflow" in {n.split(".")[0] for n in imports(p)}
    ]
    assert len(users) == 1
    assert users[0].is_relative_to(PACKAGE / "_sources")


def test_preparing_loading_and_streaming_import_neither_tensorflow_nor_jax():
    script = (
        "import sys, jaxdata as jd; next(jd.load('digits').stream(8));"
        "print(sorted({'tensorflow', 'jax'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
