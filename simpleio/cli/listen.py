"""``simpleio listen``: messages out as JSON Lines."""

import argparse
import itertools
import threading
from typing import Any

from .. import Message, TransportError
from . import arguments
from .console import Service, record, say, write


def add_to(commands: Any) -> None:
    parser = commands.add_parser("listen", help="print a user's messages, or a topic's, as JSON Lines")
    arguments.for_client(parser)
    parser.add_argument("--count", metavar="N", type=arguments.count, help="end after this many")
    parser.add_argument("--topic", metavar="NAME", help="follow this topic, and leave the mailbox alone")
    start = "with --topic, start"
    parser.add_argument("--since", metavar="POSITION", help=f"{start} just after this position")
    parser.add_argument(
        "--history", metavar="N", type=int, help=f"{start} with this many earlier messages besides the keys"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.topic is None and (options.since, options.history) != (None, None):
        raise ValueError("--since and --history need --topic")
    client = arguments.client(options, receive=options.topic is None)
    service, numbers = Service(), itertools.count(1)

    def put(line: dict[str, Any]) -> None:
        try:
            write([line])
        except OSError as error:
            service.end(error)
            threading.Event().wait()  # to return, or to raise, would answer the message

    def show(message: Message) -> None:
        put(record(message))
        if next(numbers) == options.count:
            client.close()
            service.end()

    try:
        if options.topic is None:
            client.on()(show)
        else:
            subscription = client.subscribe(options.topic, show, options.since, options.history or 0)
            subscription.signals.missed.connect(lambda _: put({"missed": True}))
            subscription.signals.error.connect(lambda _, error: _refused(error, service))
        client.signals.connected.connect(lambda _: say("connected"))
        client.connect()
        return service.wait()
    finally:
        client.close(2)


def _refused(error: Exception, service: Service) -> None:
    """Rights may be granted later, but a bad name or position stays bad."""
    if isinstance(error, TransportError) and error.status == 400:
        service.end(error)
    else:
        say(f"cannot subscribe, and will keep asking: {error}")
