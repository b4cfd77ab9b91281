"""A client whose messages outlive its process."""

import contextlib
import gc
import shutil
import threading
import time

import pytest
from support import PATIENCE, eventually

import simpleio


def test_what_close_leaves_goes_out_on_the_next_run(run, got, any_mode, caplog, monkeypatch):
    first = run(**any_mode)
    sent = [*first.send_many([1, "cancelled", None]), first.send("expired", ttl=30), first.send(2, ttl=600)]
    assert sent[1].cancel()
    assert len(first.close()) == 4 and "next run" in str(sent[0].exception(0)) and "next run" in caplog.text
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 30)  # the ttl runs while no client does
    with run(**any_mode) as second:
        assert second.id == first.id and second.stats()["failed"] == 1
        second.send(3)
    with run(**any_mode) as third:
        third.send(4)
    assert got == [1, None, 2, 3, 4] and third.stats()["confirmed"] == 1


def test_acks_sent_at_close_do_not_give_up_the_messages_that_stay(run, server, got):
    first = run().connect()
    down = server.send(first.id)
    eventually(lambda: first.stats()["inbox"])
    first.disconnect()
    first.receive(0), first.send("stays")
    first.close()
    down.result(PATIENCE)
    assert not got and run().connect().flush(PATIENCE) and got == ["stays"]


@pytest.mark.slow
def test_a_client_that_is_killed_again_and_again(programs, running, got, protocol):
    script = """
        import sys, simpleio
        client = simpleio.Client(sys.argv[1], protocol=sys.argv[2], outbox="outbox.db").connect()
        for n in range(int(sys.argv[4])):
            client.send([sys.argv[3], n])
            print(n)
        assert client.flush(20)
    """
    stored = {}
    for name in "abc":
        process = programs.python(script, running.url, protocol, name, 10**6)
        eventually(lambda name=name: len(got) > 20 and got[-20][0] == name)
        process.kill()
        stored[name] = len(process.stdout.read().split())
    programs.run(script, running.url, protocol, "d", 0)
    assert got == sorted(got)
    for name, count in stored.items():
        assert [n for run, n in got if run == name] in (list(range(count)), list(range(count + 1)))


def test_threads_keep_their_order(run, got):
    with run() as client:
        threads = [
            threading.Thread(target=lambda t=t: [client.send([t, n]) for n in range(100)]) for t in range(8)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(got, key=lambda body: body[0]) == [[t, n] for t in range(8) for n in range(100)]
    assert run().stats()["pending"] == 0


def test_a_file_from_a_backup_repeats_nothing_and_skips_nothing(run, got, tmp_path):
    first = run()
    first.send("old")
    first.close()
    shutil.copy(tmp_path / "outbox.db", tmp_path / "backup")
    second = run().connect()
    second.send("newer").result(PATIENCE)
    second.disconnect(), second.close()
    shutil.copy(tmp_path / "backup", tmp_path / "outbox.db")
    run().connect().send("newest").result(PATIENCE)
    assert got == ["old", "newer", "newest"]


@pytest.mark.slow
def test_one_client_at_a_time_and_one_identity(run, programs):
    first = run(client_id="device")
    with pytest.raises(simpleio.StoreError, match=r"outbox\.db is in use"):
        run()
    other = programs.python("import simpleio; simpleio.Client('http://127.0.0.1:1/', outbox='outbox.db')")
    assert "is in use" in other.communicate(timeout=PATIENCE)[1]
    first.close()
    for options, cause in [
        ({"client_id": "other"}, "client_id"),
        ({"protocol": "simpleio"}, "protocol='lpio'"),
    ]:
        with pytest.raises(simpleio.StoreError, match=cause):
            run(**options)
    assert run().id == "device"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dropped_client_lets_go_of_its_outbox(run, running, tmp_path):
    def next_run():
        with contextlib.suppress(simpleio.StoreError):  # the first is closed in the background
            return run()

    simpleio.Client(running.url, outbox=tmp_path / "outbox.db").send(1)
    gc.collect()
    assert eventually(next_run).stats()["pending"] == 1


def test_a_forked_child_is_refused_and_the_parent_carries_on(programs, running, got):
    script = """
        import os, sys, simpleio
        client = simpleio.Client(sys.argv[1], outbox="outbox.db")
        client.send("before")
        if not os.fork():
            another = lambda: simpleio.Client(sys.argv[1], outbox="outbox.db")
            for use in (client.send, client.connect, another):
                try:
                    use()
                except simpleio.Error as error:
                    print(error)
            sys.exit()
        os.wait()
        client.send("after")
        os._exit(0)
    """
    assert [
        ("was forked" in line, "outbox.db" in line)
        for line in programs.run(script, running.url)[0].splitlines()
    ] == [(True, True), (True, True), (False, True)]
    programs.run(
        "import sys, simpleio; c = simpleio.Client(sys.argv[1], outbox='outbox.db').connect()", running.url
    )
    assert got == ["before", "after"]


def test_a_full_queue_stores_nothing(run):
    client = run(max_pending=2, queue_timeout=0)
    client.send(1)
    with pytest.raises(simpleio.QueueFull):
        client.send_many([2, 3])
    client.close()
    with pytest.raises(simpleio.Closed):
        client.send(4)
    assert run().stats()["pending"] == 1
