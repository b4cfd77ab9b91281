"""Looks after Django's database connections on threads that outlive a request.

Django keeps a connection for each thread, and replaces a dead one only between its own requests. Each
function here does nothing in a process that has not loaded the ORM.

A connection that is in a transaction is left alone, as in a ``TestCase``: closing it would lose the work.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def is_loaded() -> bool:
    return (
        hasattr(sys.modules.get("django.db"), "connections")
        and sys.modules["django.conf"].settings.configured
    )


def release_connections() -> None:
    """Close this thread's connections, or return them to their pools. Django opens others when needed."""
    for connection in _idle_connections():
        connection.close()


def recycle_connections() -> None:
    """As Django does before and after a request, for a thread of ours that runs handlers.

    A connection that was left out of autocommit would keep its locks for good. pytest-django leaves one so,
    if a test ends while it is being opened.
    """
    for connection in _open_connections():
        if connection.autocommit and connection.settings_dict["CONN_MAX_AGE"] != 0:
            connection.close_if_unusable_or_obsolete()
        elif not connection.in_atomic_block:
            connection.close()


async def release_async_connections() -> None:
    """Likewise for the thread of the async ORM."""
    await _on_its_thread(release_connections)


async def drop_dead_connections() -> None:
    """For the thread of the async ORM. Other tasks share it, so a connection that works must stay open."""
    await _on_its_thread(_drop_dead_connections)


def run_to_its_end(function: Any, *arguments: object) -> Any:
    """Run an async function. Its queries come back to this thread, and so to this thread's transaction."""
    if is_loaded():
        from asgiref.sync import async_to_sync

        return async_to_sync(function)(*arguments)
    import asyncio

    return asyncio.run(function(*arguments))


async def _on_its_thread(job: Callable[[], None]) -> None:
    if is_loaded():
        from asgiref.sync import sync_to_async

        await sync_to_async(job)()


def _drop_dead_connections() -> None:
    for connection in _idle_connections():
        if not connection.is_usable():
            connection.close()


def _idle_connections() -> Iterator[Any]:
    return (connection for connection in _open_connections() if connection.autocommit)


def _open_connections() -> Iterator[Any]:
    for connection in sys.modules["django.db"].connections.all(initialized_only=True) if is_loaded() else ():
        if connection.connection is not None:
            yield connection
