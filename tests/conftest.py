import contextlib
import os
import signal
import sys

import pytest
from programs import Programs
from support import QUICK, Scripted

import simpleio
from simpleio.testing import FaultyLink

# A background job ignores Ctrl-C, and so would the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

if os.environ.get("SWITCH_INTERVAL"):  # a tiny one brings races out
    sys.setswitchinterval(float(os.environ["SWITCH_INTERVAL"]))

MODES = {"overlap": {}, "one-at-a-time": {"overlap": False}}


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


@pytest.fixture
def store(request, tmp_path):
    kind = getattr(request, "param", "memory")
    if kind == "redis":
        return request.getfixturevalue("redis_server").url
    return "memory://" if kind == "memory" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def new_server(stack, store):
    """A server that serves no HTTP."""

    def new_server(url=store, **options):
        server = simpleio.Server(url, **{"authenticate": simpleio.server.anonymous, **options})
        return stack.enter_context(contextlib.closing(server))

    return new_server


@pytest.fixture
def serve(stack, store):
    def serve(port=0, **options):
        options.setdefault("authenticate", simpleio.server.anonymous)
        return stack.enter_context(simpleio.serve(simpleio.Server(store, **options), port=port))

    return serve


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every program that a test needs, so a skip there is a mistake."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report
