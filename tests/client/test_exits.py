"""What is queued goes out however the process ends: SIGTERM, a pool's end, a Celery worker's."""

import signal
import sys
import time

import pytest
from support import PATIENCE, Seen, eventually, free_port

# Messages collect for a minute, so only a flush sends them.
PRELUDE = """
import logging, multiprocessing, os, signal, sys, threading, time, warnings
import simpleio
warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
def new_client(**options):
    return simpleio.Client(os.environ["URL"], multiplex=simpleio.Multiplexer(60), **options).connect()
def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
"""
# Python misses a signal that comes just before the main thread blocks, as ours can, until that thread wakes.
WAKE_UP = "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 2)"
GEVENT = "import gevent.monkey; gevent.monkey.patch_all()"


@pytest.fixture
def start(programs, running):
    return lambda code, url=running.url, first="": programs.python(first + PRELUDE + code, env={"URL": url})


def end(process):
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out, err


@pytest.mark.parametrize("first", ["", GEVENT], ids=["threads", "gevent"])
@pytest.mark.parametrize("wait", ["time.sleep(60)", "client.receive()"])
def test_sigterm_flushes_and_then_kills(start, got, wait, first):
    code = f"{WAKE_UP}; client = new_client(); client.send_many(range(40)); print(); {wait}"
    process = start(code, first=first)
    process.stdout.readline()
    process.terminate()
    assert end(process) == (-signal.SIGTERM, "", "") and got == list(range(40))


@pytest.mark.parametrize("first", ["", GEVENT], ids=["threads", "gevent"])
def test_the_program_does_not_carry_on_during_the_flush(start, server, first):
    got = Seen()
    server.on()(lambda message: time.sleep(0.4) or got.body(message))
    code = """
client = new_client()
client.send(1)
threading.Timer(0.01, terminate).start()
while signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
    time.sleep(0.1)
print("carried on")
"""
    assert end(start(code, first=first)) == (-signal.SIGTERM, "", "") and got == [1]


@pytest.mark.parametrize("options", ["", "outbox='outbox.db'"])
def test_sigterm_inside_send_lets_it_finish_and_no_more(start, got, options):
    code = f"""
client = new_client({options})
client.send(1)
add = simpleio.client.mailbox.sender.Sender.add  # which runs under the client's lock
simpleio.client.mailbox.sender.Sender.add = lambda *arguments: terminate() or add(*arguments)
client.send(2)
print("carried on")
"""
    assert end(start(code)) == (-signal.SIGTERM, "", "") and got == [1, 2]


def test_sigterm_inside_a_log_call_with_the_server_down(start):
    code = """
class Terminating(logging.StreamHandler):
    def emit(self, record):
        if record.msg == "now":
            terminate()
        super().emit(record)
logging.basicConfig(handlers=[Terminating()])
client = new_client()
client.send_many(range(3))
logging.error("now")
print("carried on")
"""
    status, out, err = end(start(code, f"http://127.0.0.1:{free_port()}/"))
    assert (status, out) == (-signal.SIGTERM, "") and "3 message(s) unconfirmed" in err


@pytest.mark.slow
def test_a_flush_that_is_stuck_does_not_keep_the_process_alive(start):
    code = """
client = new_client()
client._runtime().lock.acquire()
terminate()
"""
    assert end(start(code)) == (-signal.SIGTERM, "", "")


def test_a_second_sigterm_kills_at_once(start, scripted):
    process = start("client = new_client(); client.send(1); terminate()", scripted.url)
    scripted.next(lambda request: request.bodies)
    process.terminate()
    assert end(process) == (-signal.SIGTERM, "", "")  # a flush that ran out would have logged the message


def test_opting_out_and_closing_leave_sigterm_alone(start, got):
    code = """
new_client().close()
client = new_client(flush_on_sigterm=False)
print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
client.send(1)
terminate()
"""
    assert end(start(code)) == (-signal.SIGTERM, "True\n", "") and got == []


@pytest.mark.parametrize(
    "setup",
    [
        "signal.signal(signal.SIGTERM, lambda *_: None); client = new_client()",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); client = new_client()",
        "import faulthandler; faulthandler.register(signal.SIGTERM); client = new_client()",
        "client = new_client(); old = signal.signal(signal.SIGTERM, lambda *given: old(*given))",
    ],
    ids=["handled", "ignored", "handled in C", "chained"],
)
def test_the_programs_own_choice_stands(start, got, setup):
    code = f"{setup}; terminate(); client.send(1); client.close(); terminate(); print('alive')"
    assert end(start(code))[:2] == (0, "alive\n") and got == [1]


def test_a_child_that_has_no_client_dies_at_once_even_as_it_starts(start):
    code = """
client = new_client()
for _ in range(30):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start(), child.terminate(), child.join()
    assert child.exitcode == -signal.SIGTERM
if os.fork() == 0:
    print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
    os._exit(0)
os.wait()
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    assert end(start(code)) == (0, "True\nset()\n", "")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_tasks_of_a_pool_need_not_flush(start, got, method):
    code = f"""
client = new_client()
def work(n):
    client.send(n)
if __name__ == "__main__":
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        pool.map(work, range(40))
"""
    assert end(start(code)) == (0, "", "") and sorted(got) == list(range(40))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_ends_a_worker_whose_main_thread_never_sees_the_signal(start, got, method):
    code = f"""
client = new_client()
def work():
    client.send(1)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    open("ready", "w").close()
    time.sleep(60)
if __name__ == "__main__":
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        pool.apply_async(work)
        while not os.path.exists("ready"):
            time.sleep(0.01)
"""
    assert end(start(code)) == (0, "", "") and got == [1]


TASKS = """
import celery, celery.signals
app = celery.Celery(broker=os.environ["BROKER"])
client = new_client()

@app.task(name="work")
def work(n):
    client.send(n)
    open(f"done-{n}", "w").close()

@celery.signals.worker_process_shutdown.connect
def say_goodbye(**_):
    if client.stats()["pending"]:
        client.send("goodbye")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "tasks_each", "expected"),
    [
        (signal.SIGTERM, 3, [0, 1, 2, "goodbye", 3, 4, "goodbye"]),
        (signal.SIGQUIT, 9, [0, 1, 2, 3, 4, "goodbye"]),
    ],
    ids=["a child is retired, then a warm shutdown", "a cold shutdown"],
)
def test_tasks_of_a_celery_prefork_worker_need_not_flush(programs, running, got, how, tasks_each, expected):
    celery = pytest.importorskip("celery")
    broker = programs.redis().url
    programs.write("tasks.py", PRELUDE + TASKS)
    options = ["--pool=prefork", "-c1", f"--max-tasks-per-child={tasks_each}", "--without-mingle"]
    env = {"URL": running.url, "BROKER": broker}
    worker = programs.start(sys.executable, "-m", "celery", "-A", "tasks", "worker", *options, env=env)
    with celery.Celery(broker=broker, set_as_current=False) as app:
        for n in range(5):
            app.send_task("work", [n])
        eventually((programs.folder / "done-4").exists)
        # Celery hangs if a cold shutdown interrupts it while it reads a task's result.
        eventually(lambda: list((app.control.inspect(limit=1).active() or {}).values()) == [[]])
    worker.send_signal(how)
    worker.wait(PATIENCE)
    assert got == expected


def test_sigterm_while_futures_are_being_waited_for(start, got):
    code = """
from concurrent import futures
client = new_client()
deliveries = client.send_many(range(3000))
print()
while True:
    futures.wait(deliveries, timeout=0)
"""
    process = start(code)
    process.stdout.readline()
    process.terminate()
    assert end(process) == (-signal.SIGTERM, "", "") and got == list(range(3000))
