"""Forks, exits and Ctrl-C, in real processes."""

import gc
import signal
import threading
import time
import weakref

import pytest
import requests
from support import PATIENCE, Seen, eventually, free_port, our_threads

import simpleio

PRELUDE = """
import logging, multiprocessing, os, sys, threading, time, warnings
import simpleio
warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
client = simpleio.Client(os.environ["URL"], protocol=os.environ["PROTOCOL"])
"""
# An exit gives its last acks a second and its goodbye half of one, which a busy machine may not keep to.
PATIENT_EXIT = """
timings = simpleio.client.timings.Timings(greeting=20, goodbye=20, exit_outage=20)
client = simpleio.Client(os.environ["URL"], protocol=os.environ["PROTOCOL"], timings=timings)
"""


@pytest.fixture
def got(server):
    """``(client id, body)`` of each message that the server handles."""
    got = Seen()
    server.on()(lambda message: got.add((message.client_id, message.body)))
    return got


@pytest.fixture
def env(running, protocol):
    return {"URL": running.url, "PROTOCOL": protocol}


def bodies(got):
    return [body for _, body in got]


def test_a_fork_with_a_backlog_and_a_held_poll(programs, server, got, env):
    server.on("ping")(lambda message: server.send(message.user, "pong") and None)
    code = """
slow = simpleio.Multiplexer(60)
client = simpleio.Client(os.environ["URL"], protocol=os.environ["PROTOCOL"], multiplex=slow, timings=timings)
client.connect().wait_connected(20)
backlog, parent = client.send("backlog"), client.id
if os.fork() == 0:
    assert client.id != parent and client.stats()["pending"] == 0 and not backlog.cancel()
    try:
        backlog.result()
    except simpleio.Closed:
        client.send("child")
    sys.exit()
assert os.wait()[1] == 0
client.send(event="ping"), client.flush(20)
print(client.receive(20).body, client.stats()["errors"])
"""
    assert programs.run(PRELUDE + PATIENT_EXIT + code, env=env) == ("pong 0\n", "")
    assert bodies(got) == ["child", "backlog"] and got[0][0] != got[1][0]


def test_forks_while_other_threads_send(programs, got, env):
    code = """
def pump(name):
    n = 0
    while forking:
        client.send([name, n])
        n += 1
        time.sleep(0 if n % 20 else 0.001)
sys.setswitchinterval(1e-5)
forking = client.connect()
threads = [threading.Thread(target=pump, args=[name]) for name in "ab"]
for thread in threads:
    thread.start()
for n in range(15):
    if os.fork() == 0:
        client.send(["child", n]).result(20)
        os._exit(0)
    assert os.wait()[1] == 0
forking = False
"""
    programs.run(PRELUDE + code, env=env)
    for name in ("a", "b", "child"):
        numbers = [n for sender, n in bodies(got) if sender == name]
        assert numbers == list(range(max(15, len(numbers))))


@pytest.mark.parametrize(
    ("method", "protocol"), [("fork", "lpio"), ("spawn", "simpleio"), ("forkserver", "simpleio")]
)
def test_children_of_multiprocessing_send_and_return(programs, got, env, method):
    code = """
client.connect()
def work(n):
    client.send_many([[n, i] for i in range(100)])
    if n == 2:
        threading.Timer(0.2, client.send, [[n, 100]]).start()
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    children = [context.Process(target=work, args=[n]) for n in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
"""
    programs.run(PRELUDE + code, method, env=env)
    assert sorted(bodies(got)) == [[n, i] for n in range(3) for i in range(100 + (n == 2))]


@pytest.mark.slow
@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["", "preload"])
@pytest.mark.parametrize(
    ("worker", "protocol"), [("sync", "simpleio"), ("gthread", "lpio"), ("gevent", "lpio")]
)
def test_a_client_made_at_import_in_gunicorn(programs, got, env, worker, preload):
    code = """
client.connect()
def app(environ, start_response):
    for n in range(50):
        last = client.send([environ["QUERY_STRING"], n])
    if environ["QUERY_STRING"] != "last":
        last.result(20)
    start_response("200 OK", [("Connection", "close")])
    return [b""]
"""
    programs.write("site_.py", PRELUDE + code)
    site = programs.gunicorn(
        "site_:app", "--threads", 1 + 3 * (worker == "gthread"), "-k", worker, *preload, workers=2, env=env
    )
    names = [*"abcdef", "last"]
    threads = [threading.Thread(target=requests.get, args=[f"{site.url}?{name}"]) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    site.terminate()
    assert site.wait(PATIENCE) == 0
    assert sorted(bodies(got)) == [[name, n] for name in names for n in range(50)]


def test_a_script_sends_and_ends(programs, server, got, env):
    code = """
import atexit
atexit.register(client.send, "at exit")
client.connect().wait_connected(20)  # a greeting that the goodbye overtook would show it as online again
client.send_many(range(20_000))
"""
    assert programs.run(PRELUDE + PATIENT_EXIT + code, env=env) == ("", "")
    assert bodies(got) == [*range(20_000), "at exit"] and server.online() == []


@pytest.mark.parametrize(("start", "protocol"), [("client.connect()", "simpleio"), ("client", "lpio")])
def test_a_script_ends_with_the_server_down(programs, env, start):
    env["URL"] = f"http://127.0.0.1:{free_port()}/"
    process = programs.python(PRELUDE + f"{start}.send_many(range(3))", env=env)
    assert "3 message(s) unconfirmed" in process.communicate(timeout=PATIENCE)[1] and process.returncode == 0


@pytest.mark.parametrize(
    ("wait", "protocol"),
    [
        *[(wait, "lpio") for wait in ("receive()", "flush()", "send().result()", "close(99)")],
        *[(wait, "simpleio") for wait in ("wait_connected()", "close(99)")],
    ],
)
def test_ctrl_c_during_a_backoff(programs, scripted, env, wait):
    def refuse(request):
        request.raw(503, headers={"Retry-After": "99"} if len(scripted.requests) >= 3 else None)

    scripted.script = refuse
    code = f"""
import signal
simpleio.client.runtime.JOIN = 20  # long enough for a starved thread, and too short for one that sleeps on
signal.signal(signal.SIGINT, signal.default_int_handler)
client.connect().send()
try:
    print("waiting")
    client.{wait}
except KeyboardInterrupt:
    client.disconnect()
    print("stopped", [thread.name for thread in threading.enumerate() if "poll" in thread.name])
    input()
"""
    process = programs.python(PRELUDE + code, env={**env, "URL": scripted.url})
    assert process.stdout.readline() == "waiting\n"
    scripted.requests.wait(3)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "stopped []\n"
    with pytest.raises(AssertionError):
        scripted.requests.wait(len(scripted.requests) + 3, 0.5)  # two may have been on their way
    assert "Traceback" not in process.communicate("\n", PATIENCE)[1]


def test_made_off_the_main_thread_with_no_signal_handler(programs, got, env):
    code = """
import signal, threading, os
before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
def main():
    import simpleio
    global client
    client = simpleio.Client(os.environ["URL"], protocol=os.environ["PROTOCOL"]).connect()
    client.send(1)
thread = threading.Thread(target=main)
thread.start(), thread.join()
assert before == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
"""
    programs.run(code, env=env)
    assert bodies(got) == [1]


def test_a_child_sends_from_a_thread_that_starts_after_its_target_has_returned(programs, got, env):
    code = """
def child():
    client.connect()
    threading.Timer(0.3, threading.Timer(0.5, client.send, [1]).start).start()
process = multiprocessing.get_context("fork").Process(target=child)
process.start(), process.join()
"""
    programs.run(PRELUDE + code, env=env)
    assert bodies(got) == [1]


def test_a_child_sends_from_a_client_that_it_makes_after_its_target_has_returned(programs, got, env):
    code = """
import multiprocessing, os, threading
import simpleio
def work():
    global client
    client = simpleio.Client(os.environ["URL"], protocol=os.environ["PROTOCOL"]).connect()
    threading.Timer(0.2, client.send, [1]).start()
process = multiprocessing.get_context("fork").Process(target=lambda: threading.Timer(0.2, work).start())
process.start(), process.join()
"""
    programs.run(code, env=env)
    assert bodies(got) == [1]


def test_a_childs_exit_calls_no_join_of_the_programs_and_adds_no_thread_to_wait_for(programs, got, env):
    code = """
class Last(threading.Thread):
    def join(self, timeout=None):
        os._exit(3)
    def run(self):
        time.sleep(0.3)
        for thread in set(threading.enumerate()) - {self, threading.main_thread()}:
            thread.daemon or thread.join()
        client.send(1)
process = multiprocessing.get_context("fork").Process(target=lambda: (client.connect(), Last().start()))
process.start(), process.join()
sys.exit(process.exitcode)
"""
    programs.run(PRELUDE + code, env=env)
    assert bodies(got) == [1]


@pytest.mark.parametrize(
    "start",
    [
        "ThreadPoolExecutor().submit(run, send).result()",
        "ThreadPoolExecutor().submit(run, lambda: (idle_thread(), send())).result()",
        "run(lambda: (patch_beside_a_thread(), send()))",
    ],
    ids=["by an executor", "with an executor", "patched late"],
)
def test_a_child_flushes_and_ends_however_it_was_started(programs, got, env, start):
    code = """
from concurrent.futures import ThreadPoolExecutor
kept = []
def run(target):
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start(), process.join()
def idle_thread():
    kept.append(ThreadPoolExecutor())
    kept[0].submit(int).result()
def patch_beside_a_thread():
    from gevent import monkey
    sys.unraisablehook = lambda _: None  # gevent makes that thread end with a KeyError
    with (gate := threading.Lock()):
        threading.Thread(target=gate.acquire).start()
        monkey.patch_all()
    time.sleep(0.2)
def send():
    client.connect().send(1)
"""
    programs.run(PRELUDE + code + start, env=env)
    assert bodies(got) == [1]


def test_a_child_that_fails_shows_its_traceback_while_its_thread_goes_on(programs, got, env):
    code = """
import io
def send_when_shown():
    while "ZeroDivisionError" not in sys.stderr.getvalue():
        time.sleep(0.01)
    client.send(1)
def child():
    sys.stderr = io.StringIO()
    client.connect()
    threading.Thread(target=send_when_shown).start()
    1 / 0
process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start(), process.join(10)
"""
    programs.run(PRELUDE + code, env=env)
    assert bodies(got) == [1]


def test_a_dropped_client_warns_delivers_and_ends(running, got, protocol):
    before = our_threads()
    with pytest.warns(ResourceWarning, match="unclosed client"):
        delivery = simpleio.Client(running.url, protocol=protocol).connect().send(1)
        gc.collect()
    delivery.result(PATIENCE)
    eventually(lambda: "simpleio-poll" not in {thread.name for thread in our_threads() - before})


def test_a_closed_client_is_freed_although_its_handler_refers_to_it(running):
    def use():
        with simpleio.Client(running.url) as client:
            client.on()(lambda message: client.send())
            return weakref.ref(client)

    reference = use()
    eventually(lambda: gc.collect() >= 0 and reference() is None)


@pytest.mark.slow
def test_an_exit_waits_for_each_client_that_makes_progress(programs, server, got, env):
    server.on("slow")(lambda message: time.sleep(0.1) or got.add((None, message.body)))
    code = """
clients = [simpleio.Client(url).connect() for url in [sys.argv[1]] * 8 + [os.environ["URL"]] * 2]
for client, count in zip(clients, [1] * 8 + [65, 90]):
    client.send_many(range(count), "slow")
"""
    _, err = programs.run(PRELUDE + code, f"http://127.0.0.1:{free_port()}/", env=env)
    assert len(got) == 155 and err.count("1 message(s) unconfirmed") == 8


def test_a_pool_whose_tasks_flush(programs, got, env):
    code = """
def work(n):
    client.send(n)
    return client.flush(20)
client.connect()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert all(pool.map(work, range(5)))
"""
    assert programs.run(PRELUDE + code, env=env) == ("", "")
    assert bodies(got) == list(range(5))


@pytest.mark.parametrize(("ending", "status"), [("return", 0), ("sys.exit(3)", 3)])
def test_a_fork_inside_a_handler(programs, server, got, env, ending, status):
    server.on("ask")(lambda message: server.send_many(message.user, range(3)) and None)
    code = f"""
done = threading.Semaphore(0)
@client.on()
def handle(message):
    if message.body == 0 and os.fork() == 0:
        client.send("child")
        {ending}
    print(message.body or os.waitstatus_to_exitcode(os.wait()[1]))
    done.release()
client.connect().send(event="ask")
assert all(done.acquire(timeout=20) for _ in range(3))
"""
    assert programs.run(PRELUDE + PATIENT_EXIT + code, env=env) == (f"{status}\n1\n2\n", "")
    assert bodies(got) == ["child"]


def test_greenlets_of_the_parent_do_not_poll_in_the_child(programs, server, env):
    server.on("ask")(lambda message: server.send(message.user, message.body) and None)
    code = """
client.connect().send(0, "ask")
assert client.receive(20).body == 0
wait, go = os.pipe()
if os.fork() == 0:
    gevent.os.tp_read(wait, 1)
    sys.exit()
for n in range(30):
    client.send(n, "ask")
    assert client.receive(20).body == n
os.write(go, b"x")
print(os.waitpid(-1, 0)[1], client.stats()["errors"])
"""
    patch = "import gevent.monkey, gevent.os; gevent.monkey.patch_all()"
    assert programs.run(patch + PRELUDE + PATIENT_EXIT + code, env=env) == ("0 0\n", "")
    assert server.stats()["handled"] == 31


def test_a_gevent_child_leaves_an_answer_that_is_waiting_to_its_parent(programs, running, server):
    server.on()(lambda message: time.sleep(0.1) or "answer")
    script = """
        import gevent.monkey; gevent.monkey.patch_all()
        import os, sys, time, simpleio
        with simpleio.Client(sys.argv[1], ack_timeout=60) as client:
            client.send().result(20)
            delivery = client.send()
            time.sleep(0.02)
            # The loop's next round finds both our timer and the answer, and we go first.
            block = gevent.monkey.get_original("time", "sleep")
            gevent.get_hub().loop.run_callback(block, 0.4)
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                time.sleep(0.01)
                os._exit(0)
            block(0.3)
            print(delivery.result(5))
    """
    assert programs.run(script, running.url)[0] == "answer\n"
