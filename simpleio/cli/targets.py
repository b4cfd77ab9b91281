"""Opens what ``inspect`` is pointed at, without creating or migrating it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .._system.access import Access
from .._system.database import application_of
from ..client.outbox.format import FORMAT as OUTBOX
from ..client.outbox.handle import Caretaker, OutboxHandle
from ..queues import Queue
from ..server.stores.sqlite.store import locate
from ..server.visitor import Visitor
from . import arguments


@contextlib.contextmanager
def opened(target: str, access: Access, ttl: float | None) -> Iterator[Visitor | Queue]:
    """Gives a `Visitor` for a store, and the handle for an outbox."""
    arguments.require_shared(target)
    path = file_of(target)
    if path is None or application_of(path) != OUTBOX.application_id:
        url = target if "://" in target else f"sqlite:///{path}"
        with contextlib.closing(Visitor(url, access, ttl)) as visitor:
            yield visitor
    elif access is Access.LOOK:
        yield OutboxHandle(path)
    else:
        with contextlib.closing(Caretaker(path)) as owner:
            yield OutboxHandle(path, owner)


def file_of(target: str) -> Path | None:
    """The SQLite file that a path or a URL names. None for any other kind of store."""
    scheme, separator, rest = target.strip().partition("://")
    if not separator:
        return Path(target).expanduser().resolve()
    return locate(rest)[0] if scheme.lower() == "sqlite" else None
