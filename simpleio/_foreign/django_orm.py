"""Looks after Django's database connections on threads that outlive a request.

Django keeps a connection for each thread, and replaces a dead one only between its own requests. Import this
module only in a process that has imported ``django.db``.

A connection that is in a transaction is left alone, as in a ``TestCase``: closing it would lose the work.
"""

from collections.abc import Iterator
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.db import connections


def release_connections() -> None:
    """Close this thread's connections, or return them to their pools. Django opens others when needed."""
    for connection in _idle_connections():
        connection.close()


async def release_async_connections() -> None:
    """Likewise for the thread of the async ORM."""
    await sync_to_async(release_connections)()


def run_with_this_threads_orm(function: Any, *arguments: object) -> Any:
    """Run an async function to its end. Its queries come back to this thread, and so to its transaction."""
    return async_to_sync(function)(*arguments)


async def drop_dead_connections() -> None:
    """For the thread of the async ORM. Other tasks share it, so a connection that works must stay open."""
    if settings.configured:
        await sync_to_async(_drop_dead_connections)()


def _drop_dead_connections() -> None:
    for connection in _idle_connections():
        if not connection.is_usable():
            connection.close()


def _idle_connections() -> Iterator[Any]:
    for connection in connections.all(initialized_only=True) if settings.configured else ():
        if connection.connection is not None and connection.autocommit:
            yield connection
