"""examples/pool, with its page, its worker and the worker's program."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path

import pytest
import requests
from support import PATIENCE, eventually, free_port

import simpleio

POOL = Path(__file__).parents[2] / "examples/pool"
OPERATOR, WORKER = {"auth": ("ann", "pw")}, {"headers": {"Authorization": "Bearer secret"}}


@pytest.fixture
def url(programs):
    shutil.copytree(POOL, programs.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.db*"))
    port, env = free_port(), {"PASSWORD": "pw", "TOKEN": "secret"}
    return programs.serving(
        programs.start(sys.executable, "-m", "flask", "run", "-p", port, env=env), port
    ).url


@pytest.fixture
def start_worker(programs, url):
    return lambda: programs.start(sys.executable, "worker.py", url + "messages", env={"TOKEN": "secret"})


@pytest.fixture
def queue(programs, url, new_server):
    return new_server(f"sqlite:///{programs.folder}/pool.db").queue("primes")


def runs_of_the_program(programs):
    found = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += bytes(programs.folder / "primes.py") in path.read_bytes()
    return found


@pytest.mark.slow
def test_the_page_submits_follows_and_cancels(programs, url, start_worker, queue, new_tab):
    tab = new_tab(url.replace("//", "//ann:pw@"))
    tab.driver.get(url)  # the browser remembers the login

    def submit(limit):
        eventually(lambda: tab.js("!document.querySelector('form button').disabled"))
        tab.js("document.querySelector('input').value = ''")
        tab.type("input", f"{limit}\n")

    submit(100)
    eventually(lambda: tab.texts(".state") == ["waiting"] and "None" in tab.texts("#workers")[0])
    worker = start_worker()
    eventually(lambda: tab.texts(".detail") == ["25 primes"])
    submit(10**9)
    eventually(lambda: tab.js("document.querySelector('progress:not([hidden])')?.value"))
    eventually(lambda: tab.texts("#workers li")[0].endswith(f"-{worker.pid}: 1 running"))
    tab.driver.refresh()
    eventually(lambda: "%: " in "".join(tab.texts("pre")))
    assert tab.texts(".state") == ["running", "done"] and runs_of_the_program(programs) == 1
    tab.js("document.querySelector('article button').click()")
    eventually(lambda: tab.texts(".state") == ["cancelled", "done"])
    assert runs_of_the_program(programs) == 0

    line = {"job": queue.submit({"limit": 1}, id="<i>", delay=600).id, "line": "<b>bold</b>"}
    with simpleio.Client(url + "messages", receive=False, **WORKER) as client:
        client.send(line, "log").result(PATIENCE)
    eventually(lambda: len(tab.texts("article")) == 3)
    tab.js("document.querySelector('summary').click()")
    eventually(lambda: tab.texts("pre")[0] == "<b>bold</b>\n")


def test_each_login_has_its_own_rights_and_a_job_chooses_no_command(url, start_worker, queue):
    def status(method, path, login, **more):
        return requests.request(method, url + path, timeout=PATIENCE, **login, **more).status_code

    for login in [{}, WORKER, {"auth": ("ann", "secret")}]:
        assert [status("GET", "pool", login), status("PUT", "jobs/a", login, data={"limit": 9})] == [401, 401]
    work = {"queue": "primes", "worker": "w", "run": "r", "number": 1}
    assert status("POST", "messages?simpleio=work", OPERATOR, json=work) == 403
    assert status("GET", "messages?topic=log:a", WORKER) == 403
    assert status("DELETE", "jobs/a", OPERATOR) == 404
    limits = ["9; id", "", 1, 10**10, 10, 100]
    assert [status("PUT", "jobs/a", OPERATOR, data={"limit": each}) for each in limits] == [400] * 4 + [
        204
    ] * 2
    start_worker()
    assert queue.job("a").result(PATIENCE) == "4 primes"
    for limit, why in [("9; id", "limit"), (1, "exit status 1: the limit must be at least 2")]:
        with pytest.raises(simpleio.RemoteError, match=why):
            queue.submit({"limit": limit}).result(PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_that_is_stopped_leaves_no_program_and_no_outcome(programs, start_worker, queue, number):
    worker, job = start_worker(), queue.submit({"limit": 10**10})
    eventually(lambda: job.status().progress is not None)
    worker.send_signal(number)
    worker.wait(PATIENCE)
    eventually(lambda: not runs_of_the_program(programs))
    assert job.status().state in ("waiting", "running")
