"""A year of ordinary use, on a fast clock, leaves a store as small and a message as cheap as two months do.

Every month is the same, but for the names of those who come and go. So whatever grows is a leak.
"""

import contextlib
import re
import secrets
import socket
import sqlite3
import struct
import subprocess
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
import redis
import werkzeug.test
from peers import Reader
from programs import need

import simpleio

HOUR, DAY = 3600, 86_400
SECOND_MONTH, YEAR = 8, 52  # weeks
LARGE = "x" * 2000  # a store keeps such a body apart from its entry

# Redis and PostgreSQL both tell the time by this call. libfaketime cannot start beside Redis's allocator.
GETTIMEOFDAY = """
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

static volatile long long *ahead;

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    struct timespec real;
    if (!ahead) ahead = mmap(0, sizeof *ahead, PROT_READ, MAP_SHARED, open(AHEAD, O_RDONLY), 0);
    clock_gettime(CLOCK_REALTIME, &real);
    now->tv_sec = real.tv_sec + *ahead;
    now->tv_usec = real.tv_nsec / 1000;
    return 0;
}
"""


class FastClock:
    """The wall clock of this process, which is SQLite's, and of the programs started with `environment`."""

    def __init__(self, folder, monkeypatch):
        self._ahead, self._file = 0, folder / "ahead"
        self._file.write_bytes(struct.pack("q", 0))
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + self._ahead)

    def environment(self):
        library = self._file.with_name("clock.so")
        command = [need("cc"), "-shared", "-fPIC", f'-DAHEAD="{self._file}"', "-o", library, "-xc", "-"]
        subprocess.run(command, input=GETTIMEOFDAY, text=True, check=True)
        for path in (library.parent, library, self._file):
            path.chmod(0o755)  # PostgreSQL may run as another user
        return {"LD_PRELOAD": str(library)}

    def skip(self, seconds):
        self._ahead += seconds
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", self._ahead))


class Sqlite:
    """Each store gives two ``urls``, the size of each table, and a URL whose traffic is counted."""

    def __init__(self, programs, clock):
        self.urls = [f"sqlite:///{programs.folder}/{name}.db?sync=off" for name in ("logins", "visitors")]

    def sizes(self, url):
        sizes = Counter()
        with contextlib.closing(sqlite3.connect(urlsplit(url).path[1:])) as database:
            tables = {
                name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type='table'")
            }
            for table in tables - {"news"}:  # a ring of fixed length, which a year does not fill
                for row in database.execute(f"SELECT * FROM {table}"):
                    sizes.update(size_of(table, row))
        return sizes

    @contextlib.contextmanager
    def metered(self, url, traffic):
        connect, caller = sqlite3.connect, threading.current_thread()

        def count(**amounts):
            if threading.current_thread() is caller:  # others look for news, at their own pace
                traffic.update(amounts)

        def connect_and_count(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_trace_callback(lambda statement: count(trips=1, bytes=len(statement)))
            connection.row_factory = lambda cursor, row: count(bytes=weight(row)) or row
            return connection

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sqlite3, "connect", connect_and_count)
            yield url


class Remote:
    @contextlib.contextmanager
    def metered(self, url, traffic):
        port = urlsplit(url).port

        def copy(source, sink, trips):
            with contextlib.suppress(OSError), source:
                while data := source.recv(1 << 20):
                    traffic.update(trips=trips, bytes=len(data))
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_RDWR)

        def relay(listener):
            with contextlib.suppress(OSError):
                while True:
                    near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                    threading.Thread(target=copy, args=(near, far, 1), daemon=True).start()
                    threading.Thread(target=copy, args=(far, near, 0), daemon=True).start()

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=relay, args=[listener], daemon=True).start()
            yield url.replace(f":{port}/", f":{listener.getsockname()[1]}/")
            listener.shutdown(socket.SHUT_RDWR)


class Redis(Remote):
    def __init__(self, programs, clock):
        url = programs.redis(env=clock.environment()).url
        self.urls = [url, url.removesuffix("0") + "1"]

    def sizes(self, url):
        """A table is the keys of one kind, and a row is a field or a member."""
        sizes = Counter()
        with redis.Redis.from_url(url) as client:
            readers = {
                b"hash": lambda key: client.hgetall(key).items(),
                b"set": lambda key: zip(client.smembers(key)),
                b"zset": lambda key: client.zrange(key, 0, -1, withscores=True),
                b"string": lambda key: [[client.get(key)]],
                b"none": lambda key: [],
            }
            for key in client.keys("*"):
                if client.pttl(key) == -1:  # the others are locks, which Redis removes in a moment
                    table = key.decode().rpartition("}:")[2].removeprefix("v3:").partition(":")[0]
                    sizes[table, "keys"] += key.count(b":") > 3  # the others are one for each tag
                    for row in readers[client.type(key)](key):
                        sizes.update(size_of(table, row))
        return sizes


class Postgres(Remote):
    def __init__(self, programs, clock):
        url = programs.postgres(env=clock.environment()).url
        self.urls = [f"{url}?schema={name}" for name in ("logins", "visitors")]

    def sizes(self, url):
        sizes = Counter()
        address, _, schema = url.partition("?schema=")
        with psycopg.connect(address) as database:
            tables = database.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
            for (table,) in tables.fetchall():
                for row in database.execute(f"SELECT * FROM {schema}.{table}"):
                    sizes.update(size_of(table, row))
        return sizes


def size_of(table, row):
    """A topic's trail is a ring of fixed length, which a year does not fill."""
    is_trail = re.search(r"trail \d+['\"]", repr(row))
    return {} if is_trail else {(table, "rows"): 1, (table, "bytes"): weight(row)}


def weight(row):
    return sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)


class Run:
    """One run of a client, written from the protocol's description. It is killed by being left alone."""

    def __init__(self, server, user, id=None, **fields):
        self.id = id or secrets.token_hex(6)
        self._http = werkzeug.test.Client(server, use_cookies=False)
        self._headers = {"Prefer": "wait=0", "X-User": user}
        stream = secrets.token_hex(6)
        self._fields = {"client": self.id, "stream": stream, "run": stream, "floor": 1, **fields}
        self._fields["session"] = self._post(poll=False)["session"]

    def _post(self, *messages, **fields):
        body = {**self._fields, "messages": messages, **fields}
        response = self._http.post(json=body, headers=self._headers)
        assert response.status_code == 200, response.text
        return response.json

    def call(self, body):
        message = {"type": "user", "id": f"{self._fields['stream']}.{self._fields['floor']}", "body": body}
        assert [ack["body"] for ack in self._post(message, poll=False)["messages"]] == [body]
        self._fields["floor"] += 1

    def fetch(self):
        answer = self._post()
        self._fields["cursor"], self.missed = answer["cursor"], answer.get("missed", False)
        return answer["messages"]

    def handle(self, **ack):
        messages = self.fetch()
        self._post(*({"type": "ack", "id": each["id"], **ack} for each in messages), poll=False)
        return [message["body"] for message in messages]

    def close(self, **fields):
        self._post(bye=True, **fields)


def site(url, authenticate=lambda request: request.headers["X-User"]):
    server = simpleio.Server(url, authenticate=authenticate)
    server.on()(lambda message: message.body)
    server.may_subscribe(lambda user, topic: True)
    server.may_work(lambda user, queue: True)
    return contextlib.closing(server)


def use_tabs(server, user):
    """A page says ``chosen`` only as it leaves, since it cannot tell a reload from the end."""
    page = Run(server, user)
    page.call(LARGE)
    page.close(chosen=True)
    server.send(user, "between two pages", client=page.id)
    page = Run(server, user, page.id)
    assert "between two pages" in page.handle()
    page.close(chosen=True)
    Run(server, user).fetch()  # this tab crashes


def run_scripts(server):
    closes, is_killed = Run(server, "alice", receive=False), Run(server, "alice")
    closes.call("report")
    closes.close()
    is_killed.call(LARGE)


def send_and_end(url):
    with site(url) as sender:
        sender.send_many("alice", [LARGE] * 2, client="daemon")


def run_daemon(server):
    """It was away while last week's news expired. It is restarted twice, and refuses some messages."""
    daemon = Run(server, "alice", "daemon", chosen=True)
    daemon.handle(body=LARGE)
    missed = daemon.missed
    for ack in ({"body": LARGE}, {"error": "refused", "data": {"why": 1}}):
        daemon.close()
        server.send("alice", LARGE, client="daemon")
        server.publish("news", LARGE)
        daemon = Run(server, "alice", "daemon", chosen=True)
        assert daemon.handle(**ack) == [LARGE, LARGE]
    server.publish("news", "unread")
    return missed


def come_and_go(server, week):
    """One user drifts away. Another's account is closed, and one of alice's machines is retired."""
    drifter, leaver = f"drifter {week:02}", f"leaver {week:02}"
    Run(server, drifter).close(chosen=True)
    server.send(drifter, LARGE)
    server.join(leaver, "news")
    server.join(leaver, f"team {week:02}")
    Run(server, leaver, "laptop", chosen=True).call(LARGE)
    Run(server, "alice", f"machine {week:02}", chosen=True).close()
    server.publish("news", LARGE)
    server.forget(f"leaver {week - 1:02}")
    server.forget("alice", f"machine {week - 1:02}")


def visit(server, week):
    """Anonymous visitors join a channel, and never leave it."""
    runs = [Run(server, "", f"visitor {week:02} {number}", chosen=number == 3) for number in range(4)]
    page, script, killed, named = runs
    for run in runs:
        server.join(run.id, "lobby")
    assert server.publish("lobby", LARGE) == []
    assert page.handle() == [LARGE]
    page.close(chosen=True)
    script.close()
    killed.call(LARGE)
    named.close()


def use_topics(server, url, week):
    """One topic lasts, with keys that come and go. Others are used for a week, dropped, or only looked at."""
    board, ticket = server.topic("board", keep=20), server.topic(f"ticket {week:02}")
    laptop = Reader(server, "board", since=board.position())
    for number in range(4):
        board.publish(LARGE, key="status"), board.publish(number, ttl=30 * DAY)
    board.publish(True, key=f"typing {week:02}", ttl=3)
    board.publish(LARGE, key=f"banner {week:02}"), board.publish(None, key=f"banner {week - 1:02}")
    assert laptop.read()[:5] == [0, 1, 2, LARGE, 3]
    ticket.publish(LARGE), ticket.publish(LARGE, key="status")
    server.topic(f"ticket {week - 1:02}").drop()
    server.topic(f"unused {week:02}").position()
    server.disconnect(f"leaver {week:02}")
    with site(url) as worker:  # which notes itself in the topic, and is gone next week
        http = werkzeug.test.Client(worker)
        with http.get(query_string="topic=board", headers={"X-User": "alice"}, multithread=True) as stream:
            board.publish("live", key="status")
            assert any(b"data: live" in part for part in stream.response)


def work(server, queue, run, number, **fields):
    """One request of a worker. Gives the claims that it brings."""
    body = {"queue": queue, "worker": "runner", "run": run, "number": number, **fields}
    headers = {"Prefer": "wait=0", "X-User": "alice"}
    response = werkzeug.test.Client(server).post(query_string="simpleio=work", json=body, headers=headers)
    assert response.status_code == 200, response.text
    return [job["claim"] for job in response.json.get("jobs", [])]


def use_queues(server, url, week):
    """A pool's jobs end in every way. A machine with its own queue is switched off for good, in a job."""
    pool, machine, run = server.queue("pool"), server.queue(f"machine {week:02}"), f"run{week:02}"
    pool.submit(LARGE, id=f"nightly {week:02}"), pool.submit_many([LARGE] * 3)
    pool.submit(LARGE, delay=HOUR), pool.submit(LARGE).cancel()
    with site(url) as waiter, pytest.raises(TimeoutError):  # which notes itself in the queue
        waiter.queue("pool").job(f"nightly {week:02}").result(0)
    done, failed, put_off, left = work(server, "pool", run, 1, free=4)
    reports = [{"claim": done, "result": LARGE}, {"claim": failed, "error": "no"}]
    reports.append({"claim": put_off, "retry": 60})
    work(server, "pool", run, 2, finished=reports, holding=[left], progress={left: 1}, bye=True)
    work(server, "pool", f"killed{week:02}", 1, free=1)
    machine.submit(LARGE)
    assert work(server, machine.name, run, 1, free=1)


def cost_of_a_message(store, url):
    """The least of several, since the sweep has traffic of its own. The first has no ack to forget."""
    traffic, costs = Counter(), []
    with store.metered(url, traffic) as metered_url, site(metered_url) as server:
        run = Run(server, "alice")
        run.handle()
        for number in range(10):
            before = traffic.copy()
            server.send("alice", number)
            assert run.handle() == [number]
            run.call(number)
            server.topic("board").publish(number, key="status")
            server.queue("pool").submit(number).cancel()
            costs.append(traffic - before)
        run.close()
    return {unit: min(cost[unit] for cost in costs[1:]) for unit in ("trips", "bytes")}


def growth(early, late):
    """Counters take a few more bytes as they rise, and a name that was forgotten leaves three."""

    def limit(name):
        if "bytes" in name:
            stamps = 512 if name[0].startswith("record") else 0  # the last block of two topics' trails
            return early[name] * 1.05 + 100 + stamps
        return 1 if "heartbeat" in name[0] else early[name]  # the server's own comes and goes

    return {name: (early[name], late[name]) for name in late if late[name] > limit(name)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Sqlite, Redis, Postgres], ids=["sqlite", "redis", "postgres"])
def test_a_year_leaves_the_store_as_small_and_a_message_as_cheap(kind, stack, programs, monkeypatch):
    clock = FastClock(Path(stack.enter_context(tempfile.TemporaryDirectory())), monkeypatch)
    store = kind(programs, clock)
    url, visitors_url = store.urls
    server = stack.enter_context(site(url))
    lobby = stack.enter_context(site(visitors_url, simpleio.server.anonymous))

    def wait(*spans):
        for seconds in spans:
            clock.skip(seconds)
            server.check()  # which does a step of the sweep
            lobby.check()

    server.join("alice", "news")
    sizes, costs = [], []
    for week in range(1, YEAR + 1):
        use_tabs(server, "alice")
        run_scripts(server)
        if week % 4 == 0:
            send_and_end(url)
        assert run_daemon(server) == (week > 1)
        come_and_go(server, week)
        visit(lobby, week)
        use_topics(server, url, week)
        use_queues(server, url, week)
        wait(60, 2 * HOUR)
        if week in (SECOND_MONTH, YEAR):
            sizes.append([store.sizes(each) for each in store.urls])
            costs.append(cost_of_a_message(store, url))
        wait(2 * DAY, 5 * DAY - 2 * HOUR - 60)

    assert all(sizes[0]) and all(costs[0].values())
    grown = [growth(early, late) for early, late in [*zip(*sizes, strict=True), costs]]
    assert not any(grown), str(grown)
