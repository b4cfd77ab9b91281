"""What browsers need of a server: the JavaScript module, and the rules for pages on other origins.

A browser sends the user's cookies with a request whichever page makes it, so a login does not show that the
page is ours. Messages and acks come only in a JSON POST, for which a page on another origin needs our consent
in a preflight. The ``simpleio`` protocol's GET needs none. Another origin's page could not read its answer,
but could open clients in the user's name, so we refuse a GET that the browser says comes from one.

``Origin`` is never compared with ``Host``, which proxies rewrite. Nothing here uses the login or the store.
"""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from ...errors import TransportError
from . import javascript, replies

PREFLIGHT_LIFE_S = 7200  # seconds; Chromium keeps none for longer

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_EXAMPLE = "'https://app.example'"


class Browsers:
    """Without ``cors_origins`` we add no CORS headers, since the site's own middleware may do so."""

    def __init__(self, cors_origins: Iterable[str] | None) -> None:
        if isinstance(cors_origins, str | bytes) or not isinstance(cors_origins, Iterable | None):
            raise TypeError(f"cors_origins must be a list of origins, such as [{_EXAMPLE}]")
        self.does_cors = cors_origins is not None
        self._origins = frozenset(map(_origin, cors_origins or ()))

    def answer(self, method: str, query: str, headers: Mapping[str, str]) -> replies.Reply | None:
        """The reply to a request that is no exchange of messages, or that must not become one."""
        if method in ("GET", "HEAD") and query.partition("&")[0] == javascript.NAME:
            return javascript.reply(method, headers)
        is_preflight = method == "OPTIONS" and "Access-Control-Request-Method" in headers
        if headers.get("Origin") in self._origins:
            return _preflight_reply(headers) if is_preflight else None
        if is_preflight or self._is_foreign(method, headers):
            return replies.refusal(
                TransportError("this page's origin is not in the server's cors_origins", 403)
            )
        return None

    def _is_foreign(self, method: str, headers: Mapping[str, str]) -> bool:
        """Whether a request with no listed origin comes from a page that must be refused."""
        site = headers.get("Sec-Fetch-Site")
        if site in ("cross-site", "same-site"):
            # The site's middleware may allow a CORS request. It cannot allow an image, a script or a link.
            return self.does_cors or headers.get("Sec-Fetch-Mode") != "cors"
        # Over plain HTTP a browser does not say. But only a GET from another origin has an `Origin`.
        return self.does_cors and site is None and method == "GET" and "Origin" in headers

    def cors_headers(self, headers: Mapping[str, str]) -> replies.HeaderList:
        """What to add to every response, so that a listed page can read refusals and streams too."""
        if not self.does_cors:
            return []
        if (origin := headers.get("Origin", "")) not in self._origins:
            return [("Vary", "Origin")]
        return [
            ("Vary", "Origin"),
            ("Access-Control-Allow-Origin", origin),
            ("Access-Control-Allow-Credentials", "true"),
            ("Access-Control-Expose-Headers", "Retry-After"),
        ]


def _origin(text: object) -> str:
    """An origin as a person types it, in the form in which a browser sends it."""
    if not isinstance(text, str):
        raise TypeError(f"each of cors_origins must be a string, such as {_EXAMPLE}, not {text!r}")
    refused = f"cors_origins cannot have {text!r}"
    if "*" in text:
        raise ValueError(f"{refused}: a listed page acts with the user's login, so name each origin exactly")
    if text.strip().lower() == "null":
        raise ValueError(f"{refused}: any site can give a page that origin, with a sandboxed frame")
    try:
        url = urlsplit(text.strip())
        host, port = url.hostname or "", url.port
    except ValueError as error:
        raise ValueError(f"{refused}: {error}") from None
    if not host.isascii():  # Python's `idna` codec and browsers disagree, as on "ß"
        raise ValueError(f"{refused}: write the host as browsers send it, in its xn-- form")
    host = f"[{host}]" if ":" in host else host
    if not (url.scheme and _HOST.fullmatch(host)):
        raise ValueError(f"{refused}: an origin has a scheme and a host, as in {_EXAMPLE}")
    origin = f"{url.scheme}://{host}"
    if port not in (None, _DEFAULT_PORTS.get(url.scheme)):
        origin += f":{port}"
    if any([url.path not in ("", "/"), url.query, url.fragment, "@" in url.netloc]):
        raise ValueError(f"{refused}: an origin has no path, query or user; {origin!r} allows all its pages")
    return origin


def _preflight_reply(headers: Mapping[str, str]) -> replies.Reply:
    """A listed page may send any header, since we cannot know which ones ``authenticate`` reads."""
    allowed = [
        ("Access-Control-Allow-Methods", "GET, POST"),
        ("Access-Control-Max-Age", str(PREFLIGHT_LIFE_S)),
    ]
    if names := _HEADER_NAME.findall(headers.get("Access-Control-Request-Headers", "")):
        allowed.append(("Access-Control-Allow-Headers", ", ".join(names)))
    return 204, allowed, b""
