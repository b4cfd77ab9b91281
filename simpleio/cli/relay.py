"""``simpleio relay``: a wrangler in front of a client, so that any local program has a reliable uplink."""

import argparse
import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from .. import Client, Closed, Delivery, Error, Message, Reject
from ..options import message as check_message
from ..wrangler import SSE, ClientWrangler, SSEvent
from ..wrangler.connection import ERROR, SUCCESS
from . import arguments, bodies
from .console import DONE, UNCONFIRMED, Service, say


def address(text: str) -> tuple[str, int] | str:
    if "://" in text:
        raise argparse.ArgumentTypeError("give [HOST:]PORT or a path, not a URL")
    host, colon, port = text.rpartition(":")
    if "/" in text or not (colon or port.isdecimal()):
        return text
    return host.strip("[]") or "127.0.0.1", arguments.port(port)


def _shown(at: Any) -> str:
    return os.path.abspath(at) if isinstance(at, str) else "{}:{}".format(*at)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("relay", help="give local programs with a socket a reliable uplink")
    arguments.for_client(parser)
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        type=address,
        required=True,
        help="[HOST:]PORT on loopback, or a Unix socket's path",
    )
    arguments.for_bodies(parser)
    arguments.for_uplink(parser, "how long a oneShotCommand waits for its reply")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    check_message(options.event, None)
    client = arguments.client(options, outbox=options.outbox)
    try:
        with ClientWrangler(reply_timeout=options.timeout + 10) as wrangler:
            _Relay(client, wrangler, options)
            try:
                at = wrangler.listen(options.listen).address
            except ValueError:
                raise ValueError("a relay has no authentication, so --listen must be on loopback") from None
            except OSError as error:
                raise OSError(f"cannot listen at {_shown(options.listen)}: {error}") from None
            client.connect()
            Service().wait(f"listening at {_shown(at)}")
        client.flush(5)
    finally:
        left = client.close(1)
    return UNCONFIRMED if left and not options.outbox else DONE


class _Relay:
    def __init__(self, client: Client, wrangler: ClientWrangler, options: argparse.Namespace) -> None:
        self._client = client
        self._options = options
        self._apps: set[SSE] = set()
        self._joined = threading.Condition()
        wrangler.signals.fire_and_forget.connect(lambda _, lines: self._send(lines))
        wrangler.signals.one_shot_command.connect(self._ask)
        wrangler.signals.app_connect.connect(self._join)
        wrangler.signals.disconnect.connect(self._leave)
        client.on()(self._hand_down)

    def _send(self, text: str, event: str | None = None) -> Delivery:
        try:
            return self._client.send(bodies.parse(text, self._options.json), event or self._options.event)
        except (Error, ValueError) as error:
            raise Reject(str(error)) from None

    def _text(self, body: Any) -> str:
        is_text = isinstance(body, str) and not self._options.json
        return body if is_text else msgspec.json.encode(body).decode()

    def _ask(
        self, _: object, lines: str, send_success: Callable[..., None], send_error: Callable[..., None]
    ) -> None:
        delivery = self._send(lines)
        try:
            reply = delivery.result(self._options.timeout)
        except TimeoutError as error:
            send_error(f"{error}; it {'is withdrawn' if delivery.cancel() else 'may still be handled'}")
        except Error as error:
            send_error(str(error))
        else:
            send_success("" if reply is None else self._text(reply))

    def _join(self, _: object, sse: SSE, **__: object) -> None:
        sse.signals.event.connect(self._hand_up)
        sse.send_event("", SUCCESS)
        with self._joined:
            self._apps.add(sse)
            self._joined.notify_all()

    def _leave(self, _: object, sse: SSE) -> None:
        with self._joined:
            self._apps.discard(sse)

    def _hand_up(self, sse: SSE, event: SSEvent) -> None:
        id = event.last_event_id or None
        try:
            delivery = self._send(event.data, None if event.type == "message" else event.type)
        except Reject as error:
            _tell(sse, str(error), ERROR, id)
        else:
            delivery.add_done_callback(partial(self._report, sse, id))

    def _report(self, sse: SSE, id: str | None, delivery: Delivery) -> None:
        if (error := delivery.exception()) is not None:
            if not _tell(sse, str(error), ERROR, id) and not isinstance(error, Closed):
                say(f"a message failed after its program had left: {error}")
        elif (reply := delivery.result()) is not None:
            _tell(sse, self._text(reply), SUCCESS, id)

    def _hand_down(self, message: Message) -> None:
        """Returns, and so confirms the message, once it is written to at least one program."""
        text, told = self._text(message.body), False
        while not told:
            with self._joined:
                self._joined.wait_for(lambda: self._apps)
                apps = list(self._apps)
            for sse in apps:
                if _tell(sse, text, message.event or "message", message.id):
                    told = True
                else:
                    self._leave(None, sse)


def _tell(sse: SSE, text: str, type: str, id: str | None) -> bool:
    with contextlib.suppress(Closed):
        sse.send_event(text, type, id)
        return True
    return False
