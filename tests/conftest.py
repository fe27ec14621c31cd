"""Keeps every test off the network, out of the user's folders and open to Ctrl-C."""

import atexit
import os
import shutil
import signal
import tempfile

import pytest

os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    TF_CPP_MIN_LOG_LEVEL="3",
    MPLBACKEND="Agg",
)
# The tests and their subprocesses compile the same programs many times over.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=tempfile.mkdtemp(prefix="jaxdata-tests-"),
        JAX_COMPILATION_CACHE_MAX_SIZE=str(1 << 30),  # with a limit, JAX locks the folder
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
    )
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    os.environ["JAXDATA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    # A shell's background job starts with SIGINT ignored, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache folder for this test alone."""
    monkeypatch.setenv("JAXDATA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
