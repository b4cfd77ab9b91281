"""Where requests go and what they carry besides messages, checked once."""

import os
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import requests
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth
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
        headers: Mapping[str, str | bytes | None] | None,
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
            if value is None:  # as in requests, this leaves the header out
                self.headers.pop(name, None)
            else:
                self.headers[name] = _header_value(name, value)
        self.headers["Accept"] = "application/json"
        if not (auth is None or callable(auth) or (isinstance(auth, tuple) and len(auth) == 2)):
            raise TypeError("auth must be a (user, password) pair or a callable, as in requests")
        if auth is None and "Authorization" not in self.headers:
            in_url = requests.utils.get_auth_from_url(url)
            auth = in_url if any(in_url) else requests.utils.get_netrc_auth(url)
        if isinstance(auth, tuple):
            _check_basic_auth(*auth)
        self.auth = auth
        self._cookies = merge_cookies(RequestsCookieJar(), cookies or {})  # type: ignore[no-untyped-call]
        with requests.Session() as session:
            self.settings = session.merge_environment_settings(url, dict(proxies or {}), True, verify, cert)
        _check_proxy(url, self.settings["proxies"])
        if parts.scheme == "https":
            _check_authorities(self.settings["verify"])
        if cert:
            _check_certificate(cert)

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


def _header_value(name: str, value: Any) -> str:
    try:
        requests.utils.check_header_validity((name, value))
        name.encode("ascii")
        data: bytes = value if isinstance(value, bytes) else value.encode("latin-1")
        return data.decode("latin-1")
    except (ValueError, AttributeError):
        raise ValueError(f"header {name!r} must be one line of Latin-1 text") from None


def _check_basic_auth(user: Any, password: Any) -> None:
    try:
        HTTPBasicAuth(user, password)(requests.Request())
    except UnicodeError:
        raise ValueError("auth must be Latin-1 text, or bytes") from None


def _check_proxy(url: str, proxies: Mapping[str, str]) -> None:
    """Set up the proxy that requests would pick, without connecting. Its errors would quote the password."""
    proxy = requests.utils.select_proxy(url, proxies)
    if not proxy:
        return
    adapter = HTTPAdapter()
    try:
        proxy = requests.utils.prepend_scheme_if_needed(proxy, "http")  # type: ignore[no-untyped-call]
        parts = urlsplit(proxy)
        # An "@" after the host shows that a password's "/", "?" or "#" ended the host early.
        if parts.hostname and "@" not in parts.path + parts.query + parts.fragment:
            adapter.proxy_manager_for(proxy)
            return
        problem = "is not a valid URL (special characters in a password need percent-encoding)"
    except requests.exceptions.InvalidSchema:
        problem = "needs SOCKS support: install requests[socks]"
    except (ValueError, TypeError, AttributeError):
        problem = "is not a valid http, https or socks URL (special characters need percent-encoding)"
    finally:
        adapter.close()
    raise ValueError(f"the proxy for {displayed(url)}, from proxies or the environment, {problem}")


def _check_authorities(verify: Any) -> None:
    if not isinstance(verify, str | os.PathLike) or not verify or os.path.isdir(verify):
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(verify)
    except OSError as error:
        raise ValueError(f"verify (or REQUESTS_CA_BUNDLE): cannot load {verify}: {error}") from None


def _check_certificate(cert: Any) -> None:
    try:
        chain, key = (cert, None) if isinstance(cert, str | os.PathLike) else cert
        # With no password at all, OpenSSL would ask on the terminal for that of an encrypted key.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(chain, key, password="")
    except (TypeError, ValueError):
        raise TypeError("cert must be a path, or a (certificate, key) pair of paths") from None
    except OSError as error:
        raise ValueError(f"cert: cannot load a certificate and its unencrypted key: {error}") from None
