"""docs/api.md against the signatures that the library really has."""

import inspect
import pickle
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxdata as jd

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
OWNERS = {"ds": jd.Dataset, "stream": jd.Stream, "losses": jd.losses, "models": jd.models}
OWNERS |= {"audio": jd.audio, "video": jd.video}
NEVER_CONSTRUCTED = {"Stream", "Result", "DataError", "JaxdataWarning"}


def documented():
    """`{name: its arguments}` of each call in the page's `py` blocks."""
    text = re.sub(r" +#.*", "", "\n".join(re.findall(r"^```py\n(.*?)^```", PAGE, re.M | re.S)))
    entries = re.split(r"[;\n]", re.sub(r"\n +", " ", text))
    calls = filter(None, (re.fullmatch(r"([\w.]+)\((.*)\)", entry.strip()) for entry in entries))
    return {call[1]: call[2] for call in calls if call[1] not in ("len", "iter", "next")}


def public():
    """`{name as the page writes it: value}`."""
    found = {name: getattr(jd, name) for name in jd.__all__}
    for module in (jd.images, jd.text, jd.preprocess):
        found |= {name: getattr(module, name) for name in module.__all__}
    for prefix, owner in OWNERS.items():
        names = getattr(owner, "__all__", [name for name in vars(owner) if name[0] != "_"])
        found |= {f"{prefix}.{name}": getattr(owner, name) for name in names}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def parameters(function):
    function = function.__init__ if inspect.isclass(function) else function
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


@pytest.mark.parametrize(("name", "arguments"), documented().items(), ids=list(documented()))
def test_the_page_gives_the_real_signature(name, arguments):
    written = eval(f"lambda {arguments}: None", {"float32": jnp.float32})
    assert parameters(written) == parameters(public()[name])


def test_every_public_name_has_a_docstring_and_is_on_the_page():
    for name, value in public().items():
        assert inspect.getdoc(value), name
        has_arguments = callable(value) and name not in NEVER_CONSTRUCTED
        assert name in (documented() if has_arguments else PAGE), name
    for name in vars(jd.Result):
        assert name[0] == "_" or f".{name}" in PAGE, name


def test_a_warning_has_a_signature_and_keeps_its_message():
    assert [*inspect.signature(jd.JaxdataWarning).parameters] == ["message"]
    assert str(pickle.loads(pickle.dumps(jd.JaxdataWarning("slow")))) == "slow"
