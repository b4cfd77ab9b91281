"""The durable stores, and what can happen to each.

``restored`` and ``failover`` take it back in time. Each yields once, after the copy is made.
"""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import psycopg
import redis
from programs import need
from support import eventually


class SQLite:
    url = "sqlite:///store.db"
    faults = ("store restored",)

    def __init__(self, programs):
        self.live, self.backup = programs.folder / "store.db", programs.folder / "backup.db"

    def restored(self):
        self._transfer(self.live, self.backup)
        yield
        self._transfer(self.backup, self.live)

    def _transfer(self, source, target):
        with (
            closing(sqlite3.connect(source, timeout=30)) as old,
            closing(sqlite3.connect(target, timeout=30)) as new,
        ):
            old.backup(new)


class Redis:
    faults = ("store restored", "store interrupted", "failover")

    def __init__(self, programs):
        self.programs, self.folder, self.port = programs, programs.folder, None
        self._start()
        self.url, self.port = self.process.url, self.process.port

    def _start(self):
        options = "--appendfsync", "always", "--repl-diskless-sync-delay", 0, "--dir", self.folder
        self.process = self.programs.redis(*options, port=self.port)

    def interrupt(self):
        self.programs.kill(self.process)
        self._start()

    def restored(self):
        with redis.Redis.from_url(self.url) as client:
            client.save()
        yield
        self.programs.kill(self.process)
        shutil.rmtree(self.folder / "appendonlydir", ignore_errors=True)
        (self.folder / "dump.rdb").replace(self.folder / "appendonly.aof")  # which may begin with a snapshot
        self._start()

    def failover(self):
        """A replica stops following, and later takes the primary's address."""
        (folder := self.folder / "replica").mkdir()
        options = "--appendfsync", "always", "--dir", folder, "--replicaof", "127.0.0.1", self.port
        replica = self.programs.redis(*options)
        with redis.Redis.from_url(replica.url) as client:
            eventually(lambda: client.info("replication")["master_link_status"] == "up")
            client.replicaof("NO", "ONE")
            yield
            eventually(lambda: not client.info("persistence")["aof_rewrite_in_progress"])
            self.programs.kill(self.process)
            client.config_set("port", self.port)
        self.process, self.folder = replica, folder


class PostgreSQL:
    faults = ("store restored", "store interrupted", "failover")

    def __init__(self, programs):
        self.programs, self.process = programs, programs.postgres()
        self.url = self.process.url

    def interrupt(self):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )

    def restored(self):
        """Under load, so the restore is tried again if it loses a deadlock."""
        dump = [need("pg_dump"), "--clean", "--schema=simpleio", self.url]
        script = subprocess.run(dump, check=True, capture_output=True).stdout
        yield
        restore = [need("psql"), "--single-transaction", "--set=ON_ERROR_STOP=1", "--file=-", self.url]
        eventually(lambda: subprocess.run(restore, input=script, capture_output=True).returncode == 0)

    def failover(self):
        """A copy of the files takes the primary's address, so transaction numbers go back too."""
        data = self.programs.postgres_copy(self.process)
        yield
        self.programs.stop_postgres(self.process)
        self.process = self.programs.postgres(data, self.process.port)


STORES = {"sqlite": SQLite, "redis": Redis, "postgres": PostgreSQL}
