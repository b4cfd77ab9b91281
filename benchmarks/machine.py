"""What the numbers were measured on."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

LIBRARIES = (
    "simpleio-messaging",
    "requests",
    "urllib3",
    "msgspec",
    "gunicorn",
    "uvicorn",
    "httptools",
    "uvloop",
    "websockets",
    "redis",
    "psycopg",
    "pydantic",
    "opentelemetry-sdk",
    "launchdarkly-eventsource",
    "python-socketio",
    "python-engineio",
    "simple-websocket",
    "websocket-client",
    "paho-mqtt",
    "celery",
    "nats-py",
)


def hardware() -> dict[str, str | int | None]:
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
    }


def python() -> str:
    return f"{platform.python_implementation()} {platform.python_version()}"


def versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()
