"""Read the names of models and data sets on the Hugging Face hub."""

import re

from quantlab.support.files import user_path

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `owner/name@revision`. A plain id has no revision, and nor has a path with an @."""
    repository, _, revision = name.partition("@")
    if revision and HUB_ID.fullmatch(repository) and not user_path(name).exists():
        return repository, revision
    return name, None
