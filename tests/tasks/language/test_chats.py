"""Chats, from any table to the tokens that the model is fed."""

import json

import pytest
from data_files import write_csv, write_json_lines, write_repository
from language_models import save_beginning

from quantlab.mil.read import read_package
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.data.pairs import read_sentences
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.text import read_text
from quantlab.tasks.language.causal_lm import CausalLm

TURNS = [("system", "Be brief."), ("user", "Is it raining?"), ("assistant", "No.")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
PLAIN = "System: Be brief.\nUser: Is it raining?\nAssistant: No."
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[role], "value": text} for role, text in TURNS]
PARTS = [
    {"role": role, "content": [{"type": "text", "text": t} for t in (text[:2], text[2:])]}
    for role, text in TURNS
]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
RENDERED = "<system>Be brief.~<user>Is it raining?~<assistant>No.~"


def read(path, **options):
    return read_text(DataSource(str(path), **options), "calibration")


def chats_of(path):
    """The chats that a template would get."""
    chats = []
    read_text(DataSource(str(path)), "calibration", lambda given: chats.extend(given) or [])
    return chats


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("messages", MESSAGES),
        ("conversations", SHAREGPT),
        ("messages", PARTS),
        ("dialog", json.dumps(MESSAGES)),
        ("conversations", {key: [m[key] for m in SHAREGPT] for key in ("from", "value")}),
    ],
)
def test_chats_in_every_form_and_container(column, cell, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [{"id": f"chat-{number}", column: cell} for number in range(2)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    folder = write_repository(tmp_path / "set", "train", {k: [r[k] for r in rows] for k in rows[0]})
    lines = write_json_lines(tmp_path / "a.jsonl", rows)
    for path in (lines, tmp_path / "a.json", folder, next(folder.rglob("*.parquet"))):
        assert [chat.messages for chat in chats_of(path)] == [MESSAGES] * 2
        assert read(path).column == column


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_chats_in_a_csv_file(write, tmp_path):
    rows = [["id", "messages"], ["a", ""], ["b", write(MESSAGES)], ["c", "[]"]]
    assert read(write_csv(tmp_path / "a.csv", rows)).content == PLAIN


@pytest.mark.parametrize(
    "rows",
    [
        [MESSAGES],
        [MESSAGES, []],
        [{"system": "Be brief.", "conversations": SHAREGPT[1:]}],
        [{"prompt": "Is it raining?", "messages": [m | {"name": None} for m in MESSAGES]}],
    ],
)
def test_other_rows_that_hold_a_chat(rows, tmp_path):
    (chat,) = chats_of(write_json_lines(tmp_path / "a.jsonl", rows))
    assert chat.messages == MESSAGES


def test_tools_reach_the_template_and_images_do_not(tmp_path):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "Go."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    path = write_json_lines(tmp_path / "a.jsonl", [{"messages": messages, "tools": [{"a": 1}]}])
    with pytest.warns(QuantlabWarning, match="images, audio or files"):
        (chat,) = chats_of(path)
    assert ([m["content"] for m in chat.messages], chat.tools) == (["Go.", ""], [{"a": 1}])
    assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "a", "chosen": MESSAGES, "rejected": MESSAGES}], "'chosen', 'rejected'"),
        ([{"messages": [{"role": "narrator", "content": "a"}]}], "line 1: the message .*narrator"),
        ([{"messages": [{"role": "user", "body": "a"}]}], "has no `content`"),
        ([{"messages": [{"role": "user", "content": 3}]}], "3, which is not text"),
        ([{"messages": MESSAGES}, {"messages": "words"}], "line 2: some rows are chats"),
        ([{"messages": json.dumps(MESSAGES)[:-4]}], "not a JSON list of messages"),
    ],
)
def test_bad_chats_are_named(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_json_lines(tmp_path / "a.jsonl", rows))


def test_a_text_column_beside_chats_is_read_with_a_warning(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [{"text": RENDERED, "messages": MESSAGES}])
    with pytest.warns(QuantlabWarning, match="not the chats in 'messages'"):
        assert read(path).content == RENDERED
    assert read(path, column="messages").content == PLAIN


def test_an_embedder_gets_the_plain_form(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [{"id": "a", "messages": MESSAGES}])
    with pytest.warns(QuantlabWarning, match="plain form"):
        assert read_sentences(DataSource(str(path)), "calibration").first == [PLAIN]


@pytest.fixture
def windows(llama_package, tmp_path):
    """The decoded windows of three chats, under a tokenizer that adds `adds`."""
    path = write_json_lines(tmp_path / "a.jsonl", [{"id": "a", "messages": MESSAGES}] * 3)

    def call(adds, template):
        save_beginning(tmp_path / "tokenizer", adds, template)
        task = CausalLm(Model(read_package(llama_package), device="cpu"), f"{tmp_path}/tokenizer")
        data = task.read(DataSource(str(path)), "evaluation", 28)
        assert data.column == "messages"
        return list(map(task.preview, data.samples))

    return call


@pytest.mark.slow
def test_special_tokens_are_never_doubled(windows):
    halves = [f"^{RENDERED[:27]}", f"^{RENDERED[27:]}"]
    assert windows("^ $A ~", "{{ bos_token }}" + TEMPLATE) == halves * 3
    assert windows("^ $A ~", TEMPLATE) == halves * 3
    assert "".join(windows("$A", "{{ bos_token }}" + TEMPLATE)) == (f"^{RENDERED}" * 3)[:140]


@pytest.mark.slow
def test_a_tokenizer_with_no_template_gets_the_plain_form(windows):
    with pytest.warns(QuantlabWarning, match="no chat template.*`User: ...`"):
        assert "".join(windows("$A", None)) == "\n\n".join([PLAIN] * 3)[:140]


@pytest.mark.slow
def test_what_a_template_does_to_a_chat_is_checked(windows):
    assert windows("$A", "{{ strftime_now('%d %b %Y') }}" + TEMPLATE)[0][:14] == "01 Jan 2025<sy"
    with pytest.raises(InputError, match=r"line 1: .* refuses this chat \(No system role\)"):
        windows("$A", "{{ raise_exception('No system role') }}")
    with pytest.warns(QuantlabWarning, match="leaves out 3 of the 9 messages, such as the system"):
        windows("$A", TEMPLATE.replace("messages", "messages[1:]"))
    with pytest.raises(InputError, match="leaves out 9 of the 9"):
        windows("$A", TEMPLATE.replace("m.content", "m.content[0].text"))
