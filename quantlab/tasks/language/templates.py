"""Put chats through a tokenizer's chat template."""

from collections.abc import Sequence
from datetime import date
from typing import Any

from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.data.chats import Chat

_DATE = "".join(f"|replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "YymdBbAaFHMS")
_FIXED_DATE = "{% macro strftime_now(form) %}{{ form" + _DATE + " }}{% endmacro %}"
"""Some templates write today's date, which would change the samples from day to day."""


def render(chats: Sequence[Chat], tokenizer: Any) -> list[str]:
    """Each chat as text, with the template's special tokens in it."""
    texts = [_render(chat, tokenizer) for chat in chats]
    # A template skips a role that it does not know. It may also cut the reasoning before an answer.
    shown = [
        (chat, message["role"], message["content"].strip()[-20:].split(">")[-1].strip() in text)
        for chat, text in zip(chats, texts, strict=True)
        for message in chat.messages
        if message["content"].strip() and message["role"] not in ("tool", "ipython")
    ]
    if lost := [(chat, role) for chat, role, is_shown in shown if not is_shown]:
        fault = (
            f"the tokenizer's chat template leaves out {len(lost)} of the {len(shown)} messages, "
            f"such as the {lost[0][1]} message of {lost[0][0].where}"
        )
        if len(lost) == len(shown):
            raise InputError(f"{fault}; set `tokenizer` to one whose template takes these chats.")
        warn(f"{fault}.")
    return texts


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
