"""Serves the JavaScript client, at ``URL?simpleio.js``.

Its source is several modules, but a relative import does not resolve from a URL that differs only in its
query. So we join them into one, each after those that it imports, without comments, and shortened.
This is no parser: simpleio.js states the rules that its parts keep to.
"""

import hashlib
import posixpath
import re
from collections.abc import Mapping
from functools import cache
from importlib import resources

from . import replies
from .shortening import shorten

NAME = "simpleio.js"

_JSDOC = re.compile(r"/\*\*.*?\*/ ?", re.DOTALL)
_INDENT_OR_COMMENT = re.compile(r"^\s*// .*\n|^\s+| +// .*", re.MULTILINE)
_FROM = re.compile(r' from "\./([\w/]+\.js)";$', re.MULTILINE)
_IMPORT_OR_EXPORT = re.compile(r"^import \{[^}]*\};\n|^export ", re.MULTILINE)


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
    source = _join().encode()
    return source, f'"{hashlib.sha256(source).hexdigest()[:32]}"'


def _join() -> str:
    sources: dict[str, str] = {}

    def add(path: str) -> None:
        source = _JSDOC.sub("", resources.files("simpleio").joinpath(path).read_text("utf-8"))
        for name in _FROM.findall(source):
            if (part := posixpath.join(posixpath.dirname(path), name)) not in sources:
                add(part)
        sources[path] = _INDENT_OR_COMMENT.sub("", _FROM.sub(";", source))

    add(NAME)
    exports = sources.pop(NAME)
    return shorten("".join(_IMPORT_OR_EXPORT.sub("", source) for source in sources.values())) + exports
