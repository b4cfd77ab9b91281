"""What one run of a client hands to the next through its outbox: streams, acks and failures."""

import contextlib
import shutil
import sqlite3

import pytest
from support import PATIENCE, Seen, eventually

import simpleio


@pytest.fixture
def got(server):
    """Whole messages, for the sake of their ids."""
    got = Seen()
    server.on()(got.add)
    return got


def test_leftovers_go_first_under_their_own_ids(run, got, any_mode):
    ids = []
    for bodies in ([1, 2], [3]):
        client = run(**any_mode)
        ids += [each.id for each in client.send_many(bodies)]
        client.close()
    client = run(**any_mode)
    ids.append(client.send(4).id)
    assert client.connect().flush(PATIENCE) and client.stats()["errors"] == 0
    assert [(each.id, each.body) for each in got] == list(zip(ids, [1, 2, 3, 4], strict=True))
    assert len({id.split(".")[0] for id in ids}) == 3


def test_a_clone_runs_its_own_messages(run, got, tmp_path):
    run().close()
    shutil.copy(tmp_path / "outbox.db", tmp_path / "clone.db")
    for name in ("outbox.db", "clone.db"):
        client = run(name).connect()
        client.send(name).result(PATIENCE)
        client.disconnect()
    assert [each.body for each in got] == ["outbox.db", "clone.db"]


def test_owed_acks_answer_a_redelivery(run, server, mode):
    first, ran = run(**mode).connect(), Seen()
    deliveries = server.send_many(first.id, range(5))
    eventually(lambda: first.stats()["inbox"] == 5)
    first.disconnect()
    assert [first.receive(0).body for _ in range(5)] == list(range(5))
    first.close(0)
    second = run(**mode)
    second.on()(ran.body)
    second.connect()
    server.send(second.id, "new").result(PATIENCE)
    assert ran == ["new"] and all(each.exception(PATIENCE) is None for each in deliveries)


@pytest.mark.parametrize("limit", [{"max_pending": 2}, {"max_pending_bytes": 2000}])
def test_the_latest_failures_are_kept(run, server, limit):
    @server.on()
    def refuse(message):
        raise simpleio.Reject(f"no {message.body[0]}")

    client = run(**limit)
    assert isinstance(client.send("expires", ttl=0.01).exception(PATIENCE), simpleio.Expired)
    for letter in "abc":
        assert client.connect().send(letter * 900, event="e").exception(PATIENCE)
    client.close()
    kept = [(each.event, each.error, each.body[0]) for each in client.outbox.failed(10)]
    assert kept == [("e", "no b", "b"), ("e", "no c", "c")]


def test_failures_are_kept_for_seven_days(run, server, tmp_path):
    @server.on()
    def refuse(message):
        raise simpleio.Reject("no")

    def in_the_file(query, *values):
        with contextlib.closing(sqlite3.connect(tmp_path / "outbox.db")) as file, file:
            return file.execute(query, values).fetchall()

    with run() as client:
        old, recent = client.send_many(["old", "recent"])
        assert old.exception(PATIENCE) and recent.exception(PATIENCE)
    for delivery, days in [(old, 7.01), (recent, 6.99)]:
        in_the_file("UPDATE failures SET time = time - ? WHERE id = ?", days * 86_400, delivery.id)
    assert [each.id for each in client.outbox.failed()] == [recent.id] and client.outbox.status().failed == 1
    assert client.outbox.retry(old.id) == 0
    run().close()
    assert in_the_file("SELECT id FROM failures") == [(recent.id,)]


def test_a_released_outbox_survives_a_kill_in_mid_migration(programs, released, run, got, tmp_path):
    write = """
        import os, simpleio
        client = simpleio.Client("http://127.0.0.1:1/", outbox="outbox.db")
        print(client.id, *[each.id for each in client.send_many([1, 2], event="e")], flush=True)
        os._exit(0)
    """
    die = """
        import os, sqlite3, simpleio
        connect = sqlite3.connect
        def fatal(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_trace_callback(lambda sql: "DROP TABLE old_messages" in sql and os._exit(0))
            return connection
        sqlite3.connect = fatal
        simpleio.Client("http://127.0.0.1:1/", outbox="outbox.db")
    """
    id, *ids = programs.run(write, env=released)[0].split()
    programs.run(die)
    file = sqlite3.connect(tmp_path / "outbox.db")
    assert file.execute("PRAGMA user_version").fetchall() == [(1,)]
    file.close()
    client = run().connect()
    client.send(3).result(PATIENCE)
    assert client.id == id and [each.body for each in got] == [1, 2, 3]
    assert [each.id for each in got[:2]] == ids


def test_streams_change_with_a_released_server(programs, released, new_client, tmp_path, any_mode):
    serve = """
        import simpleio, time
        server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
        server.on()(lambda message: print(message.body, flush=True))
        with simpleio.serve(server) as running:
            print(running.url, flush=True)
            time.sleep(60)
    """
    output = programs.python(serve, env=released).stdout
    url = output.readline().strip()
    for body in (1, 2, 3):
        client = new_client(url, outbox=tmp_path / "outbox.db", **any_mode)
        client.send(body)
        if body < 3:
            client.close()
    assert client.connect().flush(PATIENCE)
    assert [output.readline().strip() for _ in range(3)] == ["1", "2", "3"]


def test_leftovers_do_not_run_as_another_user(serve, new_client, tmp_path):
    running, ran = serve(authenticate=lambda request: request.headers["User"]), []
    running.server.on()(lambda message: ran.append((message.user, message.body)))

    def run(user):
        return new_client(running.url, outbox=tmp_path / "shared.db", headers={"User": user}).connect()

    alice = run("alice")
    alice.send("first").result(PATIENCE)
    alice.disconnect()
    alice.send("left")
    alice.close(0)
    bob = run("bob")
    bob.send("own").result(PATIENCE)
    assert ran == [("alice", "first"), ("bob", "own")]
    assert [each.body for each in bob.outbox.failed()] == ["left"]
    bob.disconnect()
    bob.send("also left")
    bob.close(0)
    assert run("bob").flush(PATIENCE) and ran[2:] == [("bob", "also left")]


def test_a_forked_child_cannot_use_its_parents_handle(programs):
    script = """
        import os, simpleio, warnings
        warnings.simplefilter("ignore")
        client = simpleio.Client("http://127.0.0.1:9/", outbox="outbox.db")
        handle = client.outbox
        client.send(1)
        if os.fork() == 0:
            try:
                handle.drop()
            except simpleio.Closed:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
        print(handle.status().waiting)
    """
    assert programs.run(script)[0].split() == ["refused", "1"]
