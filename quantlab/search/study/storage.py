"""Where a study is kept: a run's own SQLite file, or a database that several workers share."""

import logging
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import ExperimentalWarning, StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import URL
from sqlalchemy.exc import IntegrityError, ProgrammingError, SQLAlchemyError

from quantlab.search.study.address import Address
from quantlab.support.cache import cache_lock, fingerprint
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import staged

FORMAT_VERSION = 1

_MISSED_BEATS = 3
_CONNECT_SECONDS = 15
_FAULTS = (SQLAlchemyError, StorageInternalError)


@dataclass(frozen=True)
class Store:
    """`grace_seconds` is how long a worker may be silent. A run's own file has no other worker,
    and so no grace: a trial that is found running there was killed.

    `identity` is that of this run, which a study of the first release does not have yet.
    """

    study: optuna.Study
    storage: RDBStorage
    key: str
    grace_seconds: int | None
    identity: Mapping[str, str]

    @property
    def is_outdated(self) -> bool:
        """Whether its trials may have been measured on other tensors or labels."""
        return bool(_changed(self.study, self.identity))

    def record_identity(self) -> None:
        _record(self.study, self.identity)

    @property
    def is_shared(self) -> bool:
        return self.grace_seconds is not None

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Held by one worker at a time."""
        return cache_lock(f"{self.key}.{name}") if self.is_shared else nullcontext()

    def copy_to(self, file: Path) -> None:
        with staged(file) as draft:
            copy = RDBStorage(_sqlite(draft).render_as_string())
            try:
                name = self.study.study_name
                optuna.copy_study(from_study_name=name, from_storage=self.storage, to_storage=copy)
            finally:
                copy.engine.dispose()


@contextmanager
def open_store(
    place: Path | Address,
    name: str,
    identity: Mapping[str, str],
    objectives: Sequence[str],
    heartbeat: int,
    released: Mapping[str, str],
) -> Iterator[Store]:
    """The study `name`, which must be new or have been made for the same `identity`.

    `released` is that identity as the first release would have stored it.
    """
    is_shared, key = isinstance(place, Address), fingerprint(name, identity)
    try:
        with _quiet():
            storage = _connect(place, heartbeat if is_shared else None)
            try:
                study = optuna.create_study(
                    storage=storage,
                    study_name=name,
                    directions=["minimize"] * len(objectives),
                    load_if_exists=True,
                )
                _check_identity(study, identity, released, objectives, place)
                grace = _MISSED_BEATS * heartbeat if is_shared else None
                yield Store(study, storage, key, grace, identity)
            finally:
                storage.engine.dispose()
    except _FAULTS as error:
        cause = error.__cause__ if isinstance(error, StorageInternalError) else error
        reason = first_line(getattr(cause, "orig", None) or cause or error)
        if isinstance(place, Path):
            raise InputError(
                f"the study in {place} cannot be used ({reason}); if the file is damaged, move it "
                "away or choose another folder."
            ) from error
        # Not chained, as a driver's own error may quote the password.
        raise InputError(
            f"the database {place} cannot be used ({place.scrubbed(reason)}); check "
            "`search.storage`, and that the server is running and can be reached."
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _sqlite(file: Path) -> URL:
    return URL.create("sqlite", database=str(file))


def _connect(place: Path | Address, heartbeat: int | None) -> RDBStorage:
    url = _sqlite(place) if isinstance(place, Path) else place.url
    options: dict[str, Any] = {}
    if url.get_backend_name() in ("postgresql", "mysql") and "connect_timeout" not in url.query:
        # A connection may lie idle for an hour, while a package is rebuilt.
        options = {"connect_args": {"connect_timeout": _CONNECT_SECONDS}, "pool_pre_ping": True}

    def connect() -> RDBStorage:
        grace = heartbeat and _MISSED_BEATS * heartbeat
        text = url.render_as_string(hide_password=False)
        return RDBStorage(text, options, heartbeat_interval=heartbeat, grace_period=grace)

    if isinstance(place, Path):
        return connect()
    try:
        with cache_lock("tables"):
            try:
                return connect()
            except (IntegrityError, ProgrammingError):
                time.sleep(2)  # A worker with another cache is making the tables.
                return connect()
    except ImportError:
        package = "quantlab's extra `postgres`" if place.is_postgres else "its Python driver"
        raise InputError(f"the database {place} needs {package}; install it.") from None


def _check_identity(
    study: optuna.Study,
    identity: Mapping[str, str],
    released: Mapping[str, str],
    objectives: Sequence[str],
    place: Path | Address,
) -> None:
    stored = study.user_attrs.get("identity")
    remedy = (
        "Choose another folder, or start afresh with --force."
        if isinstance(place, Path)
        else "Name a new study in `search.study`."
    )
    label = f"the study '{study.study_name}' in {place}"
    if stored is None and (study.trials or len(study.directions) != len(objectives)):
        raise InputError(f"{label} is not one of quantlab's. {remedy}")
    if stored is None:
        study.set_metric_names(list(objectives))
        _record(study, identity)
    elif stored.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{label} is from a newer quantlab; upgrade this one.")
    elif changed := min(_changed(study, identity), _changed(study, released), key=len):
        raise InputError(
            f"{label} cannot be resumed, as this has changed: {', '.join(changed)}. {remedy}"
        )


def _changed(study: optuna.Study, identity: Mapping[str, str]) -> list[str]:
    stored = study.user_attrs["identity"]
    return [key for key in identity if stored.get(key) != identity[key]]


def _record(study: optuna.Study, identity: Mapping[str, str]) -> None:
    study.set_user_attr("identity", {"format_version": FORMAT_VERSION, **identity})
