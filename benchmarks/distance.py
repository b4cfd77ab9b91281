"""A server that is far away: TLS, behind a line that delays every byte."""

import asyncio
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import trustme

from .contenders.interface import Route
from .processes import HOST


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    later = partial(asyncio.get_running_loop().call_later, delay)
    try:
        with suppress(OSError):
            while data := await source.read(1 << 16):
                later(lambda data=data: sink.is_closing() or sink.write(data))
    except asyncio.CancelledError:
        sink.transport.abort()
        raise
    later(sink.close)


async def _hop(port: int, delay: float, tls: ssl.SSLContext | None) -> int:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(HOST, port)
        await asyncio.sleep(2 * delay)  # TCP's handshake
        await asyncio.gather(_carry(reader, far_writer, delay), _carry(far_reader, writer, delay))

    return int((await asyncio.start_server(serve, HOST, 0, ssl=tls)).sockets[0].getsockname()[1])


@contextmanager
def far_away(round_trip: float, encrypted: bool = True) -> Iterator[tuple[Route, str]]:
    """Gives a route, and the file of the authority to trust."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(tls)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # connections are open when it stops
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def hops(url: str) -> str:
        port, scheme = urlsplit(url).port or 80, "http"
        if encrypted:
            port, scheme = await _hop(port, 0, tls), "https"
        return f"{scheme}://{HOST}:{await _hop(port, round_trip / 2, None)}"

    async def stop() -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(2 * round_trip)  # closes that are on the line arrive
        loop.stop()

    with authority.cert_pem.tempfile() as trusted:
        try:
            yield lambda url: asyncio.run_coroutine_threadsafe(hops(url), loop).result(), trusted
        finally:
            asyncio.run_coroutine_threadsafe(stop(), loop)
