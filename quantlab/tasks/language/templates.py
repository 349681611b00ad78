"""Put chats through a tokenizer's chat template."""

from collections.abc import Iterable, Iterator
from datetime import date
from typing import Any

from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.data.chats import Chat

_TOOL_ROLES = ("tool", "ipython")
_DATE = "".join(f"|replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "YymdBbAaFHMS")
_FIXED_DATE = "{% macro strftime_now(form) %}{{ form" + _DATE + " }}{% endmacro %}"
"""Some templates write today's date, which would change the samples from day to day."""


def render(chats: Iterable[Chat], tokenizer: Any) -> Iterator[str]:
    """Each chat as text, with the template's special tokens in it."""
    count, lost, example = 0, 0, ""
    for chat in chats:
        yield (text := _render(chat, tokenizer))
        # A template skips a role that it does not know. It may also cut the reasoning before an
        # answer.
        for message in chat.messages:
            if (content := message["content"].strip()) and message["role"] not in _TOOL_ROLES:
                count += 1
                if content[-20:].split(">")[-1].strip() not in text:
                    lost += 1
                    example = example or f"the {message['role']} message of {chat.where}"
    if lost:
        fault = (
            f"the tokenizer's chat template leaves out {lost} of the {count} messages, such as "
            f"{example}"
        )
        if lost == count:
            raise InputError(f"{fault}; set `tokenizer` to one whose template takes these chats.")
        warn(f"{fault}.")


def _render(chat: Chat, tokenizer: Any) -> str:
    try:
        template = tokenizer.get_chat_template(tools=chat.tools)
        if "strftime_now" in template:
            template = _FIXED_DATE + "\n" + template
        return tokenizer.apply_chat_template(
            chat.messages, tools=chat.tools, chat_template=template, tokenize=False
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise InputError(
            f"{chat.where}: the tokenizer's chat template refuses this chat ({first_line(error)}); "
            "correct or remove it."
        ) from error
