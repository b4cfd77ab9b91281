"""Serves the JavaScript client, at ``URL?simpleio.js``."""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib import resources

from . import replies

NAME = "simpleio.js"


def reply(method: str, headers: Mapping[str, str]) -> replies.Reply:
    """Browsers revalidate it at each use, so that an upgrade of the server upgrades its pages."""
    source, etag = _module()
    caching = [("ETag", etag), ("Cache-Control", "no-cache")]
    if etag in headers.get("If-None-Match", ""):  # a proxy that compresses puts W/ before it
        return 304, caching, b""
    content = [
        ("Content-Type", "text/javascript;charset=UTF-8"),
        ("Content-Length", str(len(source))),
        ("X-Content-Type-Options", "nosniff"),
    ]
    return 200, content + caching, source if method == "GET" else b""


@cache
def _module() -> tuple[bytes, str]:
    source = resources.files("simpleio").joinpath(NAME).read_bytes()
    return source, f'"{hashlib.sha256(source).hexdigest()[:32]}"'
