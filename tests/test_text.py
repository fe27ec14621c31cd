"""`jd.text` against `transformers`, and the loss mask on its way from a chat to the targets."""

import json
import re
import warnings

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

import jaxdata as jd
from jaxdata import preprocess as pp

pytestmark = pytest.mark.slow

# Written for these tests, each with a habit of real templates.
TEMPLATES = {
    "headers and tools": (
        "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>\n"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    ),
    "the last turn differs": (
        "{% for m in messages %}<s>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}</s>"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}"
    ),
    "no prompt, and a late system message": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex == 2 %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}]{% else %}{{ m.content }}</s>"
        "{% endif %}{% endfor %}"
    ),
    "an end that is no one token": (
        "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}[end]\n{% endfor %}"
    ),
}


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


# An answer repeats a question, and a question holds a header.
CHAT = [
    turn("system", "Be brief."),
    turn("user", "Say olé 🎉"),
    turn("assistant", "olé 🎉"),
    turn("user", "assistant\nAgain"),
    turn("assistant", "Say olé 🎉"),
]
TOOLS = [
    {"name": "rain", "parameters": {"properties": {"city": {"enum": ["Oslo", "Rome"]}}}},
    {"name": "write", "parameters": {"properties": {"content": {"type": "string"}}}},
]
CALLS = [
    turn("user", "Rain?"),
    turn("assistant", "", tool_calls=[call("rain", city="Oslo"), call("write", content="x")]),
    turn("tool", "3 mm"),
    turn("assistant", "", tool_calls=[call("stop")]),
    turn("tool", "done"),
    turn("assistant", "A little."),
]


def byte_tokenizer(template="headers and tools"):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATES.get(template, template),
    )


def from_hub(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} is not available")


def supervised(tokenizer, row, into="tokens"):
    """The text of each run of the mask."""
    edges = np.flatnonzero(np.diff(row[f"{into}_loss_mask"], prepend=0, append=0))
    return [tokenizer.decode(row[into][a:b]) for a, b in edges.reshape(-1, 2)]


def own_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def jsonl(folder, rows, **options):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return jd.from_jsonl(folder / "rows.jsonl", **options)


def parquet(folder, rows, **options):
    if pa.array([{"b": 0, "a": 0}]).type[0].name == "a":
        pytest.skip("this pyarrow sorts the keys of the objects that it writes")
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return jd.from_parquet(folder / "rows.parquet", **options)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_tokenize_gives_the_tokenizers_ids_and_one_end_token(name):
    tokenizer, texts = from_hub(name), ["Hello, world", "", "naïve 🎉\n"]
    ds = jd.from_arrays({"text": texts, "score": [1, 2, 3]}).map(jd.text.tokenize(name))
    assert ds.spec == {"score": jd.Field((), "int64"), "tokens": jd.Field((None,), "int32")}
    expected = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    assert [row["tokens"].tolist() for row in ds] == expected


def test_saved_padding_and_truncation_are_off_and_the_users_tokenizer_is_untouched():
    backend = byte_tokenizer().backend_tokenizer
    backend.enable_padding(length=8)
    backend.enable_truncation(4)
    ds = jd.from_arrays({"body": [b"a", "abcdeé".encode()]})
    for eos, lengths in [(True, [2, 8]), ("<s>", [2, 8]), (False, [1, 7])]:
        mapped = ds.map(jd.text.tokenize(backend, "body", eos=eos))
        assert [len(row["tokens"]) for row in mapped] == lengths
    assert len(backend.encode("a")) == 8


def test_an_end_token_that_the_tokenizer_adds_is_not_doubled():
    backend = byte_tokenizer().backend_tokenizer
    marks = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, marks)
    row = jd.from_arrays({"text": ["ab"]}).map(jd.text.tokenize(backend))[0]
    assert backend.decode(row["tokens"], skip_special_tokens=False) == "<s>ab</s>"


def test_wrong_arguments_say_what_is_wrong():
    with pytest.raises(ValueError, match="eos=False"):
        jd.text.tokenize(byte_tokenizer(), eos="<stop>")
    with pytest.raises(TypeError, match="a Hub name"):
        jd.text.tokenize(str.split)
    with pytest.raises(ValueError, match="no field 'text'.*'body'"):
        jd.from_arrays({"body": ["a"]}).map(jd.text.tokenize(byte_tokenizer()))
    with pytest.raises(jd.DataError, match="row 1: .*utf-8"):
        jd.from_arrays({"text": [b"a", b"\xff"]}).map(jd.text.tokenize(byte_tokenizer()))


def test_a_kept_cache_follows_the_tokenizers_content_on_any_workers(tmp_path):
    ds, tokenizer = jd.from_arrays({"messages": [CHAT] * 3}), byte_tokenizer()

    def entries(given, **options):
        cached = ds.map(jd.text.chat(given)).cache(tmp_path / "kept", **options)
        assert cached[2]["tokens"].tolist() == own_ids(tokenizer, CHAT)
        return len([*(tmp_path / "kept").glob("*/identity.json")])

    assert entries(tokenizer, processes=1) == entries(byte_tokenizer()) == 1
    # Neither change shows in these rows.
    tokenizer.chat_template += "{% if messages | length > 9 %}!{% endif %}"
    assert entries(tokenizer) == 2
    tokenizer.add_tokens(["unseen"])
    assert entries(tokenizer) == 3


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_mask_is_the_assistants_turns_and_their_ends(template):
    tokenizer = byte_tokenizer(template)
    row = jd.from_arrays({"messages": [CHAT]}).map(jd.text.chat(tokenizer))[0]
    assert row["tokens"].tolist() == own_ids(tokenizer, CHAT)
    end = "[end]" if "no one token" in template else "</s>"
    thought = "<think></think>" if "last turn" in template else ""
    assert supervised(tokenizer, row) == [f"olé 🎉{end}", f"{thought}Say olé 🎉{end}"]


def test_a_published_template_gives_its_own_ids():
    tokenizer, chats = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), [CHAT, CHAT[1:], CHAT[2:]]
    rows = jd.from_arrays({"messages": chats}).map(jd.text.chat(tokenizer))
    for chat, row in zip(chats, rows, strict=True):
        assert row["tokens"].tolist() == own_ids(tokenizer, chat)
        assert supervised(tokenizer, row) == ["olé 🎉<|im_end|>", "Say olé 🎉<|im_end|>"]


@pytest.mark.parametrize(
    "load",
    [
        jsonl,
        parquet,
        lambda folder, rows: jsonl(folder, rows, spec={"messages": "json", "tools": "json"}),
        lambda folder, rows: jsonl(folder, [r | {"tools": json.dumps(r["tools"])} for r in rows]),
        lambda folder, rows: jd.from_generator(rows),
    ],
)
def test_tool_calls_and_a_rows_tools_reach_the_template(load, tmp_path):
    rows = [{"messages": CALLS, "tools": TOOLS}, {"messages": CHAT, "tools": []}]
    tokenizer = byte_tokenizer()
    calls, plain = load(tmp_path, rows).map(jd.text.chat(tokenizer))
    assert calls["tokens"].tolist() == own_ids(tokenizer, CALLS, tools=TOOLS)
    assert plain["tokens"].tolist() == own_ids(tokenizer, CHAT)
    assert supervised(tokenizer, calls) == [
        '{"name": "rain", "arguments": {"city": "Oslo"}}'
        '{"name": "write", "arguments": {"content": "x"}}</s>',
        '{"name": "stop", "arguments": {}}</s>',
        "A little.</s>",
    ]


@pytest.mark.parametrize("load", [jsonl, parquet])
def test_numbers_in_columns_reach_the_template(load, tmp_path):
    chat = [turn("user", "?"), turn("assistant", "", tool_calls=[call("add", a=1, b=2.5, c=True)])]
    tokenizer = byte_tokenizer()
    row = load(tmp_path, [{"messages": chat}]).map(jd.text.chat(tokenizer))[0]
    assert row["tokens"].tolist() == own_ids(tokenizer, chat)


def test_a_turn_of_weight_0_is_read_but_not_learned(tmp_path):
    chat, tokenizer = [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]], byte_tokenizer()
    ds = jsonl(
        tmp_path, [{"messages": m} for m in (chat, chat[:3], None)], spec={"messages": "json"}
    )
    row = ds[:1].map(jd.text.chat(tokenizer))[0]
    assert row["tokens"].tolist() == own_ids(tokenizer, CHAT)
    assert supervised(tokenizer, row) == ["Say olé 🎉</s>"]
    for rest in (ds[1:], ds[2:]):
        with pytest.raises(jd.DataError, match="no assistant turn, or only ones of weight 0"):
            rest.map(jd.text.chat(tokenizer))


def test_columns_that_hide_where_a_list_begins_ask_for_json(tmp_path):
    chat = [turn("assistant", "", tool_calls=[call("buy", items=[{"n": "a"}, {"n": "b"}])])]
    with pytest.raises(jd.DataError, match='"messages": "json"'):
        jsonl(tmp_path, [{"messages": chat}]).map(jd.text.chat(byte_tokenizer()))


@pytest.mark.parametrize("load", [jsonl, lambda folder, rows: jd.from_generator(rows)])
def test_sharegpt_pairs_equal_role_and_content(load, tmp_path):
    names, tokenizer = {"user": "human", "assistant": "gpt", "system": "system"}, byte_tokenizer()
    shared = [{"from": names[each["role"]], "value": each["content"]} for each in CHAT]
    ds = load(tmp_path, [{"good": shared, "bad": shared[:3]}])
    for name in ("good", "bad"):
        ds = ds.map(jd.text.chat(tokenizer, name, into=name))
    assert set(ds.spec) == {"good", "good_loss_mask", "bad", "bad_loss_mask"}
    assert ds[0]["good"].tolist() == own_ids(tokenizer, CHAT)
    assert supervised(tokenizer, ds[0], "bad") == ["olé 🎉</s>"]


@pytest.mark.parametrize(
    ("template", "chat", "line", "problem"),
    [
        ("headers and tools", CHAT[:2], 72, "no assistant turn"),
        ("headers and tools", [turn("narrator", "Hm."), *CHAT], 72, "no role 'narrator'"),
        ("headers and tools", None, 72, "no assistant turn"),
        ("headers and tools", [CHAT[1], turn("assistant", None)], 72, "no content"),
        ("headers and tools", [{"role": "assistant", "text": "4"}], 72, "'text'.*no content"),
        ("the last turn differs", CALLS, 72, "leave out its tool calls"),
        (None, CHAT, 1, "no chat template"),
        ("{{ messages[0].content }}", CHAT, 1, "can't be told apart"),
        ("{{ messages | string | length }}{{ messages }}", CHAT, 1, "can't be told apart"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", CHAT, 1, "can't be told apart"),
        ("{{ raise_exception('Roles must alternate') }}", CHAT, 1, "Roles must alternate"),
    ],
)
def test_a_chat_that_cannot_be_masked_raises_with_its_place(
    template, chat, line, problem, tmp_path
):
    rows = [{"messages": chat if i == 72 else CHAT} for i in range(1, 200)]
    with pytest.raises(jd.DataError, match=rf"rows.jsonl, line {line}\b.*{problem}") as caught:
        jsonl(tmp_path, rows).map(jd.text.chat(byte_tokenizer(template))).cache()
    assert caught.value.record == line


ROWS = {
    "tokens": [[7, 8, 9], [5, 6], [1, 2, 3, 4, 5, 6]],
    "tokens_loss_mask": [[False, False, True], [False, True], [False, *[True] * 5]],
    "score": [0.5, 1.5, 2.5],
}
LAYOUTS = {
    "pack": lambda ds: ds.pack({"tokens": 6}).to_arrays(),
    "pad": lambda ds: ds.pad({"tokens": 4}, value=99).to_arrays(),
    "left": lambda ds: ds.pad({"tokens": 4}, side="left").to_arrays(),
    "buckets": lambda ds: next(iter(ds.batches(2, buckets={"tokens": [4]}))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_mask_follows_the_tokens_unasked(layout):
    batch = LAYOUTS[layout](jd.from_arrays(ROWS)[:2])
    made = jax.jit(pp.next_token())(batch)
    assert made["y"][made["y"] != -1].tolist() == [9, 6]
    assert made["X"][made["y"] != -1].tolist() == [8, 5]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_teacher_forcing_starts_each_example_afresh(layout):
    batch = LAYOUTS[layout](jd.from_arrays({"tokens": [[7, 8, 9], [5, 6]]}))
    made = jax.jit(pp.teacher_forcing("tokens", start=3))(batch)
    assert made["y"][made["y"] != -1].tolist() == [7, 8, 9, 5, 6]
    assert made["decoder_inputs"][made["y"] != -1].tolist() == [3, 7, 8, 3, 5]
    assert not made["decoder_inputs"][made["y"] == -1].any()


def test_teacher_forcing_reads_negative_labels_and_a_loss_mask_but_not_the_encoders_mask():
    batch = {"labels": [[4, 5, 6, -100, -100]], "attention_mask": [[1, 0]]}
    batch = {name: np.array(values) for name, values in batch.items()}
    made = pp.teacher_forcing("labels")(batch | {"labels_loss_mask": np.array([[0, 1, 1, 1, 1]])})
    assert made["y"].tolist() == [[-1, 5, 6, -1, -1]]
    assert made["decoder_inputs"].tolist() == [[0, 4, 5, 6, 0]]


@pytest.mark.parametrize(
    ("overflow", "said", "kept"),
    [
        ("drop", "dropped 6 of 11 items .* and 5 supervised tokens", [5, 6, 7, 8, 9]),
        ("truncate", "truncated 2 of 11 items .* and 2 supervised tokens", [*range(1, 10)]),
    ],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_pack_counts_the_supervised_tokens_that_it_loses(overflow, said, kept, seed):
    with warnings.catch_warnings(record=True, action="always") as caught:
        packed = jd.from_arrays(ROWS).pack({"tokens": 4}, overflow=overflow, seed=seed)
    assert len(caught) == 1 and re.search(said, str(caught[0].message))
    tokens = packed.column("tokens")
    assert sorted(tokens[tokens > 0]) == kept


def test_dropping_every_row_raises():
    with pytest.raises(jd.DataError, match="row 0: .*greater length"):
        jd.from_arrays(ROWS).pack({"tokens": 1}, overflow="drop")


@pytest.mark.parametrize("method", ["best_fit", "concatenate"])
@pytest.mark.parametrize("max_segments", [None, 2])
def test_kept_values_belong_to_their_segments(method, max_segments):
    ids = np.arange(1, 30)
    columns = {"tokens": [[i] * (1 + i % 11) for i in ids], "pair": np.c_[ids, -ids], "label": ids}
    ds = jd.Dataset(jd.from_arrays(columns), spec={"label": jd.Field((), int, kind="label")})
    packed = ds.pack({"tokens": 8}, method, "split", max_segments, 0, keep=["pair", "label"])
    assert packed.spec["pair"].shape == (max_segments or 8, 2)
    for row in packed:
        segments = row["tokens_segment_ids"]
        tokens, slots = row["tokens"][segments > 0], segments[segments > 0] - 1
        assert (row["pair"][slots] == np.c_[tokens, -tokens]).all()
        assert (row["label"][slots] == tokens).all()
        assert (row["label"][segments.max() :] == -1).all()
    assert (packed.column("label") == packed.to_arrays()["label"]).all()
    with pytest.raises(ValueError, match="keep= takes fields of a fixed shape"):
        ds.pack({"tokens": 16}, keep=["tokens"])


def test_a_kept_json_field_is_padded_with_none():
    rows = jd.from_arrays({"tokens": [[1], [2, 3]], "meta": [[{"a": 1}], [{"a": 2}]]})
    packed = rows.pack({"tokens": 3}, "concatenate", keep=["meta"])
    assert packed[0]["meta"].tolist() == [[{"a": 1}], [{"a": 2}], None]


def test_statistics_total_the_tokens_and_give_percentiles_of_length():
    lengths = np.random.default_rng(0).permutation(200) + 1
    stats = jd.statistics(jd.from_arrays({"tokens": [np.ones(n, int) for n in lengths]}))
    assert stats["tokens"].total_length == 20_100
    assert stats["tokens"].length_percentiles == {50: 100, 90: 180, 99: 198}
    assert "tokens: 20,100 items" in repr(stats)
    assert json.dumps(stats.to_dict()).count('"99": 198') == 1
