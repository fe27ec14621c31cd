import doctest
import inspect

import numpy as np
import pytest

import jaxdata as jd

pytestmark = pytest.mark.slow

OWNERS = ("images", "losses", "models", "preprocess", "Dataset", "Stream", "Result")
OWNERS += ("audio", "text", "video")


def public():
    found = {name: getattr(jd, name) for name in jd.__all__ if name[0] != "_"}
    for owner in OWNERS:
        members = vars(found[owner])
        for name in getattr(found[owner], "__all__", members):
            if name[0] != "_" and inspect.isroutine(members[name]) | inspect.isclass(members[name]):
                found[f"{owner}.{name}"] = members[name]
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


PUBLIC = public()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    """Examples run in an empty folder, and may take `jd` and `np` for granted."""
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(PUBLIC[name]) or ""
    test = doctest.DocTestParser().get_doctest(text, {"jd": jd, "np": np}, name, None, None)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, tried = doctest.DocTestRunner(optionflags=flags).run(test)
    assert tried and not failed
