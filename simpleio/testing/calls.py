"""Tests of a server that need no client, socket or thread."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from msgspec import Raw

from .. import Server, options
from .._foreign import django_orm
from .._system.threads import running_handlers
from ..errors import Error, RemoteError, Retry
from ..handlers import Unfinished
from ..protocol.bodies.codec import Codec
from ..protocol.headers import checked
from ..protocol.ids import new_token
from ..protocol.messages import Envelope, date
from ..server.stores.memory import MemoryStore


def call(
    server: Server,
    user: str | int | UUID,
    body: Any = None,
    event: str | None = None,
    *,
    headers: Mapping[str, str] | None = None,
    id: str | None = None,
) -> Any:
    """Run the handler of a message from ``user``, on this thread and so in its transaction.

    The body and the returned reply pass through JSON. It raises what a client would get, such as
    ``RemoteError``, or the `Retry` that would keep a client waiting. Give two calls one ``id`` to repeat a
    message, as after a crash. An async handler gets an event loop of its own.
    """
    _require_no_loop()
    options.message(event, None)
    runtime, codec = server._runtime(), Codec(server._rules.max_message_size, None)  # as a client's is
    runtime.staging.keep_first_times_here()
    envelope = Envelope(id or new_token(), Raw(codec.encode(body)), event)
    envelope.headers = None if headers is None else checked(headers)
    now, name = date(int(time.time() * 1000)), server._user(user)
    with running_handlers():
        try:
            ack = runtime.handlers.run(server, envelope, True, now, name, "test")
        except Unfinished as unfinished:
            ack = django_orm.run_to_its_end(runtime.handlers.finish, server, unfinished)
    if isinstance(ack, Retry):
        raise ack
    if ack.error is not None:
        raise RemoteError(ack.error, data=codec.decode(ack.data))
    return codec.decode(ack.body)


def _require_no_loop() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise Error("call blocks, so in async code use asyncio.to_thread(call, ...), or Django's sync_to_async")


def clear(server: Server) -> None:
    """Empty a server's ``memory://`` store between tests. For any other store it raises ``Error``."""
    runtime = server._runtime()
    if not isinstance(runtime.store, MemoryStore):
        raise Error(f"clear empties only memory://, and this server's store is {runtime.store.name}")
    runtime.store.clear()
    runtime.staging.first_times.clear()
    runtime.announced(None)
