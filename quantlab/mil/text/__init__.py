"""The reader of `model.mil`, the text form of a program that Core ML's compiler writes.

`tokens` cuts the text up, `syntax` makes a plain tree of it, and `build` checks the tree's
meaning and makes the protobuf.
"""

from quantlab.mil.proto import Message
from quantlab.mil.text.build import build_program
from quantlab.mil.text.syntax import parse
from quantlab.mil.text.tokens import Source


def read_program(text: str | bytes, name: str = "model.mil") -> Message:
    """The `Program` message that a text stands for. Errors call the text `name`."""
    source = Source(text, name)
    return build_program(parse(source), source)
