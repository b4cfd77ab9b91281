"""``simpleio listen``: messages out as JSON Lines."""

import argparse
import itertools
import threading
from typing import Any

from .. import Message
from . import arguments
from .console import Service, record, say, write


def add_to(commands: Any) -> None:
    parser = commands.add_parser("listen", help="print a user's messages as JSON Lines")
    arguments.for_client(parser)
    parser.add_argument("--count", metavar="N", type=arguments.count, help="end after this many")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    client, service, numbers = arguments.client(options), Service(), itertools.count(1)
    client.signals.connected.connect(lambda _: say("connected"))

    @client.on()
    def show(message: Message) -> None:
        try:
            write([record(message)])
        except OSError as error:
            service.end(error)
            threading.Event().wait()  # to return, or to raise, would answer the message
        if next(numbers) == options.count:
            client.close()
            service.end()

    try:
        client.connect()
        return service.wait()
    finally:
        client.close(2)
