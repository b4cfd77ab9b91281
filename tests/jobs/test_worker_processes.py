"""Workers as processes: signals, exits, forks, and jobs that take all that the process has."""

import signal
import sys
import time

import pytest
from support import PATIENCE, Seen, eventually

WORKER = """
    import os, sys, time, simpleio
    client = simpleio.Client(sys.argv[1])

    @client.work("q", concurrency=2)
    def run(job):
        os.write(1, b"started\\n")
        until = time.monotonic() + job.body["seconds"]
        while time.monotonic() < until and not job.cancelled:
            if job.body["how"] == "flood":
                client.send("x" * 1000)
            elif job.body["how"] == "sleep":
                job.sleep(max(0, until - time.monotonic()))
        os.write(1, b"cancelled\\n" if job.cancelled else b"finished\\n")
        return "first"

    client.connect()
    sys.stdin.readline()
"""

# As at the limit of processes, and at any exit of Python 3.12.
NO_MORE_THREADS = """
    import threading
    def refuse(thread):
        raise RuntimeError("can't start new thread")
    threading.Thread.start = refuse
"""


@pytest.fixture
def site(serve):
    running = serve(offline_after=1)
    running.server.may_work(lambda user, queue: True)
    return running


@pytest.fixture
def start(site, programs, new_client):
    """A worker's process that is running these jobs, and then a second worker."""

    def start(*bodies):
        jobs = site.server.queue("q").submit_many({"how": how, "seconds": seconds} for how, seconds in bodies)
        process = programs.python(WORKER, site.url)
        assert [process.stdout.readline() for _ in jobs] == ["started\n"] * len(jobs)
        new_client(site.url).connect().work("q")(lambda job: f"second, attempt {job.attempt}")
        return process, jobs

    return start


@pytest.mark.slow
@pytest.mark.parametrize("how", ["compute", "flood"])
def test_busy_jobs_keep_their_claims(site, start, how):
    site.server.on()(lambda message: time.sleep(0.001))
    _, jobs = start((how, 3), (how, 3))
    assert [job.result(PATIENCE) for job in jobs] == ["first"] * 2


def test_after_kill_9_another_worker_runs_the_job(start):
    process, (job,) = start(("sleep", 60))
    process.kill()
    assert job.result(PATIENCE) == "second, attempt 2"


@pytest.mark.slow
def test_sigterm_reports_one_job_and_cancels_the_other(start):
    process, (short, long) = start(("sleep", 1.5), ("sleep", 60))
    process.terminate()
    assert process.wait(PATIENCE) == -signal.SIGTERM
    assert process.communicate() == ("finished\ncancelled\n", "")
    assert (short.result(PATIENCE), long.result(PATIENCE)) == ("first", "second, attempt 2")


def test_an_exit_waits_for_a_job(start):
    process, (job,) = start(("sleep", 1.5))
    assert process.communicate("\n", PATIENCE) == ("finished\n", "") and process.returncode == 0
    assert job.status().state == "done"


ENDINGS = {
    "Ctrl-C": "sys.stdin.readline(); raise KeyboardInterrupt",
    "an idle executor": "(pool := ThreadPoolExecutor()).submit(int); sys.stdin.readline()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_jobs_end_before_an_exit_takes_down_what_they_use(site, programs, ending):
    code = f"""
    import os, sys, tempfile, time, simpleio
    from concurrent.futures import ThreadPoolExecutor
    client = simpleio.Client(sys.argv[1])

    @client.work("q")
    def run(job):
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            print("started", flush=True)
            time.sleep(1.5)
            return pool.submit(os.path.exists, folder).result()

    client.connect()
    {ENDINGS[ending]}
    """
    first, second = site.server.queue("q").submit_many([1, 2])
    process = programs.python(code, site.url)
    assert process.stdout.readline() == "started\n"
    process.communicate("\n", PATIENCE)
    assert first.result(PATIENCE) is True and second.status().state in ("waiting", "done")


def test_ctrl_c_cuts_short_an_exit_that_waits_for_a_job(site, programs):
    code = f"""{WORKER}
    import multiprocessing, signal
    from concurrent.futures import ProcessPoolExecutor
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (pool := ProcessPoolExecutor(1, multiprocessing.get_context("fork"))).submit(int).result()
    print("ending", flush=True)
    """
    job = site.server.queue("q").submit({"how": "sleep", "seconds": 60})
    process = programs.python(code, site.url)
    assert process.stdout.readline() == "started\n"
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "ending\n"
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PATIENCE)[0] == "cancelled\n" and job.status().state == "waiting"


def test_a_worker_outlives_the_main_thread_until_the_last_other_one_ends(site, programs):
    code = """
    import os, sys, tempfile, threading, time, simpleio
    client = simpleio.Client(sys.argv[1])

    @client.work("q")
    def run(job):
        with tempfile.TemporaryDirectory() as folder:
            print("started", flush=True)
            time.sleep(1)
            return os.path.exists(folder)

    def go_on():
        threading.main_thread().join()
        print("alone", flush=True)
        sys.stdin.readline()

    client.connect().wait_connected()
    threading.Thread(target=go_on).start()
    """
    process = programs.python(code, site.url)
    assert process.stdout.readline() == "alone\n"
    job = site.server.queue("q").submit()
    assert process.stdout.readline() == "started\n"
    assert process.communicate("\n", PATIENCE) == ("", "") and job.result(PATIENCE) is True


@pytest.mark.slow
def test_an_exit_that_can_start_no_thread_still_cancels_and_says_goodbye(site, programs):
    code = WORKER + NO_MORE_THREADS
    job = site.server.queue("q").submit({"how": "sleep", "seconds": 60})
    process = programs.python(code, site.url)
    assert process.stdout.readline() == "started\n"
    assert process.communicate("\n", PATIENCE)[0] == "cancelled\n"
    assert job.status().state == "waiting"


def test_failed_requests_stop_no_worker_that_can_start_no_thread(site, programs, new_link):
    code = f"""
    import sys, time, simpleio
    client, started = simpleio.Client(sys.argv[1]), []
    client.signals.error.connect(print)
    client.work("q")(started.append)
    client.connect().wait_connected()
    while not started:
        time.sleep(0.01)
    {NO_MORE_THREADS}
    print("ready", flush=True)
    client.wait_closed()
    """
    link, queue = new_link(site.url), site.server.queue("q")
    queue.submit()
    process = programs.python(code, link.url)
    assert process.stdout.readline() == "ready\n"
    for _ in range(3):
        time.sleep(0.1), link.cut()
        assert queue.submit().result(PATIENCE) is None


def test_a_stopped_worker_finds_its_claim_gone(start):
    process, (job,) = start(("sleep", 60))
    process.send_signal(signal.SIGSTOP)
    assert job.result(PATIENCE) == "second, attempt 2"
    process.send_signal(signal.SIGCONT)
    assert process.stdout.readline() == "cancelled\n"


def test_a_child_that_a_job_forks_has_no_claim_and_takes_no_job(site, programs):
    code = """
        import os, sys, time, simpleio
        client = simpleio.Client(sys.argv[1])

        @client.work("q")
        def run(job):
            if job.body and os.fork() == 0:
                job.progress("child"), job.sleep(0.01)
                client.send("from the child").result(), time.sleep(0.3), client.close()
                return "child"
            return job.body and os.wait()[1], os.getpid()

        client.connect().wait_closed()
    """
    seen = Seen()
    site.server.on()(seen.body)
    jobs = site.server.queue("q").submit_many([1, 0])
    process = programs.python(code, site.url)
    assert [job.result(PATIENCE) for job in jobs] == [[0, process.pid]] * 2
    assert seen == ["from the child"] and jobs[0].status().progress is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a hang-up to a WSGI application")
def test_a_killed_idle_worker_is_given_no_job(programs, new_server, on_werkzeug, new_client):
    server = new_server(max_held=5)
    server.may_work(lambda user, queue: True)
    url = f"http://127.0.0.1:{on_werkzeug(server).port}/"
    process = programs.python(WORKER, url)
    eventually(lambda: server.stats()["held"] == 2 and server.queue("q").status().workers)
    process.kill()
    process.wait()
    job = server.queue("q").submit(1)
    new_client(url).connect().work("q")(lambda job: job.attempt)
    assert job.result(PATIENCE) == 1
