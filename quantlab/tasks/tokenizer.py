"""Finding and loading the tokenizer that goes with a package."""

from typing import Any

from quantlab.errors import InputError, first_line
from quantlab.files import user_path
from quantlab.mil.package import Package
from quantlab.provenance import source_of


def tokenizer_name(package: Package, given: str | None) -> str:
    """The one given, or else that of the model which the package was converted from."""
    if name := given or source_of(package):
        return name
    raise InputError(
        f"{package.path.name} does not say which tokenizer it needs; set `tokenizer` or "
        "--tokenizer to a hub id or a folder."
    )


def load_tokenizer(name: str) -> Any:
    remedy = "set `tokenizer` or --tokenizer to a hub id, or a folder with a tokenizer.json"
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(str(user_path(name)), trust_remote_code=False)
    except Exception as error:  # transformers and the hub's client raise many kinds.
        raise InputError(
            f"cannot load a tokenizer from {name} ({first_line(error)}); {remedy}."
        ) from error
    # For a folder with no tokenizer files, transformers makes one that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer; {remedy}.")
    return tokenizer
