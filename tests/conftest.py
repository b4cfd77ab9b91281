import compileall
import contextlib
import importlib
import io
import os
import pkgutil
import py_compile
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from programs import Programs
from support import PATIENCE, QUICK, OnUvicorn, Scripted, free_port
from werkzeug.serving import WSGIRequestHandler, make_server

import simpleio
from simpleio.testing import FaultyLink

# A background job ignores Ctrl-C, and so would the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

if os.environ.get("SWITCH_INTERVAL"):  # a tiny one brings races out
    sys.setswitchinterval(float(os.environ["SWITCH_INTERVAL"]))

RELEASES = {"0.1": "3a768a6", "0.2": "0c25576"}
NO_HISTORY = "this copy has no history"
MODES = {"overlap": {}, "no-streams": {"stream": False}, "one-at-a-time": {"overlap": False}}
LONGEST = ("test_through_kills", "test_ten_thousand", "test_a_thousand_apps")
TIMELESS = (
    "tests/test_model",
    "tests/test_layout",
    "tests/protocol/",
    "tests/test_soak.py::test_the_checker",
)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(params=MODES)
def mode(request):
    """Client options for each way of speaking lpio."""
    return MODES[request.param]


@pytest.fixture(params=[*MODES, "simpleio"])
def any_mode(request):
    """Client options for each way of speaking either protocol."""
    return MODES.get(request.param, {"protocol": "simpleio"})


@pytest.fixture(params=["lpio", "simpleio"])
def protocol(request):
    return request.param


@pytest.fixture
def redis_server(programs):
    return programs.redis("--appendfsync", "always")


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    """One for each worker of pytest, since it takes seconds to start. A test must leave it running."""
    with contextlib.closing(Programs(tmp_path_factory.mktemp("postgres"))) as programs:
        yield programs.postgres()


@pytest.fixture
def store(request, tmp_path):
    kind = getattr(request, "param", "memory")
    if kind == "redis":
        return request.getfixturevalue("redis_server").url
    if kind == "postgres":
        return f"{request.getfixturevalue('postgres_server').url}?schema=test_{secrets.token_hex(6)}"
    return "memory://" if kind == "memory" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def new_server(stack, store):
    """A server that serves no HTTP."""

    def new_server(url=store, **options):
        server = simpleio.Server(url, **{"authenticate": simpleio.server.anonymous, **options})
        return stack.enter_context(contextlib.closing(server))

    return new_server


@pytest.fixture
def driver(request):
    """What serves a `Server`: `simpleio.serve`, which is WSGI, unless a test asks for "asgi"."""
    return OnUvicorn if getattr(request, "param", "wsgi") == "asgi" else simpleio.serve


@pytest.fixture
def serve(stack, store, driver):
    def serve(port=0, prepare=lambda server: None, **options):
        """A client may outlive its server, so the port must not then pass to another test.

        One that is retrying comes as soon as the port is open, so ``prepare`` adds hooks before that.
        """
        options.setdefault("authenticate", simpleio.server.anonymous)
        prepare(server := simpleio.Server(store, **options))
        return stack.enter_context(driver(server, port=port or free_port()))

    return serve


@pytest.fixture
def on_werkzeug(stack):
    """Serves a WSGI application on Flask's development server.

    The test ends only when its requests have. Each allocates 10 MB at its end, which a later test may count.
    """
    requests = []

    class Handler(WSGIRequestHandler):
        def run_wsgi(self):
            requests.append(threading.current_thread())
            super().run_wsgi()

    @stack.callback  # before any `Server` is made, so after each has released its polls
    def await_requests():
        for thread in requests:
            thread.join(PATIENCE)

    def on_werkzeug(app):
        http = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Handler)
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(http.shutdown)
        return http

    return on_werkzeug


@pytest.fixture
def running(serve):
    return serve()


@pytest.fixture
def server(running):
    return running.server


@pytest.fixture
def new_client(stack):
    def new_client(url, **options):
        client = simpleio.Client(url, **{"backoff": QUICK, **options})
        stack.callback(client.close, 0)
        return client

    return new_client


@pytest.fixture
def new_link(stack):
    return lambda url, **options: stack.enter_context(FaultyLink(url, **options))


@pytest.fixture
def programs(stack, tmp_path):
    return stack.enter_context(contextlib.closing(Programs(tmp_path)))


@pytest.fixture
def scripted(stack):
    return stack.enter_context(contextlib.closing(Scripted()))


@pytest.fixture(scope="session")
def released(request, tmp_path_factory):
    """The environment in which a program imports a released simpleio, taken from git's history.

    It is 0.1, unless a test names another of `RELEASES` as an indirect parameter.
    """
    commit = RELEASES[getattr(request, "param", "0.1")]
    command = ["git", "-C", Path(__file__).parents[1], "archive", "--format=zip", commit, "simpleio"]
    archive = subprocess.run(command, capture_output=True) if shutil.which("git") else None
    if archive is None or archive.returncode:
        pytest.skip(f"{NO_HISTORY}: needs git, and the released commit {commit}")
    folder = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return {"PYTHONPATH": str(folder)}


def pytest_sessionstart(session):
    """Where Python writes no bytecode, each of the many programs that tests start would compile us anew."""
    if sys.dont_write_bytecode and not hasattr(session.config, "workerinput"):
        checked = py_compile.PycInvalidationMode.CHECKED_HASH
        compileall.compile_dir(Path(simpleio.__file__).parent, quiet=2, invalidation_mode=checked)


def pytest_collection_finish():
    """Hypothesis draws on the constants in whichever of our modules are loaded.

    With all of them loaded, a seeded test's examples do not depend on which tests its worker ran before it.
    """
    for module in pkgutil.walk_packages(simpleio.__path__, "simpleio."):
        if module.name != "simpleio.__main__":
            importlib.import_module(module.name)


def pytest_collection_modifyitems(config, items):
    """Start the longest tests early, one in each batch that a worker gets, so that none ends a run alone.

    The soaks go last, beside tests that no stall can fail. Their dozens of processes keep two cores busy,
    and can hold any other up for seconds.
    """

    def stage(item):
        if item.nodeid.startswith(TIMELESS):
            return 1
        return 2 if item.path.name.endswith("_soak.py") else 0

    items.sort(key=stage)
    batch = config.getoption("maxschedchunk", None) or 1
    for place, item in enumerate([item for item in items if item.name.startswith(LONGEST)]):
        items.remove(item)
        items.insert(place * batch, item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every program, so a skip there is a mistake. It cannot install history."""
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("CI") and NO_HISTORY not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report
