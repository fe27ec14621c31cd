"""The library's messages, reworded for a terminal: one line, flags for arguments, no secrets.

The library spells advice as `name=value`, and the flag for an argument has the argument's name.
"""

import ast
import re
import shlex

from jaxdata._cli.flags import READ_FLAGS, SWITCHES
from jaxdata._core.errors import printable
from jaxdata._io.url import Url

_FLAGS = {*READ_FLAGS, "resident", "checkpoint_dir", "checkpoint_every", "batch_size", "shards"}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*["]"""
_BRACKETS = "(?!)"
for _ in range(5):  # the depth to which they may nest
    _BRACKETS = rf"""[(\[{{](?:{_QUOTED}|[^()\[\]{{}}'"]|{_BRACKETS})*[)\]}}]"""
# Quoted text is the user's, and a Field is typed as it is, so both are passed over.
_ADVICE = re.compile(
    rf"(?<!\w)(?:{_QUOTED}|Field{_BRACKETS})"
    rf"|(?<![^\s(])([a-z_]+)=({_QUOTED}|(?:-?\w+(?:\.\w+)*)?(?:{_BRACKETS})?)(?=[\s.,;:)]|$)"
)
# NUL marks an argument without a flag. Its alternative goes, or its sentence if that has no flag.
_NO_FLAG = re.compile(
    r"[,;] or (?:(?! or |\. | --).)*\0(?:(?! --).)*?(?=[,;] or |\. |\.?$)"
    r"|(?<=\.) (?:(?!\. | --).)*\0(?:(?!\. | --).)*(?:\.(?= )|$)"
)


def one_line(message: object) -> str:
    """A message as one printable line, whose advice can be typed as it is printed."""
    text = printable(" ".join(str(message).split()))
    text = re.sub(r"\b[a-z][a-z0-9]+://[^\s'\"]+", lambda url: Url.of(url[0]), text)
    return _NO_FLAG.sub("", _ADVICE.sub(_as_flag, text)).replace("\0", "")


def _as_flag(advice: re.Match[str]) -> str:
    """`name=value` as it is typed in a shell."""
    name, value = advice.groups()
    if name == "shuffle" and "Blocks" in value:
        return "--blocks"
    if name not in _FLAGS:
        return f"\0{advice[0]}" if name else advice[0]
    flag = name.replace("_", "-")
    if name in SWITCHES:
        return f"--no-{flag}" if value == "False" else f"--{flag}"
    if value == "None" and name != "separator":
        return f"no --{flag}"
    try:
        words = _words(ast.parse(value, mode="eval").body)
    except (SyntaxError, ValueError):  # no value, or a placeholder such as (height, width)
        words = []
    if name == "decimal":  # a bare mark would pass for punctuation
        return f"--decimal {value}"
    if name == "image_size" and words:
        words = ["x".join(words)]
    return shlex.join([f"--{flag}", *words])


def _words(node: ast.expr) -> list[str]:
    """A value as the words that follow its flag."""
    if isinstance(node, ast.List | ast.Tuple):
        return [word for item in node.elts for word in _words(item)]
    if isinstance(node, ast.Dict):  # a spec
        return [
            f"{ast.literal_eval(name)}={getattr(field, 'value', None) or ast.unparse(field)}"  # type: ignore[arg-type]
            for name, field in zip(node.keys, node.values, strict=True)
        ]
    value = ast.literal_eval(node)
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    return [str(value).replace("\t", r"\t").replace("\n", r"\n")]
