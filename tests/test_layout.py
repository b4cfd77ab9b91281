"""Which way imports point, and which names are public."""

import ast
import graphlib
import importlib
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import simpleio
from simpleio.server.mailbox.records import Losses, Place

PACKAGE = Path(simpleio.__file__).parent
SIDES, LAYERS = (
    {"client", "server", "wrangler"},
    {"cli", "flask", "django", "otel", "testing", "__init__", "__main__"},
)
IMPURE = {"asyncio", "blinker", "logging", "os", "requests", "socket", "sqlite3", "threading", "time"}
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(name):
    """Our modules by their names below the package, and other libraries by their own."""
    package = f"simpleio.{name}".rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{module}.{alias.name}" for alias in node.names}
    ours = {module_of(each) for each in found if each.startswith("simpleio.")}
    return ours, {each.split(".")[0] for each in found} - {"simpleio"}


def module_of(dotted):
    parts = dotted.split(".")[1:]
    candidates = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
    return next(name for name in map(".".join, candidates) if name in MODULES)


@pytest.mark.parametrize(
    "part",
    [
        "protocol.",
        "client.link.",
        "client.mailbox.",
        "client.topics.protocol",
        "client.jobs.protocol",
        "server.mailbox.exchange",
    ],
)
def test_the_cores_are_pure_through_all_that_they_import(part):
    reached = [name for name in MODULES if name.startswith(part)]
    for name in reached:  # which grows
        ours, others = imports(name)
        assert not others & IMPURE, name
        reached += ours - set(reached)
    assert len(reached) > 3


def test_imports_point_one_way():
    users = {}
    for name in MODULES:
        ours, others = imports(name)
        part, used = name.split(".")[0], {each.split(".")[0] for each in ours}
        if part not in LAYERS:
            assert not used & (LAYERS | SIDES - {part}), name
        if name.startswith(("client.link.", "client.http.", "client.topics.", "client.jobs.")):
            assert not any(each.startswith("client.mailbox.") for each in ours), name
        if name.startswith(("client.link.", "client.http.", "client.mailbox.")):
            assert not any(each.startswith(("client.topics.", "client.jobs.")) for each in ours), name
        if part == "protocol":
            assert used <= {"protocol", "errors", "options"}, name
        for library in others - sys.stdlib_module_names - {"msgspec"}:
            users.setdefault(library, set()).add(name.replace(".", "/"))
    assert users == {
        "asgiref": {"django/site_server", "django/views", "_foreign/django_orm"},
        "blinker": {"signals"},
        "django": {"django/application", "django/logins", "django/site_server", "django/views"},
        "flask": {"flask"},
        "opentelemetry": {"otel"},
        "psycopg": {"server/stores/postgres/connections"},
        "pydantic_core": {"protocol/bodies/models"},
        "redis": {"server/stores/redis/connections", "server/stores/redis/discovery"},
        "requests": {"client/http/endpoint", "client/http/transport"},
        "tqdm": {"cli/send"},
        "urllib3": {"client/http/transport"},
        "waitress": {"_foreign/waitress_server"},
    }


def test_no_module_imports_itself_by_way_of_others():
    """A package's ``__init__`` may name its parts for users, so only the parts count."""
    parts = {name: imports(name)[0] for name in MODULES if not name.endswith("__init__")}
    graphlib.TopologicalSorter(parts).prepare()


def test_only_the_moves_change_a_status_or_a_place():
    fields = {*Place.__struct_fields__, *Losses.__struct_fields__, "rewinds_due", "receives"} - {"last"}
    writers = set()
    for name in [name for name in MODULES if name.startswith("server.mailbox.")]:
        for node in ast.walk(ast.parse(MODULES[name].read_text())):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and getattr(node.value, "id", "") != "summary" and node.attr in fields:
                writers.add(name)
            if isinstance(node, ast.keyword) and node.arg == "status":
                writers.add(name)
    assert writers == {"server.mailbox.moves"}


PUBLIC = {
    "simpleio": """Backoff Client Closed Delivery Error Expired Message MessageTooLarge Multiplexer
        ProtocolError QueueFull Reject RemoteError Retry RunningJob Server StoreError Subscription
        TopicMessage TransportError serve server""",
    "simpleio.server": "Running Server anonymous bearer_tokens serve",
    "simpleio.wrangler": """ClientWrangler Listener SSE SSEParser SSEvent app_connect default_wrangler
        encode_event fire_and_forget one_shot_command""",
    "simpleio.testing": "FaultyLink call clear pair",
    "simpleio.otel": "instrument uninstrument",
    "simpleio.flask": "view",
    "simpleio.django": "asgi async_view server view",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_and_that_each_is_documented(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, each).__doc__ for each in module.__all__)


def test_the_public_methods():
    client = """close connect connected disconnect flush id on open outbox receive reopen send send_many
        stats subscribe wait_closed wait_connected work"""
    server = """apublish asend asend_many asgi check close disconnect first_time forget join leave mailbox
        may_subscribe may_work members on online publish queue queues respond send send_many stats topic
            topics users"""
    for kind, names in [(simpleio.Client, client), (simpleio.Server, server)]:
        assert [name for name in dir(kind) if not name.startswith("_")] == names.split()
