"""A SQLite file is whole by itself, and the manual's commands back up and restore each store."""

import contextlib
import re
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
import redis
import requests
from programs import need
from support import PATIENCE, eventually, free_port

MANUAL = (Path(__file__).parents[2] / "docs/recipes.rst").read_text()

SITE = """
import simpleio
server = simpleio.Server("sqlite:///hub.db", authenticate=simpleio.server.anonymous)

def wsgi(environ, start):
    server.send("ann")
    start("200 OK", [])
    return []

async def asgi(scope, receive, send):
    await server.asend("ann")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
"""


def rows_in_a_copy(programs, name, table):
    """Another process copies it, since to close a file drops this one's locks on it."""
    copy = programs.folder / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    assert programs.start("cp", name, copy).wait(PATIENCE) == 0
    with contextlib.closing(sqlite3.connect(copy / name)) as file, contextlib.suppress(sqlite3.DatabaseError):
        return file.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0]


@pytest.mark.parametrize("host", ["gunicorn", "uvicorn"])
def test_the_file_is_whole_after_a_web_server_stops(programs, host):
    programs.write("hub.py", SITE)
    web = programs.gunicorn("hub:wsgi", workers=2) if host == "gunicorn" else programs.uvicorn("hub:asgi")
    for _ in range(20):
        requests.get(web.url, timeout=PATIENCE).raise_for_status()
    web.send_signal(signal.SIGTERM)
    web.wait(PATIENCE)
    assert rows_in_a_copy(programs, "hub.db", "entries") == 20


def test_the_file_is_whole_after_an_exit_while_another_process_has_it_open(programs, new_server, tmp_path):
    new_server(f"sqlite:///{tmp_path}/hub.db").online()
    programs.run(f"{SITE}\nserver.send_many('ann', range(20))")
    assert rows_in_a_copy(programs, "hub.db", "entries") == 20


def test_a_store_and_an_outbox_are_whole_once_idle(programs, new_server, new_client, tmp_path):
    server = new_server(f"sqlite:///{tmp_path}/hub.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "hub.db", isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM entries")  # it is in the way at first
        server.send_many("ann", range(20))
        new_client(f"http://127.0.0.1:{free_port()}/", outbox=tmp_path / "outbox.db").send_many(range(20))
        eventually(lambda: rows_in_a_copy(programs, "outbox.db", "messages") == 20)
        reader.rollback()
        eventually(lambda: rows_in_a_copy(programs, "hub.db", "entries") == 20)


def follow_manual(programs, start, url=""):
    """Runs the manual's one command that starts like this."""
    [command] = re.findall(rf"^ +({re.escape(start)}.*)$", MANUAL, re.MULTILINE)
    program, _, rest = command.partition(" ")
    assert programs.start("sh", "-c", f"{need(program)} {rest}", env={"URL": url}).wait(PATIENCE) == 0


def fill_and_back_up(server, back_up):
    server.join("ann", "news")
    server.send_many("ann", ["small", "large" * 1000])
    back_up()
    server.leave("ann", "news")
    server.send("ann", "too late")
    server.close()


def assert_restored(server):
    server.publish("news", "after")
    assert [message.body for message in server.mailbox("ann").peek()] == ["small", "large" * 1000, "after"]


def test_sqlite_is_backed_up_and_restored(programs, new_server, tmp_path):
    url = f"sqlite:///{tmp_path}/hub.db"
    fill_and_back_up(
        new_server(url), lambda: follow_manual(programs, 'sqlite3 hub.db ".timeout 5000" ".backup')
    )
    follow_manual(programs, 'sqlite3 hub.db ".restore')
    assert_restored(new_server(url))


def test_postgresql_is_backed_up_and_restored(programs, new_server, postgres_server):
    command = [need("psql"), "-qc", "CREATE DATABASE backed_up", postgres_server.url]
    assert programs.start(*command).wait(PATIENCE) == 0
    url = postgres_server.url.rpartition("/")[0] + "/backed_up"
    fill_and_back_up(new_server(url), lambda: follow_manual(programs, "pg_dump", url))
    follow_manual(programs, "pg_restore", url)
    assert_restored(new_server(url))


def test_redis_is_backed_up_and_restored(programs, new_server, tmp_path):
    def has_written_its_log():
        info = admin.info("persistence")
        return info["aof_enabled"] and not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])

    old = programs.redis("--repl-diskless-sync-delay", 0)
    fill_and_back_up(
        new_server(old.url), lambda: follow_manual(programs, 'redis-cli -u "$URL" --rdb', old.url)
    )
    programs.kill(old)
    (tmp_path / "restored").mkdir()
    shutil.copy(tmp_path / "backup.rdb", tmp_path / "restored/dump.rdb")
    new = programs.redis("--dir", "restored", "--appendonly", "no")
    follow_manual(programs, 'redis-cli -u "$URL" CONFIG', new.url)
    with redis.Redis.from_url(new.url) as admin:
        eventually(has_written_its_log)
    programs.kill(new)
    assert_restored(new_server(programs.redis("--dir", "restored").url))
