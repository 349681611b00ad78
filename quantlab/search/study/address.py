"""A database's URL, which shows itself only without its password."""

import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

from quantlab.support.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy import URL

_SECRET_OPTION = re.compile(r"passw|pwd|secret|token", re.IGNORECASE)


class Address:
    def __init__(self, given: "URL") -> None:
        self.given = given

    @property
    def is_postgres(self) -> bool:
        return self.given.get_backend_name() in ("postgresql", "postgres")

    @property
    def url(self) -> "URL":
        """What to connect to. SQLAlchemy's versions differ in their driver for PostgreSQL."""
        if not self.is_postgres or "+" in self.given.drivername:
            return self.given
        driver = "psycopg2" if find_spec("psycopg2") and not find_spec("psycopg") else "psycopg"
        return self.given.set(drivername=f"postgresql+{driver}")

    def scrubbed(self, text: str) -> str:
        options = self.given.normalized_query
        secrets = [value for key in self._secret_options for value in options[key]]
        for secret in filter(None, [self.given.password, *secrets]):
            text = text.replace(secret, "***")
        return text

    @property
    def _secret_options(self) -> list[str]:
        return [key for key in self.given.query if _SECRET_OPTION.search(key)]

    def __repr__(self) -> str:
        url = self.given.difference_update_query(self._secret_options)
        return url._replace(password=None).render_as_string()


def parse_address(text: str) -> Address:
    """No message quotes the text, which may hold a password."""
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    if text.count("@") > 1:
        raise InputError("the URL has more than one @; write one in a name or password as %40.")
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise InputError(
            "this is not a database's URL; write it as postgresql://USER:PASSWORD@HOST/DATABASE "
            "or sqlite:///FILE."
        ) from None
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise InputError("a study must outlive its run, so give SQLite a file: sqlite:///FILE.")
    return Address(url)
