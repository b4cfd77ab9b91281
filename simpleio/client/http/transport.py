"""One HTTP connection, whose request another thread can abort.

A held poll blocks its thread in a read, and requests has no way to end that. So we keep a handle on the
socket. Invariant: after `abort`, the request in progress or about to begin fails promptly. Otherwise
`disconnect` and `close` would wait out a hold. No error's text holds a secret from the URL.
"""

import contextlib
import email.utils
import math
import socket
import ssl
import struct
import time
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any, NoReturn
from urllib.parse import urljoin, urlsplit

import msgspec
import requests
from requests.adapters import HTTPAdapter
from requests.cookies import RequestsCookieJar, extract_cookies_to_jar
from urllib3.exceptions import ProtocolError as BrokenResponse
from urllib3.exceptions import ReadTimeoutError
from urllib3.util import ssl_

from ..._system import forks
from ..._system.process import Birthplace
from ..._system.threads import new_lock
from ...errors import Error, ProtocolError, TransportError
from ...protocol.bodies.codec import require_shallow
from ...protocol.sse import EVENT_STREAM
from ...protocol.wire import ADDITIONS_HEADER, Encoded
from ..link.limits import Limit
from ..timings import Timings
from .endpoint import Endpoint, displayed
from .events import event_bodies, is_event_stream

MAX_REDIRECTS = 5
PIECE = 1 << 16  # bytes in one write: a socket's timeout covers all of a write, however well it is going
HANDSHAKE_S = 1.0  # for which a fork waits for TLS to be set up
BRIEF_PAUSE_S = 1.0  # no NAT forgets sooner, so silence after a shorter pause has another cause
RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # as SO_LINGER

_handshakes: dict[object, float] = {}  # those in progress, and when they began


def _await_handshakes() -> None:
    """A child that is forked while OpenSSL holds one of its locks hangs at its own first connection."""
    began = list(_handshakes.copy().items())
    while any(key in _handshakes and time.monotonic() < at + HANDSHAKE_S for key, at in began):
        time.sleep(0.001)


forks.around_fork(before=_await_handshakes, after_in_child=_handshakes.clear)


def _mend_urllib3_for_gevent() -> None:
    """The one global of another library that we set.

    A program may import requests before gevent patches ``ssl``, as under gunicorn's gevent worker with
    ``--preload``. urllib3 then keeps the unpatched class, and every HTTPS request ends in RecursionError.
    This gives it the class that it would have got by being imported later.
    """
    ssl_.SSLContext = ssl.SSLContext  # type: ignore[assignment]


class Silence(TransportError):
    """The request went out, and nothing came back in time."""


class Unreachable(TransportError):
    """The request certainly did not go out."""


class _Line:
    """A second handle on the connection's socket. Only `shutdown` wakes a thread that is reading it.

    It is a duplicate so that TLS state is left alone, and so that its number cannot be reused under us.
    It must not outlive the connection: a server that has answered ``Connection: close`` waits for our
    end to close, and gunicorn's sync worker serves nobody else meanwhile.

    An aborted response ends in a reset. After `shutdown` the server is never told that our buffer has room
    again, so one that had filled it would block in its write for nearly two minutes. Any other close is
    orderly, because a reset could discard a request that the server has yet to read.
    """

    def __init__(self) -> None:
        self._lock = new_lock()
        self._socket: socket.socket | None = None
        self._connection: Any = None
        self._birthplace = Birthplace()
        self._has_response = False
        self.aborted = False
        self.connecting = False

    def arm(self) -> None:
        self.aborted = False

    def begin_request(self) -> None:
        self.connecting = self._has_response = False

    def begin_response(self) -> None:
        self._has_response = True

    def begin_connecting(self) -> None:
        self.connecting = True

    def attach(self, connection: Any) -> None:
        with self._lock:
            self._connection = None  # if it is the same object, it has a new socket, which must stay open
            self._close()
            if self.aborted:  # connecting cannot be interrupted, so look now
                raise ConnectionAbortedError("the request was aborted")
            self._socket = socket.socket(fileno=socket.dup(connection.sock.fileno()))
            self._connection = connection
            forks.keep_from_children(self._socket)
            forks.keep_from_children(connection.sock)
        self.connecting = False

    def abort(self) -> None:
        with self._lock:
            self.aborted = True
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._close()

    def close_unless_kept_alive(self) -> None:
        """Call this between requests. During one, a response may still be read from a closed connection."""
        if self._connection is not None and self._connection.sock is None:
            self.close()

    def _close(self) -> None:
        if self._socket is not None:
            if self._birthplace.here:  # a forked child's copy would keep the connection open too
                with contextlib.suppress(OSError):
                    if self.aborted and self._has_response:
                        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
                    self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        if self._connection is not None:
            self._connection.close()
        self._socket = self._connection = None


class _Adapter(HTTPAdapter):
    """Every request goes to one origin, so there is one pool, of one connection."""

    def __init__(self, line: _Line) -> None:
        super().__init__(pool_connections=1, pool_maxsize=1)
        self._line = line
        self._pool: Any = None
        self._target: tuple[str | None, str] = (None, "")  # the last URL, and how a request line spells it

    # In a profile, requests' own versions of these two took a tenth of each small request.

    def request_url(self, request: requests.PreparedRequest, proxies: Any) -> str:
        if request.url != self._target[0]:  # the proxies never change
            self._target = request.url, super().request_url(request, proxies)
        return self._target[1]

    def build_response(self, req: requests.PreparedRequest, resp: Any) -> requests.Response:
        """Only what `Transport` reads, unless a hook of the user's will see it."""
        if req.hooks["response"]:
            return super().build_response(req, resp)
        response = requests.Response()
        response.status_code, response.headers = resp.status, resp.headers
        response.raw, response.request = resp, req
        return response

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        if self._pool is None:
            pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
            if hasattr(pool.ConnectionCls, "cassette"):  # vcrpy's stand-in has no socket to write to or abort
                return pool
            line = self._line

            class Connection(pool.ConnectionCls):  # type: ignore[misc]
                _parts: list[bytes] | None = None  # of the request that is being put together

                def connect(self) -> None:
                    line.begin_connecting()
                    if forks.green():
                        _mend_urllib3_for_gevent()
                    elif pool.scheme == "https":
                        _handshakes[self] = time.monotonic()
                    try:
                        super().connect()
                    finally:
                        _handshakes.pop(self, None)
                    line.attach(self)

                def send(self, data: bytes) -> None:
                    if self._parts is None:
                        super().send(data)
                    else:
                        self._parts.append(data)

                def request(self, *args: Any, **kwargs: Any) -> None:
                    """Gather head and body, and write them in pieces: see `PIECE`.

                    A small request is then one packet, so the server wakes once. A large one is not copied.
                    """
                    if self.sock is None:
                        self.connect()  # a proxy's tunnel is set up through `send` too
                    parts: list[bytes] = []
                    self._parts = parts
                    try:
                        super().request(*args, **kwargs)
                    finally:
                        self._parts = None
                    if sum(map(len, parts)) <= PIECE:
                        parts = [b"".join(parts)]
                    # TLS's broken pipe. urllib3 passes over the plain one too, to read an early 413.
                    with contextlib.suppress(ssl.SSLEOFError):
                        for part in parts:
                            for start in range(0, len(part), PIECE):
                                super().send(memoryview(part)[start : start + PIECE])

            pool.ConnectionCls = Connection
            self._pool = pool
        return self._pool

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        super().close()


class Transport:
    """One thread makes the requests. `arm` and `abort` are called under the lock of its lanes."""

    def __init__(
        self,
        endpoint: Endpoint,
        jar: RequestsCookieJar,
        connect_timeout: float,
        max_size: int,
        timings: Timings,
    ) -> None:
        self._endpoint = endpoint
        self._url = endpoint.url  # or with the slash that a redirect has added
        self._jar = jar
        self._connect_timeout = connect_timeout
        self._max_size = max_size
        self._longest_pause = Limit(  # 20 s of the default 35
            connect_timeout * 4 / 7, shrink=1 / 2, least=BRIEF_PAUSE_S, relearn=timings.relearn
        )
        self._idle_since = -math.inf
        self._pause = 0.0  # before the current request, if it reuses the connection
        self._line = _Line()
        self._adapter = _Adapter(self._line)
        self.abort = self._line.abort

    def arm(self) -> None:
        """Forget an earlier abort. Any from here on applies to the next `exchange`."""
        self._line.arm()

    def close(self) -> None:
        self._adapter.close()
        self._line.close()

    def exchange(
        self, encoded: Encoded, wait: float | None, timeout: float, accepts_stream: bool = False
    ) -> bytes | Generator[bytes, None, None]:
        """The body of a 200 or, if that is a stream, the bodies of its events. Read those, then close them.

        Both raise TransportError or ProtocolError, whose text holds no secret.
        """
        url = self._url
        if encoded.query:
            url += ("&" if "?" in url else "?") + encoded.query
        self._line.begin_request()
        self._close_if_forgotten(time.time())
        events = None
        try:
            for _ in range(MAX_REDIRECTS):
                response = self._send(url, encoded, wait, timeout, accepts_stream)
                is_ok = response.status_code == 200
                if is_ok and accepts_stream and is_event_stream(response.headers.get("Content-Type", "")):
                    events = self._events(response)
                    return events
                with response:
                    body = self._read(response)
                if is_ok:
                    return body
                url = self._follow(url, response, body)
            raise TransportError(f"more than {MAX_REDIRECTS} redirects", response.status_code)
        except Error:
            raise
        except Exception as error:  # the user's `auth` runs here too, and may raise anything
            fault = error
        finally:
            if events is None:
                self._end_request()
        self._fail(fault)

    def _close_if_forgotten(self, now: float) -> None:
        """A NAT forgets an idle connection and tells neither end, so a request on it costs a whole timeout.

        One is reused only after a pause that is shorter than a held poll, which the path has to bear anyway.
        ``now`` is the wall clock's, which runs while the machine sleeps. A step costs at most a connection.
        """
        self._pause = now - self._idle_since
        if not 0 <= self._pause <= self._longest_pause.at(now):
            self._pause = 0.0
            self._line.close()

    def _events(self, response: requests.Response) -> Generator[bytes, None, None]:
        # `read1` gives what has come, chunked or not. `read` would wait until it had a whole piece.
        chunks: Iterable[bytes] = iter(partial(response.raw.read1, PIECE, decode_content=True), b"")
        try:
            with response:  # this closes the connection, unless the response was read to its end
                if response.raw.closed:  # a hook has read it, and then requests has it
                    chunks = response.iter_content(PIECE)
                yield from event_bodies(chunks, self._max_size)
            return
        except Error:
            raise
        except BrokenResponse:  # its own text is about the size of a chunk
            raise TransportError(f"the stream from {self._endpoint.shown} was cut") from None
        except Exception as error:
            fault = error
        finally:
            self._end_request()
        self._fail(fault)

    def _end_request(self) -> None:
        self._line.close_unless_kept_alive()
        self._idle_since = time.time()

    def _fail(self, fault: Exception) -> NoReturn:
        """Call this outside the handler. It chains none of requests' own errors, which quote the query."""
        self._line.close()
        root = _root_cause(fault)
        failure = self._translate(fault, root)
        if isinstance(failure, Silence) and self._pause > BRIEF_PAUSE_S:
            self._longest_pause.failed(self._pause, time.time())
        raise failure from (None if isinstance(root, requests.RequestException) else root)

    def _send(
        self, url: str, encoded: Encoded, wait: float | None, timeout: float, accepts_stream: bool
    ) -> requests.Response:
        request = requests.PreparedRequest()
        request.method = "GET" if encoded.body is None else "POST"
        request.url = url
        request.body = encoded.body
        headers = request.headers = self._endpoint.headers.copy()
        headers["Prefer"] = f"wait={wait}"
        if accepts_stream:
            headers["Accept"] = f"{EVENT_STREAM}, application/json"
        if encoded.additions is not None:
            headers[ADDITIONS_HEADER] = encoded.additions
        if encoded.body is not None:
            headers["Content-Type"] = "application/json;charset=UTF-8"
            headers["Content-Length"] = str(len(encoded.body))
        if self._endpoint.auth is not None or self._has_cookies():
            request.prepare_cookies(self._jar)
        if self._endpoint.auth is not None:
            request.prepare_auth(self._endpoint.auth)
        if self._line.aborted:
            raise Unreachable("the request was aborted")
        settings: dict[str, Any] = {**self._endpoint.settings, "timeout": (self._connect_timeout, timeout)}
        response = self._adapter.send(request, **settings)
        self._line.begin_response()
        for hook in request.hooks["response"]:  # digest authentication answers its challenge in one
            answer = hook(response, **settings)
            response = response if answer is None else answer
        if "Set-Cookie" in response.headers:
            extract_cookies_to_jar(self._jar, request, response.raw)  # type: ignore[no-untyped-call]
        return response

    def _has_cookies(self) -> bool:
        try:
            return len(self._jar) > 0
        except RuntimeError:  # another connection is storing one
            return True

    def _read(self, response: requests.Response) -> bytes:
        raw = response.raw
        # http.client reads without limit after a length such as "5, 5", which urllib3 accepts.
        plain = (
            response.headers.get("Content-Length", "").isdecimal()
            and "Content-Encoding" not in response.headers
        )
        hooked = bool(response.request.hooks["response"])  # a hook may have read it, and then requests has it
        fits = 0 < (raw.length_remaining or 0) <= self._max_size
        readable_at_once = plain and fits and not hooked
        if readable_at_once:
            return bytes(raw.read())
        chunks = []
        size = 0
        unread = iter(lambda: raw.read(1 << 20, decode_content=True), b"")
        for chunk in response.iter_content(1 << 20) if hooked else unread:
            size += len(chunk)
            if size > self._max_size:
                raise ProtocolError(f"the response is larger than {self._max_size} bytes")
            chunks.append(chunk)
        return b"".join(chunks)

    def _follow(self, url: str, response: requests.Response, body: bytes) -> str:
        """The URL to try next, if this is a redirect that keeps the body and the credentials at home."""
        status = response.status_code
        text = f"HTTP {status} from {self._endpoint.shown}"
        self._url = self._endpoint.url  # a deploy may have undone the redirect that we remember
        if response.is_redirect:
            target = urljoin(url, response.headers["Location"])
            if status in (307, 308) and _origin(target) == _origin(url):
                if target == _with_slash(url) and urlsplit(url).path == urlsplit(self._url).path:
                    self._url = _with_slash(self._url)  # a mounted app would redirect every request
                return target
            raise TransportError(f"{text}: not following a redirect to {displayed(target)}", status)
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError):
            text += ": " + " ".join(str(msgspec.json.decode(require_shallow(body))["error"])[:300].split())
        raise TransportError(text, status, _retry_after(response.headers.get("Retry-After", "")))

    def _translate(self, error: Exception, root: BaseException) -> TransportError:
        where = self._endpoint.shown
        if isinstance(root, ssl.SSLCertVerificationError):
            return Unreachable(f"the TLS certificate of {where} is not valid: {root.verify_message}")
        if isinstance(root, requests.HTTPError) and root.response is not None:  # a hook's raise_for_status
            return TransportError(f"HTTP {root.response.status_code} from {where}", root.response.status_code)
        if self._line.connecting:
            through = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
            return Unreachable(f"cannot connect to {where}{through}: {root}")
        if isinstance(error, requests.Timeout | ReadTimeoutError):
            return Silence(f"{where} did not answer in time")
        return TransportError(f"the request to {where} failed: {type(root).__name__}: {root}")


def _root_cause(error: BaseException) -> BaseException:
    while (
        cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    ) is not None:
        error = cause
    return error


def _with_slash(url: str) -> str:
    path, mark, query = url.partition("?")
    return f"{path}/{mark}{query}"


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _retry_after(value: str) -> float | None:
    try:
        return max(0.0, float(value))
    except ValueError:
        date = email.utils.parsedate_tz(value)
        return None if date is None else email.utils.mktime_tz(date) - time.time()
