"""The durable stores, and what can happen to each."""

import shutil
import sqlite3
from contextlib import closing

import psycopg
import redis


class SQLite:
    url = "sqlite:///store.db"
    faults = ("store restored",)

    def __init__(self, programs):
        self.live, self.backup = programs.folder / "store.db", programs.folder / "backup.db"

    def copy(self):
        self._transfer(self.live, self.backup)

    def restore(self):
        self._transfer(self.backup, self.live)

    def _transfer(self, source, target):
        with closing(sqlite3.connect(source, 30)) as old, closing(sqlite3.connect(target, 30)) as new:
            old.backup(new)


class Redis:
    faults = ("store restored", "store interrupted")

    def __init__(self, programs):
        self.programs, self.folder = programs, programs.folder
        self._start(None)
        self.url = self.process.url

    def _start(self, port):
        self.process = self.programs.redis("--appendfsync", "always", port=port)

    def interrupt(self):
        self.programs.kill(self.process)
        self._start(self.process.port)

    def copy(self):
        with redis.Redis.from_url(self.url) as client:
            client.save()

    def restore(self):
        self.programs.kill(self.process)
        shutil.rmtree(self.folder / "appendonlydir", ignore_errors=True)
        (self.folder / "dump.rdb").replace(self.folder / "appendonly.aof")  # which may begin with a snapshot
        self._start(self.process.port)


class PostgreSQL:
    faults = ("store interrupted",)

    def __init__(self, programs):
        self.url = programs.postgres().url

    def interrupt(self):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )


STORES = {"sqlite": SQLite, "redis": Redis, "postgres": PostgreSQL}
