"""Read a chat, as OpenAI or ShareGPT write one, into the messages that chat templates take."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.columns import Row

CHAT_COLUMNS = ("messages", "conversations", "conversation")

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
    "function_call": "assistant",
}
_WRITTEN_LIST = re.compile(r"\s*\[\s*[{\]]")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")


@dataclass(frozen=True)
class Chat:
    """Each message has a `role` and a string as its `content`. `where` names the row."""

    where: str
    messages: list[dict[str, Any]]
    tools: Any = None

    @property
    def plain(self) -> str:
        """The form for a model with no chat template."""
        return "\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in self.messages)


def is_chat(cell: object) -> bool:
    """Whether a cell starts with a message of a known role."""
    first = messages[0] if (messages := _listed(cell)) else None
    return isinstance(first, Mapping) and _role(first) is not None and _has_content(first)


def warn_of_plain_form(name: str, reason: str) -> None:
    warn(
        f"{name} holds chats, but {reason}, so each message is written in a plain form, as a line "
        "such as `User: ...` or `Assistant: ...`."
    )


def read_entry(row: Row, expects_chat: bool) -> str | Chat | None:
    """A row's text or chat. None if it has neither."""
    cell = row.cells.get("text")
    if isinstance(cell, str) and not expects_chat:
        return row.text("text")
    if (listed := _listed(cell)) is None:
        if isinstance(cell, str) and _WRITTEN_LIST.match(cell):
            raise InputError(f"{row.where}: the chat is not a JSON list of messages; correct it.")
        text = row.text("text")
        return text if text and text.strip() else None
    if not listed:
        return None
    messages = [_message(message, row) for message in listed]
    if (system := row.text("system")) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _parsed(row.cells.get("tools"))
    return Chat(row.where, messages, tools if tools and isinstance(tools, list) else None)


def _listed(cell: object) -> list[Any] | None:
    """A cell's list of objects. `datasets` once stored one as an object of lists."""
    if isinstance(cell, str) and _WRITTEN_LIST.match(cell):
        cell = _parsed(cell)
    if isinstance(cell, Mapping) and cell and all(isinstance(v, list) for v in cell.values()):
        cell = [dict(zip(cell, values, strict=True)) for values in zip_longest(*cell.values())]
    return cell if isinstance(cell, list) and (not cell or isinstance(cell[0], Mapping)) else None


def _has_content(message: Mapping[str, Any]) -> bool:
    return bool(message.keys() & {*_CONTENT_KEYS, "tool_calls"})


def _parsed(cell: object) -> Any:
    """A table without nested types holds a list as JSON or, from pandas, as Python prints it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(str(cell).strip())
    return cell


def _role(message: Mapping[str, Any]) -> str | None:
    written = next((message[key] for key in _ROLE_KEYS if message.get(key)), None)
    return _ROLES.get(str(written).strip().lower())


def _message(written: object, row: Row) -> dict[str, Any]:
    if not isinstance(written, Mapping) or (role := _role(written)) is None:
        raise InputError(
            f"{row.where}: the message {str(written)[:60]} has no `role` or `from` that is system, "
            "user, human, assistant, gpt or tool; correct it, or set `column` to a column of text."
        )
    if not _has_content(written):
        raise InputError(f"{row.where}: a message has no `content` or `value`; correct it.")
    # In Parquet every message has every key, and a template would take a null for a value.
    message = {key: value for key, value in written.items() if value is not None}
    content = next((message[key] for key in _CONTENT_KEYS if key in message), "")
    parts = content if isinstance(content, list) else [content]
    others = {k: v for k, v in message.items() if k not in (*_ROLE_KEYS, *_CONTENT_KEYS)}
    if isinstance(calls := others.pop("tool_calls", None), list) and calls:
        others["tool_calls"] = list(map(_call, calls))
    return {"role": role, "content": "".join(_text_of(part, row) for part in parts)} | others


def _call(call: Any) -> Any:
    """OpenAI's format holds a call's arguments as JSON text, but templates take an object."""
    with suppress(TypeError, KeyError):
        function = call["function"]
        return call | {"function": function | {"arguments": _parsed(function["arguments"])}}
    return call


def _text_of(part: object, row: Row) -> str:
    if isinstance(part, Mapping) and part.get("text") is None:
        kind = str(part.get("type"))
        if any(medium in kind for medium in ("image", "audio", "video", "file")):
            warn("the chats hold images, audio or files, which are left out of their text.")
            return ""
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError(f"{row.where}: a message holds {str(part)[:60]}, which is not text.")
    return row.text("text", text) or ""
