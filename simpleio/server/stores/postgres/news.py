"""How one process hears of another's commits on PostgreSQL.

An announcement is both a NOTIFY, on the channel of the process that it is for, and a row in the table
``news``. A process listens if it can. Behind a pooler in transaction mode LISTEN succeeds and then hears
nothing, so the watcher first sends itself a probe. If that does not arrive it polls the table instead, but
only while its process is waiting for something. Whenever announcements may have been missed, the listener is
told that anything may have happened.
"""

import contextlib
import secrets
import threading
import time
from typing import Any

from ...._system.threads import join, persist, spawn
from ....errors import StoreError
from ..contract import StoreListener
from ..remote import PATIENCE_S
from .connections import PostgresConnection, RunStatement
from .schema import NEWS_KEPT_S, Schema

POLL_S = 0.05  # between looks at the table
PROBE_PATIENCE_S = 0.25
CLOSE_LOOK_S = 0.1  # between looks at whether the store has been closed
RECONNECT_S = 0.25
LONGEST_PAYLOAD = 7999  # PostgreSQL's limit


def payload_of(key: str, origin: str, news: str) -> str:
    """An announcement as text without NUL. If too long it is just the origin, which wakes all its polls."""
    payload = f"{origin} {news} {key.encode().hex()}"
    return payload if len(payload) <= LONGEST_PAYLOAD else origin


def _announcement_of(payload: str) -> tuple[str, str] | None:
    try:
        _, news, key = payload.split(" ")
        return bytes.fromhex(key).decode(), news
    except ValueError:
        return None


class PostgresWatcher:
    def __init__(
        self, settings: dict[str, Any], schema: Schema, run: RunStatement, listener: StoreListener
    ) -> None:
        self._settings = settings
        self._schema = schema
        self._run = run
        self._listener = listener
        self._needed = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if not self._needed.is_set():
            with self._lock:
                if self._thread is None:
                    self._thread = spawn("watch", lambda: persist(self._watch))
                self._needed.set()

    def _watch(self) -> None:
        while not self._stopped.is_set():
            try:
                with contextlib.closing(PostgresConnection(self._settings)) as connection:
                    if self._can_hear(connection):
                        self._listen(connection)
                        continue
                self._poll()
            except StoreError:
                self._stopped.wait(RECONNECT_S)

    def _can_hear(self, connection: PostgresConnection) -> bool:
        """The probe has a channel of its own, since a pooler's backend may be left listening to it."""
        if connection.run("SELECT pg_backend_pid()::bigint") == [(connection.backend,)]:
            return True
        channel = f"simpleio_probe_{secrets.token_hex(8)}"
        connection.run(f"LISTEN {channel}")
        self._run(f"NOTIFY {channel}")
        is_heard = bool(connection.notifications(PROBE_PATIENCE_S))
        connection.run(f"UNLISTEN {channel}")
        return is_heard

    def _tell(self, payloads: list[str]) -> None:
        for payload in dict.fromkeys(payloads):
            if payload.partition(" ")[0] == self._listener.origin:  # the table has every process's
                self._listener.announced(_announcement_of(payload))

    def _listen(self, connection: PostgresConnection) -> None:
        listen = f'LISTEN "{self._schema.channels}{self._listener.origin}"'
        connection.run(listen)
        self._listener.announced(None)
        while not self._stopped.is_set():
            self._tell(connection.notifications(CLOSE_LOOK_S))
            if time.monotonic() - connection.used_at > PATIENCE_S:
                connection.run(listen)  # this changes nothing, but fails if the server has gone silent

    def _poll(self) -> None:
        snapshot, asked_at = None, 0.0
        while self._await_need():
            earlier, asked_at = asked_at, time.monotonic()
            if snapshot is None or asked_at - earlier > NEWS_KEPT_S / 2:
                [(snapshot,)] = self._run("SELECT pg_current_snapshot()::text")
                self._listener.announced(None)
            else:
                *news, (snapshot,) = self._schema.call(self._run, "news_since", snapshot)
                self._tell([payload for (payload,) in news])
            self._stopped.wait(POLL_S)

    def _await_need(self) -> bool:
        """Doze while nothing is waiting. False once the store is closed."""
        self._needed.clear()  # before asking, or a wait that began just after the answer would not wake us
        if not self._stopped.is_set() and not self._listener.is_waiting():
            self._needed.wait()
        return not self._stopped.is_set()

    def stop(self) -> None:
        self._stopped.set()
        self._needed.set()
        join([self._thread], 1)
