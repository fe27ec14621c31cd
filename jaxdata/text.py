"""Token ids from text and from chats, as operations for `Dataset.map`.

`tokenizer` is a name on the Hugging Face Hub, a folder, or a tokenizer of `transformers` or
`tokenizers`. Any padding or truncation that is saved in it is switched off, in a copy. The
operations replace the field that they read, and keep the others. They batch by themselves, and a
kept cache knows them by the tokenizer's content, so `ds.map(op).cache(path)` is the whole call.
"""

import copy
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxdata._chat import Template, conversation
from jaxdata._core.errors import DataError, needs_extra
from jaxdata._core.fields import Field, Spec, check_fields, examples
from jaxdata._core.fingerprint import digest
from jaxdata._core.transforms.builtin import BuiltinTransform

__all__ = ["chat", "tokenize"]

_TOKENS = Field((None,), np.int32)
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def tokenize(tokenizer: Any, field: str = "text", *, eos: bool | str = True) -> BuiltinTransform:
    """Turn text, or UTF-8 bytes, into `tokens`, with the special tokens that the tokenizer adds.

    Args:
        tokenizer: A Hub name, a folder, or a `transformers` or `tokenizers` object.
        field: The text.
        eos: Whether to end each row with the end token, unless the tokenizer does; or that token.

    Example:
        >>> import tokenizers
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1}))
        >>> jd.from_arrays({"text": ["a"]}).map(jd.text.tokenize(words))[0]
        {'tokens': array([1, 0], dtype=int32)}
    """
    tokenizer, backend = _load(tokenizer)
    end = _ending(tokenizer, backend, eos) if eos else []

    def encode(batch: dict) -> list:
        texts = _each(lambda t: t if isinstance(t, str) else bytes.decode(t), batch[field])
        return [[encoding.ids + end for encoding in backend.encode_batch_fast(texts)]]

    return _Encoder(encode, field, {"tokens": _TOKENS}, backend, end)


def chat(tokenizer: Any, field: str = "messages", *, into: str = "tokens") -> BuiltinTransform:
    """Turn a chat into the ids that `transformers` gives it, and a mask of the assistant's turns.

    `<into>_loss_mask` is true on each of those turns, after its header and through its end token.
    `pack`, `pad`, buckets and `next_token` use it unasked. A field `tools` goes to the template.
    A turn with `"weight": 0`, as in OpenAI's files, stays out of the mask.

    Load tool calls and `tools` as JSON fields. Plain columns work too, but keep neither the order
    of keys nor empty arguments. Tool results raise under the templates of Gemma 4 and gpt-oss.

    Args:
        tokenizer: One with a chat template: a Hub name, a folder, or a `transformers` object.
        field: Messages with `role` and `content`, or ShareGPT's `from` and `value`. They may be
            JSON, or the columns `<field>/role` and so on that JSON Lines and Parquet give.
        into: The name of the ids.

    Raises:
        DataError: On reading a chat with no assistant turn, an unknown role, or an answer under
            an unknown key. Also if the template is missing, fails, has no tool calls, or gives
            turns that can't be told apart.

    Example:
        >>> import tokenizers, transformers
        >>> vocabulary = {"Q:": 0, "A:": 1, "ping": 2, "pong": 3, "</s>": 4}
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
        >>> words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        >>> tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        >>> tokenizer.chat_template = (
        ...     "{% for m in messages %}{{ 'Q:' if m.role == 'user' else 'A:' }} {{ m.content }} "
        ...     "</s> {% endfor %}"
        ... )
        >>> turns = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
        >>> row = jd.from_arrays({"messages": [turns]}).map(jd.text.chat(tokenizer))[0]
        >>> row["tokens"].tolist(), row["tokens"][row["tokens_loss_mask"]].tolist()
        ([0, 2, 4, 1, 3, 4], [3, 4])
    """
    tokenizer, backend = _load(tokenizer)
    template = Template(tokenizer)

    def encode_one(row: dict) -> tuple:
        text, edges = template.apply(*conversation(row, field))
        # Unlike `encode`, this lets other threads run.
        (encoding,) = backend.encode_batch([text], add_special_tokens=False)
        starts, ends = np.transpose(encoding.offsets)
        inside = np.searchsorted(edges, starts, "right") | np.searchsorted(edges, ends)
        return encoding.ids, inside % 2 == 1

    def encode(batch: dict) -> Iterable:
        return zip(*_each(encode_one, examples(batch)), strict=True)

    made = {into: _TOKENS, f"{into}_loss_mask": Field((None,), bool)}
    settings = [getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map")]
    return _Encoder(encode, field, made, backend, settings)


class _Encoder(BuiltinTransform):
    """Replaces a field, or a group, by the fields `made`, whose columns `encode(batch)` gives."""

    takes_batches = True

    def __init__(
        self, encode: Callable, field: str, made: Spec, backend: Any, settings: list
    ) -> None:
        self._encode, self._field, self._made = encode, field, made
        self.made_by = field, *made, digest(backend.to_str(), settings)

    def result_spec(self, spec: Spec) -> Spec:
        return {**spec, **self._made}

    def __call__(self, batch: dict) -> dict:
        used = check_fields(self._field, batch)
        others = {name: batch[name] for name in batch if name not in used}
        return others | dict(zip(self._made, map(list, self._encode(batch)), strict=True))


def _each(function: Callable, rows: Iterable) -> list:
    """The function of each row. `map` turns the number of a row that fails into its place."""
    results: list = []
    try:
        for row in rows:
            results.append(function(row))
    except Exception as error:  # a template may raise anything
        raise DataError(f"Can't tokenize this row: {error}", record=len(results)) from error
    return results


def _load(tokenizer: Any) -> tuple[Any, Any]:
    """A copy of the tokenizer, and the `tokenizers.Tokenizer` inside it."""
    if isinstance(tokenizer, str | os.PathLike):
        with needs_extra("text"):
            from transformers import AutoTokenizer
        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    tokenizer = copy.deepcopy(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    unusual = ("split_special_tokens", "sanitize_control_tokens")
    if any(getattr(tokenizer, name, False) for name in unusual) or not hasattr(
        backend, "no_padding"
    ):
        raise TypeError(
            "tokenizer must be a Hub name, a folder, a tokenizers.Tokenizer, or a transformers "
            "tokenizer that is built on one and has split_special_tokens=False and "
            "sanitize_control_tokens=False. Call any other from a function of your own, with "
            "map(fn, batched=True)."
        )
    backend.no_padding()
    backend.no_truncation()
    return tokenizer, backend


def _ending(tokenizer: Any, backend: Any, eos: bool | str) -> list[int]:
    """The id to add to each row, or none if the tokenizer adds it by itself."""
    named = getattr(tokenizer, "eos_token", None) if eos is True else eos
    ids = list({*map(backend.token_to_id, [named] if named else _END_TOKENS)} - {None})
    if len(ids) != 1:
        raise ValueError(
            'Can\'t tell the end token. Name one that the tokenizer has, as in eos="</s>", or pass '
            "eos=False."
        )
    return [] if backend.encode("a").ids[-1:] == ids else ids
