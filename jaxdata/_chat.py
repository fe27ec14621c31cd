"""A row's messages, and where the assistant's turns lie in what a chat template makes of them."""

import functools
import json
import re
from typing import Any

from jaxdata._core.errors import one_of
from jaxdata._core.fields import examples

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT = {"human": "user", "gpt": "assistant", "observation": "tool"}
_BLANK = "JaxdataBlankTurn"
_BLANK_TURN = {"role": "assistant", "content": _BLANK}
_INSEPARABLE = (
    "the assistant's turns can't be told apart in what the chat template makes of it. Set another "
    "chat_template on the tokenizer, or make the mask with map."
)


def conversation(row: dict, field: str) -> tuple[list[dict], Any]:
    """A row's messages and tools, as `transformers` takes them."""
    messages = []
    for given in _objects(row, field) or ():
        role = given.get("role", given.get("from"))
        message = {"content": given.get("value", ""), **given, "role": _SHAREGPT.get(role, role)}
        one_of("role", message["role"], _ROLES)
        wordless = all(given.get(key) is None for key in ("content", "value", "tool_calls"))
        if wordless and message["role"] == "assistant":
            raise ValueError(
                f"an assistant turn has the keys {list(given)}, but no content, value or "
                "tool_calls. Rename its keys with map, or drop such rows with filter. Columns "
                f'give null for empty: to keep an empty turn, pass spec={{"{field}": "json"}}.'
            )
        messages.append(message)
    return messages, _objects(row, "tools") or None


def _objects(row: dict, name: str) -> Any:
    """A list of objects, from JSON, from its text, or from the columns below `name`."""
    if name in row:
        return json.loads(row[name] or "[]") if isinstance(row[name], str | bytes) else row[name]
    columns = {key.partition(f"{name}/")[2]: row[key] for key in row if key.startswith(f"{name}/")}
    return [*map(_nested, examples(columns))]


def _nested(columns: dict) -> dict:
    """One object from its columns, without the empty values that stand for missing members."""
    result: dict = {}
    for path, cell in columns.items():
        *parents, key = path.split("/")
        value = cell.tolist() if hasattr(cell, "tolist") else cell
        if parents and parents[0] in ("tool_calls", "content"):
            parents, key, value = [], parents[0], _objects(columns, parents[0])
        elif isinstance(value, list) and re.search("arguments/.*/|(any|one|all)Of/", path):
            raise ValueError(
                f"the columns don't show where the list in {path!r} begins. Load the messages and "
                'the tools as JSON, as in spec={"messages": "json", "tools": "json"}.'
            )
        if value not in ("", []) and value == value:  # NaN is not
            functools.reduce(lambda at, name: at.setdefault(name, {}), parents, result)[key] = value
    for call in result.get("tool_calls", ()):
        call.get("function", call).setdefault("arguments", {})
    return result


class Template:
    """A tokenizer's chat template, which `transformers` applies.

    Few templates mark the assistant's turns, and many write a turn differently once another
    follows. So a chat is also rendered with those turns blanked: what lies around the blanks is
    the others', and the rest of the real text is the assistant's.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _render(self, messages: list[dict], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    @functools.cached_property
    def _delimiters(self) -> tuple[str, re.Pattern]:
        """The prompt after which the model begins a turn, and a pattern for the turn's end."""
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError(
                "the tokenizer has no chat template. Pass that of an instruction-tuned model, or "
                "set chat_template on a tokenizer of transformers."
            )
        ask = [{"role": "user", "content": "?"}]
        header = self._render(ask, add_generation_prompt=True).removeprefix(self._render(ask))
        answered = self._render([*ask, _BLANK_TURN])
        if "".join(answered.split()) == f"?{_BLANK}":
            raise ValueError(_INSEPARABLE)
        # The word after a last turn, up to the end of sequence. Other turns may end otherwise.
        words = answered.partition(_BLANK)[2].split() or [_BLANK]
        closing = "".join(words[0].partition(self._tokenizer.eos_token or _BLANK)[:2])
        ends = "|".join(map(re.escape, [closing, *self._tokenizer.get_added_vocab()]))
        # A prompt may open a thought, or close an empty one, where the real turn differs.
        return header.partition("<think>")[0] or _BLANK, re.compile(rf"\s*(?:{ends})|")

    def apply(self, messages: list[dict], tools: Any) -> tuple[str, list[int]]:
        """The text, and the offsets at which the assistant's turns begin and end in it."""
        header, closing = self._delimiters
        blanked = [_BLANK_TURN if each["role"] == "assistant" else each for each in messages]
        taught = [each.get("weight") != 0 for each in messages if each["role"] == "assistant"]
        if not any(taught):
            raise ValueError(
                "the chat has no assistant turn, or only ones of weight 0. Drop such rows with "
                "filter."
            )
        calls = any(each.get("tool_calls") for each in messages)
        if calls and "tool_calls" not in str(self._tokenizer.chat_template):
            raise ValueError(
                "the chat template would leave out its tool calls. Set a chat_template that has "
                "them on the tokenizer, or write them into the content with map."
            )
        text, frame = self._render(messages, tools=tools), self._render(blanked, tools=tools)
        *gaps, tail = frame.split(_BLANK)
        # A template may show a message, such as a tool's, only beside the real turn before it.
        contents = [str(each["content"]) for each in blanked if each is not _BLANK_TURN]
        sound = all(content in frame or content not in text for content in contents)
        edges = [0]
        for whole in gaps:
            # What follows the header, such as an empty thought, is for the model to write.
            gap = "".join(whole.rpartition(header)[:2]) or whole.rstrip(" ")
            end = text.find(gap, edges[-1])
            sound &= end >= 0 and text.count(gap) == frame.count(gap)
            edges += end, end + len(gap)
        if not sound or edges[1:2] != [0] or not text.endswith(tail):
            raise ValueError(_INSEPARABLE)
        edges = [*edges[2:], len(text) - len(tail)]
        edges[1::2] = [closing.match(text, end).end() for end in edges[1::2]]  # type: ignore[union-attr]
        return text, [edge for i, edge in enumerate(edges) if taught[i // 2]]
