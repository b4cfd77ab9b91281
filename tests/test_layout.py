"""Which way imports point, and which names are public."""

import ast
import importlib
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import simpleio

PACKAGE = Path(simpleio.__file__).parent
SIDES, LAYERS = (
    {"client", "server", "wrangler"},
    {"cli", "flask", "django", "testing", "__init__", "__main__"},
)
IMPURE = {"threading", "socket", "time", "sqlite3", "os", "requests"}
PURE = """client/batch_size client/content_filter client/idle_trust client/spread
    client/engine client/inbox client/link client/pace server/ledger server/mailbox server/roster
    server/spans server/state server/visit wrangler/events"""


def imports(path):
    """Ours by their first name below the package, and others by their own."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    split = [name.split(".") for name in names]
    return {parts[1] for parts in split if parts[0] == "simpleio"}, {parts[0] for parts in split} - {
        "simpleio"
    }


def test_imports_point_one_way():
    users = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).with_suffix("").as_posix()
        part, (ours, others) = name.split("/")[0], imports(path)
        if part not in LAYERS:
            assert not ours & (LAYERS | SIDES - {part}), name
        if part == "protocol":
            assert ours <= {"protocol", "errors", "options"}, name
        if part == "protocol" or name in PURE.split():
            assert not others & IMPURE, name
        for library in others - sys.stdlib_module_names - {"msgspec"}:
            users.setdefault(library, set()).add(name)
    assert users == {
        "blinker": {"signals"},
        "django": {"django"},
        "flask": {"flask"},
        "redis": {"server/stores/redis"},
        "requests": {"client/endpoint", "client/transport"},
        "tqdm": {"cli/send"},
        "urllib3": {"client/transport"},
        "waitress": {"server/embedded"},
    }


PUBLIC = {
    "simpleio": """Backoff Client Closed Delivery Error Expired Message MessageTooLarge Multiplexer
        ProtocolError QueueFull Reject RemoteError Server StoreError TransportError serve server""",
    "simpleio.server": "Running Server anonymous bearer_tokens serve",
    "simpleio.wrangler": """ClientWrangler Listener SSE SSEParser SSEvent app_connect default_wrangler
        encode_event fire_and_forget one_shot_command""",
    "simpleio.testing": "FaultyLink pair",
    "simpleio.flask": "view",
    "simpleio.django": "view",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_and_that_each_is_documented(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, each).__doc__ for each in module.__all__)


def test_the_public_methods():
    client = """close connect connected disconnect flush id on open receive reopen send send_many stats
        wait_connected"""
    server = "close disconnect join leave on online publish respond send send_many stats"
    for kind, names in [(simpleio.Client, client), (simpleio.Server, server)]:
        assert [name for name in dir(kind) if not name.startswith("_")] == names.split()
