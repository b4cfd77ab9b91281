"""Where requests go and what they carry besides messages, checked once."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import requests
from requests.cookies import RequestsCookieJar, merge_cookies
from requests.structures import CaseInsensitiveDict


def displayed(url: str) -> str:
    """A URL without the parts that can hold secrets."""
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


class Endpoint:
    """The environment's proxies and certificates are read here: doing so costs as much as a request."""

    def __init__(
        self,
        uri: str,
        *,
        headers: Mapping[str, str] | None,
        params: Any,
        auth: Any,
        cookies: Any,
        verify: bool | str,
        cert: str | tuple[str, str] | None,
        proxies: Mapping[str, str] | None,
    ) -> None:
        url = _prepare(uri, params)
        parts = urlsplit(url)
        self.url = urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment=""))
        self.shown = displayed(url)
        self.headers = CaseInsensitiveDict({"User-Agent": "simpleio", "Accept-Encoding": "gzip"})
        for name, value in (headers or {}).items():
            try:
                requests.utils.check_header_validity((name, value))
                value.encode("latin-1")
            except (ValueError, AttributeError):
                raise ValueError(f"header {name!r} must be one line of Latin-1 text") from None
            self.headers[name] = value
        self.headers["Accept"] = "application/json"
        if not (auth is None or callable(auth) or (isinstance(auth, tuple) and len(auth) == 2)):
            raise TypeError("auth must be a (user, password) pair or a callable, as in requests")
        if auth is None and "Authorization" not in self.headers:
            in_url = requests.utils.get_auth_from_url(url)
            auth = in_url if any(in_url) else requests.utils.get_netrc_auth(url)
        self.auth = auth
        self._cookies = merge_cookies(RequestsCookieJar(), cookies or {})  # type: ignore[no-untyped-call]
        with requests.Session() as session:
            self.settings = session.merge_environment_settings(url, dict(proxies or {}), True, verify, cert)

    def new_jar(self) -> RequestsCookieJar:
        jar: RequestsCookieJar = self._cookies.copy()
        return jar


def _prepare(uri: str, params: Any) -> str:
    if not isinstance(uri, str):
        raise TypeError(f"uri must be a string, not {type(uri).__name__}")
    uri = uri.strip()
    if not uri.lower().startswith(("http://", "https://")):
        raise ValueError("uri must be a full URL whose scheme is http:// or https://")
    request = requests.PreparedRequest()
    try:
        request.prepare_url(uri, params)
    except requests.RequestException:
        raise ValueError("uri has no valid host and port") from None
    return str(request.url)
